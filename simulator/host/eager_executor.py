"""Computes the entries that the host has issued so far, when the host needs a result to continue."""

from collections.abc import Mapping

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError
from ...data.tables.graph import KernelCode
from ..device.decoder import Decoder
from ..device.machine import Machine
from ..device.memory import Memory
from ..device.operations import BoundOperation
from ..device.trace import Driver, TaskLocation
from ..ops.user_ops import NodeErrorContext
from .graph import HostGraph
from .launch_dump import dump_launch_args
from .numerics import create_numeric_state
from .program import Program
from .weights import map_weight_regions


class EagerExecutor(Driver):
    """Drives a machine with its own arena. `inputs` maps buffers to their values.

    Issue order is a legal order, so all computation runs on one stream. The timed run checks the waits.
    """

    def __init__(
        self, graph: HostGraph, program: Program, chip: Chip, inputs: Mapping[int, np.ndarray]
    ) -> None:
        self.graph, self.program, self.memory = graph, program, Memory(program.control)
        self.memory.map_regions(program.arena_size, map_weight_regions(graph.tables, program))
        for buffer, array in inputs.items():
            target = self.memory.get_view(program.bases[buffer], array.nbytes, writable=True)
            target[:] = np.frombuffer(array.tobytes(), np.uint8)
        self._numerics = create_numeric_state(graph, self.memory, chip)
        self._decoder = Decoder(self.memory, graph.tables.read_column(KernelCode, "code"), chip)
        self._machine = Machine(self._decoder, self)
        self._next_entry = 0

    def execute_pending_tasks(self) -> None:
        pending, self._next_entry = self.program.entries[self._next_entry :], len(self.program.entries)
        self.memory.grow_arena(self.program.arena_size)
        self._machine.enqueue_entries(
            entry._replace(stream=0) for entry in pending if entry.kind in ("kernel", "aicpu", "memcpy")
        )
        self._machine.advance_streams()
        if self._machine.trace.fault:
            location, fault = self._machine.trace.fault
            message = f"Node {self._get_node_name(location)!r} faults: {fault}."
            entry = self._machine.entries[location.entry]
            message += dump_launch_args(self.graph, self.program, self._decoder, entry)
            raise DeviceFaultError(fault.code, message) from fault

    def execute_work(self, location: TaskLocation, work: BoundOperation) -> None:
        with NodeErrorContext(self._get_node_name(location)):
            work.operation.run(self._numerics, work.addresses)

    def _get_node_name(self, location: TaskLocation) -> str:
        return self.graph.nodes[self._machine.entries[location.entry].node].name
