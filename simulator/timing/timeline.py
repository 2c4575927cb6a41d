"""Estimates the cost of each step of a run, adds the host's calls, and simulates their timing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from ...data.errors import ErrorCode
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.results import HOST_STREAM, Span
from ..device.operations import DeviceOperation
from ..device.trace import NO_CONTEXT, ExecutionTrace, Step, TaskLocation
from ..host.control_flow import Iteration
from ..host.diagnosis import Diagnosis
from ..host.runtime import Runtime
from ..ops.cost import Cost
from .engine import compute_resource_bound_us, get_host_cost, get_sync_costs, simulate_timing
from .l2_residency import L2Residency

_ZERO_COST = Cost()
_SIGNAL_UNITS = {
    "record": "EVENT_RECORD",
    "wait": "EVENT_WAIT",
    "take": "NOTIFY_WAIT",
    "reset": "EVENT_RESET",
}


class Timeline:
    def __init__(
        self,
        runtime: Runtime,
        trace: ExecutionTrace,
        diagnosis: Diagnosis,
        extrapolated: Sequence[Iteration] = (),
    ) -> None:
        """`extrapolated` lists inner loops before outer ones. Their repeats are added to each last step."""
        self.entries, self.chip = runtime.program.entries, runtime.chip
        self.trace, self.diagnosis = trace, diagnosis
        self._cost_cache: dict[tuple[DeviceOperation, tuple[float, ...], bool], Cost] = {}
        self._overheads = get_sync_costs(self.chip)
        self._residency = L2Residency(trace.steps, self.chip)
        self._first_steps: dict[int, int] = {}  # by entry
        self._last_steps: dict[int, int] = {}
        self.costs = [self._estimate_step_cost(index, step) for index, step in enumerate(trace.steps)]
        self._predecessors: list[Sequence[int]] = [step.predecessors for step in trace.steps]
        self._host_calls = self._add_host_calls()
        for iteration in extrapolated:
            index, iteration_cost = self._get_step_indices(iteration)[1], self.measure_iteration(iteration)
            launch_us = self.costs[index].launch_us + iteration.repeat_count * iteration_cost.launch_us
            self.costs[index] = self.costs[index]._replace(launch_us=launch_us, basis=iteration_cost.basis)
        self.times = simulate_timing(self._predecessors, self.costs, self.chip)

    @cached_property
    def _steps_by_location(self) -> dict[TaskLocation, list[int]]:
        indices = defaultdict(list)
        for index, step in enumerate(self.trace.steps):
            indices[step.location].append(index)
        return indices

    def _get_step_indices(self, iteration: Iteration) -> list[int]:
        return [
            self._steps_by_location[visit.location][visit.occurrence]
            for visit in (iteration.start, iteration.end)
        ]

    def measure_iteration(self, iteration: Iteration) -> Cost:
        """Return, as `launch_us`, the duration of the iteration's steps and host calls on an idle chip."""
        start, end = self._get_step_indices(iteration)
        step_count, first_entry = len(self.trace.steps), self.trace.steps[start].entry
        positions, indices = {end: 0}, [end]
        for index in indices:
            for earlier in self._predecessors[index]:
                is_host_call = earlier >= step_count
                is_inside = (
                    self._host_calls[earlier - step_count] > first_entry if is_host_call else earlier > start
                )
                if is_inside and earlier not in positions:
                    positions[earlier] = len(indices)
                    indices.append(earlier)
        predecessors = [
            [positions[earlier] for earlier in self._predecessors[index] if earlier in positions]
            for index in indices
        ]
        costs = [self.costs[index] for index in indices]
        time_by_basis = Counter()
        for cost in costs:
            time_by_basis[cost.basis] += cost.total_us  # pyright: ignore[reportArgumentType]
        return Cost(
            launch_us=simulate_timing(predecessors, costs, self.chip).ends[0],
            basis=time_by_basis.most_common(1)[0][0],
        )

    def _estimate_step_cost(self, index: int, step: Step) -> Cost:
        if step.entry < 0:
            return _ZERO_COST
        entry = self.entries[step.entry]
        self._first_steps.setdefault(step.entry, index)
        self._last_steps[step.entry] = index
        if not step.work:
            if entry.kind == "ffts":
                return _ZERO_COST if step.context == NO_CONTEXT else self._overheads.context
            return self._overheads.wait if entry.kind in ("wait", "take") else self._overheads.signal
        operation, cold = step.work.operation, self._residency.record_access(step.work)
        key = (operation, cold, entry.chained)
        if (cost := self._cost_cache.get(key)) is None:
            # No measurement shows a kernel starting sooner as a context, so it keeps its gap there too.
            cost = operation.estimate_cost(self.chip, cold)
            cost = cost._replace(macs=int(cost.macs), bytes=int(cost.bytes))  # the types of a span
            cost = self._cost_cache[key] = cost._replace(gap_us=0, launch_us=0) if entry.chained else cost
        return cost

    def _add_host_calls(self) -> list[int]:
        """Add a chain of host calls, each of which precedes its entry. Return the entry of each call."""
        predecessors = self._predecessors
        calls: list[int] = []
        previous: tuple[int, ...] = ()
        for index, entry in enumerate(self.entries):
            if entry.host_us:
                predecessors.append(previous)
                self.costs.append(get_host_cost(entry.host_us))
                calls.append(index)
                previous = (len(predecessors) - 1,)
                if (first := self._first_steps.get(index)) is not None:
                    predecessors[first] = (*predecessors[first], *previous)
            if entry.host_waits and index in self._last_steps:
                previous = (*previous, self._last_steps[index])
        return calls

    @property
    def latency_us(self) -> float:
        return self.times.ends[len(self.trace.steps) - 1]

    def compute_lower_bounds_us(self, edges: Iterable[tuple[int, int]]) -> tuple[float, float]:
        """Return two bounds for any schedule: the longest path along the node `edges`, and resource use."""
        node_us: dict[int, float] = {}
        for step, cost in zip(self.trace.steps, self.costs, strict=False):
            if step.work and (node := self.diagnosis.get_node(step)):
                # A node's steps can be slices that run concurrently, so only the longest one counts.
                node_us[node.id] = max(node_us.get(node.id, 0), cost.total_us)
        ends = dict(node_us)
        for source, target in sorted(edges):
            if source < target:
                ends[target] = max(ends.get(target, 0), ends.get(source, 0) + node_us.get(target, 0))
        return max(ends.values(), default=0.0), compute_resource_bound_us(self.costs, self.chip)

    def _find_critical_path(self) -> set[int]:
        path, step = set(), len(self.trace.steps) - 1
        while step != NONE:
            path.add(step)
            step = self.times.causes[step]
        return path

    def _create_span(self, index: int, step: Step, unit: str, critical: bool) -> Span:
        entry, cost = self.entries[step.entry], self.costs[index]
        node = self.diagnosis.get_node(step)
        if step.work and node:
            name, op = node.name, step.work.operation.op or node.op
        else:
            subject = entry.signal.id if entry.signal.kind else node.name if node else entry.task
            name, op = f"{entry.kind} {subject}", ""
        node_id, stream = node.id if node else NONE, HOST_STREAM if unit == "HOST" else entry.stream
        start_us, end_us = self.times.starts[index], self.times.ends[index]
        block_dim, basis = step.work.operation.block_dim if step.work else 0, cost.basis if op else ""
        # This runs once per step, and keyword arguments are measurably slower.
        return Span(
            entry.task, step.context, stream, node_id, name, op, unit, start_us, end_us,
            block_dim, cost.bound, cost.macs, cost.bytes, critical, basis,
        )  # fmt: skip

    def list_spans(self) -> list[Span]:
        critical, spans = self._find_critical_path(), []
        for index, step in enumerate(self.trace.steps):
            if step.entry < 0:
                continue
            unit = step.work.operation.unit if step.work else _SIGNAL_UNITS.get(self.entries[step.entry].kind)
            if unit:
                spans.append(self._create_span(index, step, unit, index in critical))
        for index, entry in enumerate(self._host_calls, len(self.trace.steps)):
            spans.append(
                self._create_span(index, Step(entry, NO_CONTEXT, 0, (), None), "HOST", index in critical)
            )
        return sorted(spans, key=attrgetter("start_us"))

    def check_timeouts(self) -> Iterator[Finding]:
        """Yield a finding for each wait that exceeds `timeout_ms`, measured from its kernel's start."""
        for index, step in enumerate(self.trace.steps):
            if step.entry >= 0 and (timeout_ms := self.entries[step.entry].timeout_ms) != NONE:
                waited_ms = (
                    self.times.ends[index] - min(self.times.starts[earlier] for earlier in step.predecessors)
                ) / 1e3
                if waited_ms > timeout_ms:
                    location = TaskLocation(step.entry)
                    cause = f"the op takes {waited_ms:.3g} ms, and timeout_ms is {timeout_ms}"
                    message = f"{self.diagnosis.describe_location(location)} times out: {cause}."
                    yield self.diagnosis.create_finding(ErrorCode.TIMEOUT, message, [location])
