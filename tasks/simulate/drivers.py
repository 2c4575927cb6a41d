"""The drivers of a simulation: one computes values, and one only follows a path for timing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from random import Random
from typing import NamedTuple

import numpy as np

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.tables.findings import Finding
from ...simulator.device.operations import BoundOperation, Switch
from ...simulator.device.queue import QueueEntry
from ...simulator.device.trace import Driver, ExecutionTrace, TaskLocation
from ...simulator.host.control_flow import AssumedPath, SwitchVisit
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.numerics import create_numeric_state
from ...simulator.host.runtime import Runtime, get_memory_limit
from ...simulator.host.weights import map_weight_regions
from ...simulator.ops.pseudo import get_pseudo_op
from ...simulator.ops.user_ops import UserOpError
from .overflow_monitor import OverflowMonitor


class TimingOnlyDriver(Driver):
    """Computes no values, so `path` decides each switch."""

    def __init__(self, runtime: Runtime, path: AssumedPath) -> None:
        self.runtime, self.path = runtime, path
        self._visits: Counter[TaskLocation] = Counter()

    def choose_branch(self, location: TaskLocation, switch: Switch, addresses: Sequence[int]) -> int:
        graph, node = self.runtime.graph, self.runtime.get_node(location)
        visit = SwitchVisit(location, self._visits[location])
        self._visits[location] += 1
        if node is None:
            raise DeviceFaultError(ErrorCode.BAD_SWITCH, "it belongs to no node")
        if get_pseudo_op(node.op).is_loop:
            return self.path.choose_iteration(graph, node, graph.get_trip_count(node), visit)
        return min(self.path.choose_branch(graph, node), switch.branch_count - 1)


class _FixedRun(NamedTuple):
    control: bytes
    entries: list[QueueEntry]
    tasks: list[tuple[TaskLocation, BoundOperation]]
    trace: ExecutionTrace


class NumericDriver(Driver):
    def __init__(self, runtime: Runtime, diagnosis: Diagnosis, rng: Random | None = None) -> None:
        self.runtime, self.diagnosis, self.memory = runtime, diagnosis, runtime.memory
        self.numerics = create_numeric_state(runtime.graph, runtime.memory, runtime.chip, rng)
        self.reset_findings()
        program = runtime.program
        self._weights = map_weight_regions(runtime.graph.tables, program)
        if not 0 <= program.arena_size <= get_memory_limit(runtime.chip):
            message = f"An arena of {program.arena_size:,} bytes does not fit {runtime.chip.name}."
            raise DeviceFaultError(ErrorCode.OUT_OF_MEMORY, message)
        self._is_mapped = False
        self._fixed_run: _FixedRun | None = None

    def reset_findings(self) -> None:
        self.monitor = OverflowMonitor(self.numerics, self.diagnosis)
        self.numerics.on_float_exception = self.monitor.record_exception

    def _iterate_binding_views(self, direction: str) -> Iterator[np.ndarray]:
        program = self.runtime.program
        for binding in program.bindings:
            if binding.direction == direction:
                size = prod(binding.shape) * np.dtype(binding.dtype).itemsize
                try:
                    data = self.memory.get_view(program.bases[binding.buffer], size, writable=True)
                except DeviceFaultError as fault:
                    message = f"The {direction} {binding.name!r} is outside the arena."
                    raise DeviceFaultError(fault.code, message) from fault
                yield data.view(binding.dtype).reshape(binding.shape)

    def write_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        """Poison the arena, and copy `inputs` to it."""
        if self._is_mapped:
            self.memory.poison_arena()
        else:
            self.memory.map_regions(self.runtime.program.arena_size, self._weights)
            self._is_mapped = True
        for target, values in zip(self._iterate_binding_views("input"), inputs, strict=True):
            target[...] = values

    def run_batch(self, inputs: Sequence[np.ndarray]) -> ExecutionTrace:
        """If the program has one possible order and its bytes are unchanged, it is decoded only once."""
        self.write_inputs(inputs)
        program, run = self.runtime.program, self._fixed_run
        if run and (run.control, run.entries) == (program.control, program.entries):
            try:
                for location, work in run.tasks:
                    self.execute_work(location, work)
            except DeviceFaultError:
                self.write_inputs(inputs)  # the machine repeats the run, to record the fault
            else:
                return run.trace
        control, trace = bytes(program.control), self.runtime.run_program(self, self.numerics.rng)
        if trace.is_complete and not trace.choices and not self.numerics.rng:
            tasks = [(step.location, step.work) for step in trace.steps if step.work and step.entry >= 0]
            self._fixed_run = _FixedRun(control, list(program.entries), tasks, trace)
        return trace

    def get_output_views(self) -> list[np.ndarray]:
        """Return the outputs in the arena, which the next run overwrites."""
        return list(self._iterate_binding_views("output"))

    def read_outputs(self) -> list[np.ndarray]:
        return [values.copy() for values in self.get_output_views()]

    def execute_work(self, location: TaskLocation, work: BoundOperation) -> None:
        self.monitor.begin_kernel(location, work)
        try:
            work.operation.run(self.numerics, work.addresses)
        except UserOpError as error:
            raise error.with_node_name(self.monitor.find_node_name(error.op_name)) from error.__cause__

    def choose_branch(self, location: TaskLocation, switch: Switch, addresses: Sequence[int]) -> int:
        return switch.evaluate_selector(self.memory, addresses)

    def iterate_findings(self) -> Iterator[Finding]:
        return self.monitor.iterate_findings()
