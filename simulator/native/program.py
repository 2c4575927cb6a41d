"""A sequence of passes with the memory that they need, and its binding to the addresses of operands."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ...data.tensors.dtypes import get_item_size
from ...data.tensors.formats import Shape, round_up
from .executor import Executor, allocate_bytes
from .records import SCRATCH_SLOT, VECTOR_BYTES, Launch, Routine, SlotPass
from .views import MAX_ELEMENTS, UntraceableError, View, create_dense_axes

CONSTANTS_SLOT, FIRST_OPERAND_SLOT = 2, 3
UNCHECKED_RANGE = -1  # the range index of a copy between buffers of one dtype


class Program:
    """Setup passes run once for each binding. They repack constant operands into the constants buffer."""

    def __init__(self, operand_count: int) -> None:
        self.slot_addresses = [0] * (FIRST_OPERAND_SLOT + operand_count)
        self.constant_slots = {CONSTANTS_SLOT}
        self.buffer_sizes = {SCRATCH_SLOT: 0, CONSTANTS_SLOT: 0}
        self.passes: list[int] = []
        self.setup_passes: list[int] = []
        self.range_count = 0
        self._arrays: dict[int, tuple[np.ndarray, int]] = {}
        self._scalars: dict[bytes, int] = {}

    def retain_array(self, array: np.ndarray) -> int:
        """Keep `array` alive, and return its address."""
        if id(array) not in self._arrays:
            self._arrays[id(array)] = (array, array.ctypes.data)
        return self._arrays[id(array)][1]

    def retain_record(self, record: Sequence) -> int:
        return self.retain_array(np.array(record, np.int64))

    def retain_scalar(self, value: float) -> int:
        """Return the address of a vector of `value`."""
        if (key := np.float32(value).tobytes()) not in self._scalars:
            (vector := allocate_bytes(VECTOR_BYTES)).view(np.float32).fill(value)
            self._scalars[key] = self.retain_array(vector)
        return self._scalars[key]

    def add_slot(self, address: int = 0) -> int:
        self.slot_addresses.append(address)
        return len(self.slot_addresses) - 1

    def add_literal(self, array: np.ndarray) -> View:
        data = allocate_bytes(array.size * 4)
        data.view(np.float32)[:] = array.ravel()
        self.constant_slots.add(slot := self.add_slot(self.retain_array(data)))
        return View(slot, 0, "float32", create_dense_axes(array.shape))

    def add_range(self) -> int:
        self.range_count += 1
        return self.range_count - 1

    def repeat_passes(self, first_pass: int, count: int, cursors: dict[int, View]) -> None:
        """Repeat the passes from `first_pass`. Each slot in `cursors` advances along its view's axis 0."""
        body = self.passes[first_pass:]
        del self.passes[first_pass:]
        starts = {
            slot: (view.offset + view.axes[0].list_offsets()).tolist() for slot, view in cursors.items()
        }
        for step in range(count):
            for slot, view in cursors.items():
                offset = starts[slot][step] * get_item_size(view.dtype)
                self.passes.append(self.retain_record(SlotPass(Routine.SLOT, 1, slot, view.slot, offset)))
            self.passes += body

    def allocate_buffer(self, shape: Shape, dtype: str = "float32", slot: int = SCRATCH_SLOT) -> View:
        if prod(shape) > MAX_ELEMENTS:
            raise UntraceableError(f"a temporary has shape {list(shape)}")
        start, item_size = self.buffer_sizes[slot], get_item_size(dtype)
        self.buffer_sizes[slot] += round_up(prod(shape) * item_size, VECTOR_BYTES)
        return View(slot, start // item_size, dtype, create_dense_axes(shape))


class BoundProgram:
    def __init__(
        self,
        program: Program,
        operands: Sequence[np.ndarray],
        executor: Executor,
        constants: np.ndarray | None = None,
    ) -> None:
        """A vector must be readable from every address in `operands`.

        `constants` are those of another binding of `program` to the same constant operands.
        """
        self._program, self._operands = program, operands
        self.constants = (
            allocate_bytes(program.buffer_sizes[CONSTANTS_SLOT]) if constants is None else constants
        )
        self._ranges = np.zeros(1 + program.range_count, np.int64)
        self._slots = np.array(program.slot_addresses, np.int64)
        addresses = [
            self._ranges.ctypes.data + 8,
            0,
            *(data.ctypes.data for data in (self.constants, *operands)),
        ]
        self._slots[: len(addresses)] = addresses
        executor.reserve_scratch(program.buffer_sizes[SCRATCH_SLOT])
        if program.setup_passes and constants is None:
            executor.run_launch(self._create_launch(program.setup_passes))
        self.launch_address = self._create_launch(program.passes)

    def _create_launch(self, passes: list[int]) -> int:
        self._passes = np.array(passes, np.int64)
        launch = Launch(
            self._passes.ctypes.data, len(passes), self._slots.ctypes.data, self._program.range_count
        )
        self._launch = np.array(launch, np.int64)
        return self._launch.ctypes.data
