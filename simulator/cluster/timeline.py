"""Times all ranks together. Each device has its own cores and memory, and transfers compete for links."""

from collections.abc import Iterator, Sequence

from ...data.chips.profiles import Chip
from ...data.tables.base import NONE
from ...data.tables.cluster import Transfer
from ..device.trace import TaskLocation
from ..ops.cost import Cost
from ..ops.hccl.cost import Port, compute_transfer_us, get_collective_timing, list_ports
from ..timing.engine import StepResources, StepTimes, simulate_timing
from ..timing.timeline import Timeline
from .executor import Call, ClusterTrace
from .program import CollectiveProgram, RankProgram

_ZERO_COST = Cost()


class _RankTimeline(Timeline):
    """A rank's steps and host calls. The cluster replaces their times and their critical path."""

    critical_steps: set[int]

    @property
    def predecessors(self) -> list[Sequence[int]]:
        return self._predecessors

    def _find_critical_path(self) -> set[int]:
        return self.critical_steps


def _estimate_task_costs(program: CollectiveProgram, chip: Chip) -> list[Cost]:
    """A send takes the time of its exchange's notifies, and then occupies its link."""
    timing, costs = get_collective_timing(program.collective, chip), []
    for batch in program.batches:
        tasks = program.tasks[batch.start : batch.stop]
        peers = [task.peer for task in tasks if task.kind == "send"]
        handshake_us = timing.compute_handshake_us(program.rank, peers) if peers else 0
        for task in tasks:
            if task.kind == "send":
                link = timing.topology.find_link(program.rank, task.peer)
                costs.append(
                    Cost(launch_us=handshake_us, core_us=compute_transfer_us(link, task.bytes, timing.kind))
                )
            else:
                costs.append(
                    Cost(launch_us=timing.compute_reduction_us(task.bytes))
                    if task.kind == "reduce"
                    else _ZERO_COST
                )
    return costs


class ClusterTimeline:
    """`timelines` has one `Timeline` per rank, in which a collective is one step."""

    def __init__(self, ranks: Sequence[RankProgram], trace: ClusterTrace, chip: Chip) -> None:
        self.ranks, self.trace, self.chip = ranks, trace, chip
        self._predecessors = [step.predecessors for step in trace.steps]
        self._costs = [_ZERO_COST] * len(trace.steps)
        self._resources = StepResources([0] * len(trace.steps), {})
        self._add_collective_costs()
        self.timelines = [
            _RankTimeline(rank.runtime, rank_trace, rank.diagnosis)
            for rank, rank_trace in zip(ranks, trace.traces, strict=True)
        ]
        step_indices = [self._add_rank_costs(rank, timeline) for rank, timeline in enumerate(self.timelines)]
        self._times = starts, ends, causes = simulate_timing(
            self._predecessors, self._costs, chip, self._resources
        )
        last_step = max((indices[-1] for indices in trace.step_indices), key=ends.__getitem__)
        self.latency_us = ends[last_step]
        critical_steps = set()
        while last_step != NONE:
            critical_steps.add(last_step)
            last_step = causes[last_step]
        # The critical path can change ranks inside a collective, which then counts for the later rank.
        for timeline, indices in zip(self.timelines, step_indices, strict=True):
            rank_starts = [starts[self._get_first_step(index)] for index in indices]
            timeline.times = StepTimes(rank_starts, [ends[index] for index in indices], [])
            timeline.critical_steps = {step for step, index in enumerate(indices) if index in critical_steps}

    def _get_first_step(self, index: int) -> int:
        call = self.trace.steps[index].call if index < len(self.trace.steps) else None
        return call.first_step if call else index

    def _iterate_sends(self) -> Iterator[tuple[int, Call, int]]:
        """Yield the step, the call and the task index of each copy over a link."""
        for index, (_, call, task_index) in enumerate(self.trace.steps):
            if call and task_index != NONE and call.program.tasks[task_index].kind == "send":
                yield index, call, task_index

    def _add_collective_costs(self) -> None:
        programs = {call.program for call in self.trace.calls}
        task_costs = {program: _estimate_task_costs(program, self.chip) for program in programs}
        for call in self.trace.calls:
            timing = get_collective_timing(call.program.collective, self.chip)
            self._costs[call.first_step] = Cost(launch_us=self.chip.overheads.kernel + timing.launch_us)
        for index, (_, call, task_index) in enumerate(self.trace.steps):
            if call and task_index != NONE:
                self._costs[index] = task_costs[call.program][task_index]
        port_ids: dict[Port, int] = {}
        for index, call, task_index in self._iterate_sends():
            rank, peer = call.program.rank, call.program.tasks[task_index].peer
            ports = list_ports(
                call.program.collective.communicator.topology.find_link(rank, peer), rank, peer
            )
            self._resources.ports[index] = [port_ids.setdefault(port, len(port_ids)) for port in ports]

    def _add_rank_costs(self, rank: int, timeline: _RankTimeline) -> list[int]:
        """Return the index in the cluster of each step and host call of `timeline`."""
        indices, first_host_call = list(self.trace.step_indices[rank]), len(self._costs)
        host_call_count = len(timeline.costs) - len(indices)
        indices += range(first_host_call, first_host_call + host_call_count)
        self._predecessors += [()] * host_call_count
        self._costs += [_ZERO_COST] * host_call_count
        self._resources.devices.extend([rank] * host_call_count)
        for index, cost, predecessors in zip(indices, timeline.costs, timeline.predecessors, strict=True):
            first_step = self._get_first_step(index)
            self._predecessors[first_step] = [indices[earlier] for earlier in predecessors]
            self._resources.devices[index] = rank
            if first_step == index:
                self._costs[index] = cost
        return indices

    def list_transfers(self) -> list[Transfer]:
        transfers = []
        for index, call, task_index in self._iterate_sends():
            program, task = call.program, call.program.tasks[task_index]
            link = program.collective.communicator.topology.find_link(program.rank, task.peer)
            node = self.ranks[program.rank].runtime.get_node(TaskLocation(program.entry))
            times = self._times.starts[index], self._times.ends[index], self._costs[index].core_us
            name = node.name if node else ""
            transfers.append(
                Transfer(program.rank, task.peer, link.name, task.bytes, *times, task.task, name)
            )
        return transfers
