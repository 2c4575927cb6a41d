"""Checks the collectives of all ranks together. Each rank's own plan has been verified alone.

That check treats a collective as one task that reads its input and writes its output. This one covers the
tasks within the collectives, and the happens-before relation that their notifies add between the ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ...data.errors import ErrorCode
from ...data.results import ReportedFinding
from ...data.tables.base import NONE
from ...data.tables.cluster import CollectiveTask
from ...data.tables.findings import Skipped
from ...data.tables.graph import ROOT
from ...simulator.cluster.diagnosis import ClusterDiagnosis
from ...simulator.cluster.executor import Call, ClusterTrace, Notify
from ...simulator.cluster.expansion import expand_collective
from ...simulator.cluster.program import CollectiveProgram, RankProgram
from ...simulator.device.operations import AccessMode
from ...simulator.device.trace import TaskLocation
from ...simulator.ops.hccl.cost import select_expansion_mode
from ..common.ordering import AncestorSet, compute_ancestor_sets
from ..verify.hazards import AccessHistory
from .branches import ClusterPathExplorer

MAX_FINDINGS_PER_CODE = 10
_MAX_LISTED_BRANCHES = 16
_OPERAND_CONTENT = 0


def _list_copies(tasks: Sequence[CollectiveTask]) -> list[tuple[object, ...]]:
    return [(task.kind, task.peer, *task[5:]) for task in tasks if task.kind not in ("record", "wait")]


class _TraceCheck:
    def __init__(self, ranks: Sequence[RankProgram], trace: ClusterTrace) -> None:
        self.ranks, self.trace, self.diagnosis = ranks, trace, ClusterDiagnosis(ranks, trace)
        sequence_numbers = [NONE] * len(trace.steps)
        # By rank and region, and then by communicator for a buffer, or by call for its operands.
        self._histories: defaultdict[tuple[int, str, Hashable], AccessHistory] = defaultdict(
            lambda: AccessHistory(sequence_numbers)
        )
        self._access_counts: Counter[Hashable] = Counter()
        self._contents: dict[Hashable, int] = {}
        self._last_vector_calls: dict[int, Call] = {}  # by rank
        self._concurrent_calls: list[tuple[CollectiveProgram, CollectiveProgram]] = []
        self._last_uses: dict[Notify, int] = {}
        self._notify_races: dict[Notify, tuple[int, int]] = {}
        ancestor_sets = compute_ancestor_sets([step.predecessors for step in trace.steps])
        for index, ((_, call, task_index), ancestors) in enumerate(
            zip(trace.steps, ancestor_sets, strict=True)
        ):
            if call and task_index != NONE:
                self._visit_task(index, call, task_index, ancestors)
            elif call and index == call.first_step:
                self._visit_call(call, ancestors)

    def _visit_call(self, call: Call, ancestors: AncestorSet) -> None:
        """HCCL requires that no two collectives run on the vector cores of one device concurrently."""
        program = call.program
        if select_expansion_mode(program.collective, self.ranks[program.rank].runtime.chip.family) == "aiv":
            previous = self._last_vector_calls.get(program.rank)
            if previous and not ancestors.has_step(previous.last_step):
                self._concurrent_calls.append((previous.program, program))
            self._last_vector_calls[program.rank] = call

    def _visit_task(self, step: int, call: Call, task_index: int, ancestors: AncestorSet) -> None:
        program, task = call.program, call.program.tasks[task_index]
        if task.kind in ("record", "wait"):
            # A notify is one bit, so its records and waits must alternate in every execution.
            notify = call.get_notify(task_index)
            earlier = self._last_uses.get(notify, NONE)
            is_repeated = earlier != NONE and self._get_task(earlier).kind == task.kind
            if is_repeated or not ancestors.has_step(earlier):
                self._notify_races.setdefault(notify, (earlier, step))
            self._last_uses[notify] = step
        elif task.bytes:
            write_mode = AccessMode.ACCUMULATE if task.kind == "reduce" else AccessMode.WRITE
            for region, offset, mode in (
                (task.source, task.source_offset, AccessMode.READ),
                (task.target, task.target_offset, write_mode),
            ):
                if region == "buffer":
                    owner, sender = (
                        (task.peer, program.rank) if task.kind == "send" else (program.rank, task.peer)
                    )
                    key = (owner, region, program.collective.communicator)
                    content = self._identify_content((key, sender), mode)
                else:
                    key, content = (program.rank, region, call), _OPERAND_CONTENT
                self._histories[key].record_access(
                    step, ancestors, offset, offset + task.bytes, mode, content
                )

    def _identify_content(self, route: Hashable, mode: AccessMode) -> int:
        """The nth read of what a sender wrote to a buffer must find the content of its nth write."""
        self._access_counts[route, mode] += 1
        return self._contents.setdefault((route, self._access_counts[route, mode]), len(self._contents) + 1)

    def _get_program(self, step: int) -> CollectiveProgram:
        call = self.trace.steps[step].call
        assert call
        return call.program

    def _get_task(self, step: int) -> CollectiveTask:
        return self._get_program(step).tasks[self.trace.steps[step].task_index]

    def _create_finding(self, code: ErrorCode, template: str, *steps: int) -> ReportedFinding:
        """Each %s of `template` stands for one of `steps`."""
        programs = list(map(self._get_program, steps))
        descriptions = (
            f"the {self._get_task(step).kind} (collective task {self.trace.steps[step].task_index}) of "
            + self.diagnosis.describe_program(program)
            for step, program in zip(steps, programs, strict=True)
        )
        return self.diagnosis.create_finding(code, template % tuple(descriptions), *programs)

    def _report_hazards(self) -> Iterator[ReportedFinding]:
        for (rank, region, _), history in self._histories.items():
            is_buffer = region == "buffer"
            region = "communication buffer" if is_buffer else f"collective's {region}"
            for pair, access in history.races.items():
                yield self._create_finding(
                    ErrorCode.RACE,
                    f"%s and %s can run in either order, and one writes bytes {access.start:,} to "
                    f"{access.end:,} of the {region} of rank {rank}, which the other uses. A notify is "
                    "missing, or two collectives of one group are unordered; give each its own group.",
                    *pair,
                )
            for (writer, reader), (access, _) in (
                history.bad_reads.items() if is_buffer and not history.races else ()
            ):
                subject = f"%s reads bytes {access.start:,} to {access.end:,} of its communication buffer"
                if writer == NONE:
                    yield self._create_finding(
                        ErrorCode.UNWRITTEN_READ, f"{subject} before any write.", reader
                    )
                else:
                    template = f"{subject}, which hold the data of another transfer, from %s."
                    yield self._create_finding(ErrorCode.OVERWRITTEN_READ, template, reader, writer)

    def _report_notifies(self) -> Iterator[ReportedFinding]:
        for notify, pair in self._notify_races.items():
            template = (
                f"%s and %s use the {notify.name!r} notify from rank {notify.source} to rank {notify.target} "
                "without alternating between record and wait, so a wait can complete too early or never."
            )
            yield self._create_finding(ErrorCode.EVENT_RACE, template, *pair)
        for notify, step in self.trace.raised_notifies.items() if self.trace.is_complete else ():
            template = f"%s leaves its notify at rank {notify.target} set for the next run."
            yield self._create_finding(ErrorCode.EVENT_LEFT_SET, template, step)

    def _report_concurrent_calls(self) -> Iterator[ReportedFinding]:
        for programs in self._concurrent_calls:
            message = (
                f"{' and '.join(map(self.diagnosis.describe_program, programs))} can run concurrently, which "
                "can hang with the expansion mode aiv. Order them, or pass --hccl_op_expansion_mode aicpu."
            )
            yield self.diagnosis.create_finding(ErrorCode.HANG, message, *programs)

    def _report_swapped_calls(self) -> Iterator[ReportedFinding]:
        """Equal collectives pair up in any order, so compare each rank's order with that of its graph."""
        sequences: defaultdict[Hashable, dict[int, list[CollectiveProgram]]] = defaultdict(dict)
        for program in (call.program for call in self.trace.calls):
            peers = {program.rank, *(task.peer for task in program.tasks)}
            is_paired = program.collective.is_point_to_point
            is_outgoing = program.collective.kind == "Send"
            route = (frozenset(peers), is_outgoing == (program.rank == min(peers))) if is_paired else None
            sequences[program.channel, route].setdefault(program.rank, []).append(program)
        for programs_by_rank in sequences.values():
            first, *others = programs_by_rank.values()
            for other in others:
                if finding := self._compare_orders(first, other):
                    yield finding

    def _compare_orders(self, *sequences: list[CollectiveProgram]) -> ReportedFinding | None:
        nodes = [
            [
                node
                for row in programs
                if (node := self.ranks[row.rank].runtime.get_node(TaskLocation(row.entry)))
            ]
            for programs in sequences
        ]
        if len({*map(len, nodes), *map(len, sequences)}) > 1 or any(
            node.graph != ROOT for row in nodes for node in row
        ):
            return None
        orders = [sorted(range(len(row)), key=row.__getitem__) for row in nodes]
        names = [[node.name for node in row] for row in nodes]
        if orders[0] != orders[1]:
            index, severity = (
                next(min(pair) for pair in zip(*orders, strict=True) if pair[0] != pair[1]),
                "error",
            )
        elif names[0] != names[1] and set(names[0]) == set(names[1]):
            index = next(index for index, name in enumerate(names[0]) if name != names[1][index])
            severity = "warning"  # only the names suggest it
        else:
            return None
        first, second = (programs[index] for programs in sequences)
        message = (
            f"{' is paired with '.join(map(self.diagnosis.describe_program, (first, second)))}, because the "
            "two ranks issue collectives with equal arguments in different orders. Nothing hangs, "
            "but they combine different tensors. Use one order on all ranks."
        )
        return self.diagnosis.create_finding(
            ErrorCode.COLLECTIVE_ORDER, message, first, second, severity=severity
        )

    def _report_changed_copies(self) -> Iterator[ReportedFinding]:
        for program in dict.fromkeys(call.program for call in self.trace.calls):
            if _list_copies(program.tasks) != _list_copies(
                expand_collective(program.collective, program.rank)
            ):
                message = (
                    f"The copies of {self.diagnosis.describe_program(program)} differ from those of its "
                    "collective. Restore its rows in the table collective_tasks."
                )
                yield self.diagnosis.create_finding(ErrorCode.WRONG_OPERAND, message, program)

    def report_findings(self) -> Iterator[ReportedFinding]:
        yield from self.diagnosis.diagnose_failure()
        yield from self._report_changed_copies()
        yield from self._report_hazards()
        yield from self._report_notifies()
        yield from self._report_concurrent_calls()
        if self.trace.is_complete:
            yield from self._report_swapped_calls()


def verify_ranks(
    ranks: Sequence[RankProgram], has_one_model: bool
) -> tuple[list[ReportedFinding], list[Skipped]]:
    """Return the findings, which hold for every legal order of the ranks' tasks, and the skipped checks."""
    if not any(rank.collectives for rank in ranks):
        return [], []
    paths, findings, counts = ClusterPathExplorer(ranks, has_one_model), {}, Counter()
    for trace, branches in paths:
        for finding in _TraceCheck(ranks, trace).report_findings():
            if finding in findings:
                continue
            counts[finding.code, finding.severity] += 1
            condition = f" This happens if {', '.join(branches[:_MAX_LISTED_BRANCHES])}." if branches else ""
            is_listed = counts[finding.code, finding.severity] <= MAX_FINDINGS_PER_CODE
            findings[finding] = finding.replace(message=finding.message + condition) if is_listed else None
    omissions = [
        ReportedFinding(
            code=code,
            severity=severity,
            message=f"And {count - MAX_FINDINGS_PER_CODE:,} more with this code.",
        )
        for (code, severity), count in counts.items()
        if count > MAX_FINDINGS_PER_CODE
    ]
    return [*filter(None, findings.values()), *omissions], paths.skipped
