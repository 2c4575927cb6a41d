"""Explains why a cluster's run is incomplete, by the ranks and tasks that cause it."""

from collections import Counter
from collections.abc import Sequence

from ...data.errors import ErrorCode
from ...data.layouts.collectives import Collective
from ...data.results import ReportedFinding, Severity
from ...data.tables.findings import Finding
from ..device.trace import TaskLocation
from .executor import Call, ClusterTrace
from .program import CollectiveProgram, RankProgram

_TIMEOUT = "On devices this ends in a notify wait timeout (EI0002)."


def _get_peer(program: CollectiveProgram) -> int:
    """Return the root, destination or source, as a rank of the cluster."""
    ranks = program.collective.communicator.ranks
    return ranks[program.collective.resolve_peer(ranks.index(program.rank))]


def _describe_group(collective: Collective) -> str:
    return (
        f"group {collective.communicator.name!r} (ranks {', '.join(map(str, collective.communicator.ranks))})"
    )


def _describe_arguments(program: CollectiveProgram) -> str:
    collective = program.collective
    text = f"{collective.kind} of {collective.element_count:,} {collective.dtype} elements"
    text += f" by {collective.reduction}" if collective.reduction else ""
    if direction := {"Broadcast": "from", "Receive": "from", "Reduce": "to", "Send": "to"}.get(
        collective.kind
    ):
        text += f" {direction} rank {_get_peer(program)}"
    return f"{text} with tag {collective.tag}" if collective.tag else text


def _are_counterparts(first: CollectiveProgram, second: CollectiveProgram) -> bool:
    """Return whether the two would be one operation if their arguments agreed."""
    kinds = {first.collective.kind, second.collective.kind}
    if first.collective.communicator != second.collective.communicator:
        return False
    if kinds == {"Send", "Receive"}:
        return (_get_peer(first), _get_peer(second)) == (second.rank, first.rank)
    return kinds.isdisjoint(("Send", "Receive"))


def convert_finding(finding: Finding, rank: int) -> ReportedFinding:
    """Return a finding about the plan of `rank` as a finding of the cluster."""
    ranks = (rank,) * max(1, len(finding.tasks))
    return ReportedFinding.model_validate(finding).replace(
        message=f"Rank {rank}: {finding.message}", ranks=ranks
    )


