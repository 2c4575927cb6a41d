"""A plan, loaded for a chip and ready to run any number of times."""

from collections.abc import Sequence
from random import Random

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.addresses import ARENA_BASE, WEIGHT_BASE
from ...data.options.job import Job
from ...data.tables.base import NONE, Tables
from ...data.tables.graph import Binding, Buffer, KernelCode, Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.program import Arena
from ...data.tables.vendor import VendorSummary
from ...data.tensors.formats import UNKNOWN
from ..device.decoder import Decoder
from ..device.machine import Machine, MachineStatus
from ..device.memory import Memory
from ..device.trace import NO_CONTEXT, Driver, ExecutionTrace, Step, TaskLocation
from .control_flow import AssumedPath
from .graph import HostGraph
from .hang_detection import VisitCounter
from .image import ProgramImage
from .issuer import TaskIssuer
from .loader import load_static_plan
from .program import Program


def get_memory_limit(chip: Chip, budget: int | None = None) -> int:
    return min(int(chip.memory_gib * (1 << 30)), budget or 1 << 62)


def _create_empty_program(tables: Tables, arena: Arena) -> Program:
    ids, spaces, sizes, offsets = (
        tables.read_column(Buffer, name) for name in ("id", "space", "size", "offset")
    )
    bindings = tables.read_rows(Binding)
    if (
        ids != list(range(len(ids)))
        or min(sizes, default=0) < (UNKNOWN if tables.plan_kind == PlanKind.DYNAMIC_SHAPES else 0)
        or not all(0 <= binding.buffer < len(ids) for binding in bindings)
    ):
        message = "The buffers must be numbered from 0 in row order, with no negative size."
        raise DeviceFaultError(ErrorCode.BAD_BUFFERS, message)
    bases = [
        NONE if offset == NONE else offset + (WEIGHT_BASE if space == "weight" else ARENA_BASE)
        for space, offset in zip(spaces, offsets, strict=True)
    ]
    return Program(bindings, [max(size, 0) for size in sizes], bases, arena.size)


class Runtime:
    """Raises `DeviceFaultError` if the plan cannot be loaded.

    A plan with dynamic shapes is loaded for one set of `inputs`. Without them, `path` decides the switches
    that depend on data, and `uses_placeholders` replaces each dynamic dimension with 1.
    """

    def __init__(
        self,
        tables: Tables,
        job: Job,
        chip: Chip,
        inputs: Sequence[np.ndarray] | None = None,
        path: AssumedPath | None = None,
        uses_placeholders: bool = False,
    ) -> None:
        self.graph, self.chip = HostGraph(tables), chip
        self._branchless_trace: ExecutionTrace | None = None
        if not tables.read_rows(Arena):
            raise DeviceFaultError(ErrorCode.BAD_BUFFERS, "The arena table has no row.")
        self.arena = tables.read_rows(Arena)[0]
        program = self.program = _create_empty_program(tables, self.arena)
        image = ProgramImage(self.graph, program)
        if tables.plan_kind == PlanKind.DYNAMIC_SHAPES:
            from .dynamic_shape_executor import DynamicShapeExecutor
            from .dynamic_tensors import DynamicTensorTable
            from .node_runner import InferringNodeRunner
            from .placeholder_runner import PlaceholderNodeRunner

            tensors = DynamicTensorTable(self._create_issuer(image, job))
            if uses_placeholders:
                runner = PlaceholderNodeRunner(tensors)
            else:
                runner = InferringNodeRunner(tensors, job, inputs)
            DynamicShapeExecutor(tensors, runner, path or AssumedPath()).issue_tasks()
        elif self.arena.pooled:
            from .dynamic_executor import issue_tasks

            issue_tasks(self._create_issuer(image, job), job)
        else:
            load_static_plan(image)
        self.memory = Memory(program.control)
        self.decoder = Decoder(self.memory, tables.read_column(KernelCode, "code"), chip)
        self.input_write = program.bind_caller_access("input")
        self.output_read = program.bind_caller_access("output")
        vendor = tables.read_rows(VendorSummary) if tables.plan_kind == PlanKind.VENDOR else []
        self._last_stream = next((row.last_stream for row in vendor if row.planning == "vendor"), None)

    def _create_issuer(self, image: ProgramImage, job: Job) -> TaskIssuer:
        capacity = max(0, get_memory_limit(self.chip, job.max_memory) - self.arena.weight_bytes)
        return TaskIssuer(image, self.chip, capacity)

    def get_node(self, location: TaskLocation | Step) -> Node | None:
        """Return the node that the entry or context at `location` belongs to."""
        if location.entry < 0:
            return None
        entry, nodes = self.program.entries[location.entry], self.graph.nodes
        is_stream_task = location.context == NO_CONTEXT
        index = entry.node if is_stream_task else self.program.context_nodes[entry.task][location.context]
        if not 0 <= index < len(nodes):
            return None
        node = nodes[index]
        # A lane's context represents all slices of its op, which are consecutive nodes.
        return nodes[min(index + location.thread, len(nodes) - 1)] if node.thread == 0 else node

    def create_machine(self, driver: Driver, rng: Random | None = None) -> Machine:
        """Return a machine that has the program's entries enqueued and has run none of them."""
        counter = VisitCounter(self.graph)

        def count_visit(location: TaskLocation, choice: int) -> int:
            node = self.get_node(location)
            trip_count = self.graph.get_trip_count(node) if node else NONE
            return counter.count_visit(location, node, trip_count, choice)

        machine = Machine(self.decoder, driver, rng, count_visit)
        machine.enqueue_entries(self.program.entries)
        machine.start_run(self.input_write, self._last_stream)
        return machine

    def run_program(self, driver: Driver, rng: Random | None = None) -> ExecutionTrace:
        """Run the program on one device. No other device records a signal, so a blocked run is a deadlock."""
        machine = self.create_machine(driver, rng)
        if machine.advance_streams() == MachineStatus.IDLE:
            machine.finish_run(self.output_read)
        return machine.trace

    def trace_program(self, driver: Driver, rng: Random | None = None) -> ExecutionTrace:
        """`run_program` for a `driver` that only chooses branches. A program with no switch runs once."""
        if self._branchless_trace and not rng:
            return self._branchless_trace
        trace = self.run_program(driver, rng)
        if trace.is_complete and not trace.choices and not rng:
            self._branchless_trace = trace
        return trace