class ClusterDiagnosis:
    def __init__(self, ranks: Sequence[RankProgram], trace: ClusterTrace) -> None:
        self.ranks, self.trace = ranks, trace

    def describe_program(self, program: CollectiveProgram) -> str:
        return self.ranks[program.rank].describe_entry(program.entry)

    def create_finding(
        self, code: ErrorCode, message: str, *programs: CollectiveProgram, severity: Severity = "error"
    ) -> ReportedFinding:
        nodes = [self.ranks[row.rank].runtime.get_node(TaskLocation(row.entry)) for row in programs]
        return ReportedFinding(
            code=code,
            severity=severity,
            message=message[0].upper() + message[1:],
            nodes=tuple(dict.fromkeys(source for node in nodes if node for source in node.sources)),
            tasks=tuple(self.ranks[row.rank].entries[row.entry].task for row in programs),
            ranks=tuple(row.rank for row in programs),
        )

    def diagnose_failure(self) -> list[ReportedFinding]:
        """Return the findings that explain an incomplete run. A rank that only waits is not a cause."""
        if self.trace.is_complete:
            return []
        blocked_calls = self.trace.blocked_calls
        waiting_ranks = {call.program.rank for call in blocked_calls}
        local_findings = [
            convert_finding(finding, rank.rank)
            for rank, trace in zip(self.ranks, self.trace.traces, strict=True)
            if trace.fault
            or not (rank.rank in waiting_ranks or any(other.fault for other in self.trace.traces))
            for finding in rank.diagnosis.diagnose_failure(trace)
        ]
        return local_findings or [self._diagnose_hang(min(blocked_calls, key=lambda call: call.program.rank))]

    def _list_remaining(self, rank: int) -> list[CollectiveProgram]:
        """Return the collectives of `rank` that have not finished, in issue order."""
        program = self.ranks[rank]
        positions = {
            program.entries[entry].stream: entry for (entry, _, _), _ in self.trace.traces[rank].blocked
        }
        return [
            collective
            for entry, collective in program.collectives.items()
            if entry >= positions.get(program.entries[entry].stream, len(program.entries))
        ]

    def _diagnose_hang(self, call: Call) -> ReportedFinding:
        """Follow each wait to the rank that must record its notify, until there is none or a cycle."""
        chain: dict[Call, str] = {}
        while call not in chain:
            program, wait = call.program, call.program.tasks[call.pending_tasks[0]]
            peer_calls = [other for other in self.trace.blocked_calls if other.program.rank == wait.peer]
            counterparts = [other for other in peer_calls if _are_counterparts(program, other.program)]
            if counterparts and all(other.channel != call.channel for other in counterparts):
                return self._diagnose_disagreement(program, counterparts[0].program)
            recorders = [
                other
                for other in self._list_remaining(wait.peer)
                if other.channel == program.channel
                and any(
                    task[1:3] == ("record", program.rank) and task.notify == wait.notify
                    for task in other.tasks
                )
            ]
            if not recorders:
                return self._diagnose_absence(program, wait.peer, wait.notify, peer_calls)
            task_id = self.ranks[wait.peer].entries[recorders[0].entry].task
            chain[call] = f"{self.describe_program(program)} waits for task {task_id} of rank {wait.peer}"
            entries = self.ranks[wait.peer].entries
            stream = entries[recorders[0].entry].stream
            call = min(peer_calls, key=lambda other: entries[other.program.entry].stream != stream)
        cycle = list(chain)[list(chain).index(call) :]
        message = (
            f"The ranks hang in a cycle of waits: {'; '.join(chain[member] for member in cycle)}. {_TIMEOUT} "
            "Use the groups in one order on all ranks, and let one of two peers receive before it sends."
        )
        return self.create_finding(ErrorCode.WAIT_CYCLE, message, *(member.program for member in cycle))

    def _diagnose_disagreement(self, first: CollectiveProgram, second: CollectiveProgram) -> ReportedFinding:
        first_channels, second_channels = (
            Counter(row.channel for row in self._list_remaining(own.rank) if _are_counterparts(row, other))
            for own, other in ((first, second), (second, first))
        )
        if first_channels == second_channels:
            code, cause = ErrorCode.COLLECTIVE_ORDER, "issue their collectives in different orders"
        elif first_channels.total() == second_channels.total():
            code, cause = ErrorCode.COLLECTIVE_MISMATCH, "issue different collectives"
        else:
            rank = first.rank if first_channels.total() < second_channels.total() else second.rank
            code, cause = ErrorCode.MISSING_COLLECTIVE, f"disagree, because rank {rank} skips a collective"
        message = (
            f"Ranks {first.rank} and {second.rank} of {_describe_group(first.collective)} {cause}: "
            f"{self.describe_program(first)} is {_describe_arguments(first)}, but "
            f"{self.describe_program(second)} is {_describe_arguments(second)}. {_TIMEOUT} "
            "Give the ranks of a group the same collectives, with equal sizes and types, in one order."
        )
        return self.create_finding(code, message, first, second)

    def _diagnose_absence(
        self, program: CollectiveProgram, peer: int, notify: str, peer_calls: list[Call]
    ) -> ReportedFinding:
        collective, subject = program.collective, self.describe_program(program)
        for other in (call.program for call in peer_calls):
            own, theirs = collective.communicator, other.collective.communicator
            if own != theirs and (own.name == theirs.name or other.channel[1:] == program.channel[1:]):
                message = (
                    f"{subject} is in {_describe_group(collective)}, but {self.describe_program(other)} "
                    f"is in {_describe_group(other.collective)}. {_TIMEOUT} Give both the same group."
                )
                return self.create_finding(ErrorCode.COLLECTIVE_MISMATCH, message, program, other)
        message = (
            f"{subject} hangs: it is {_describe_arguments(program)} in {_describe_group(collective)}, and no "
            f"remaining task of rank {peer} records its {notify!r} notify. {_TIMEOUT} Add the matching "
            f"collective to rank {peer}, on every path through its branches."
        )
        finding = self.create_finding(ErrorCode.MISSING_COLLECTIVE, message, program)
        return finding.replace(ranks=(*finding.ranks, peer))
