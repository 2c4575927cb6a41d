"""The decoded form of a task: an operation, and the addresses that it runs on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.limits import MAX_TENSOR_BYTES
from ..ops.cost import Cost, estimate_copy_cost
from .memory import Memory, poison_bytes

if TYPE_CHECKING:
    from .traced_kernels import KernelBinder


class AccessMode(IntEnum):
    READ = 0
    WRITE = 1
    ACCUMULATE = 2  # reads, then writes
    DISCARD = 3  # drops cached bytes without writing them back


class FloatException(IntEnum):
    """The reason why a result cannot be represented in fp16."""

    OVERFLOW = 0
    INFINITY = 1  # the value was infinite before the conversion
    NOT_A_NUMBER = 2
    UNDERFLOW = 3
    ROUNDED_INTEGER = 4


@dataclass
class NumericState:
    """The state that operations compute on."""

    memory: Memory
    chip: Chip
    rng: Random | None = None  # shuffles the parts of a split sum
    # The callbacks get the kernel's step index and its values, before and after narrowing respectively.
    on_float_exception: Callable[[FloatException, int, np.ndarray], None] = field(default=lambda *_: None)
    on_result: Callable[[int, np.ndarray], None] | None = None
    binder: KernelBinder | None = None  # without it, NumPy computes every kernel


def check_operand_sizes(*sizes: int) -> tuple[int, ...]:
    if max(sizes, default=0) > MAX_TENSOR_BYTES:
        message = f"it has an operand of {max(sizes):,} bytes, which exceeds any device memory"
        raise DeviceFaultError(ErrorCode.BAD_ADDRESS, message)
    return sizes


class DeviceOperation:
    """The work of a task, without its addresses. Tasks with equal code and tiling share one instance."""

    unit = "OTHER"  # the profiler's task type
    op = ""  # the op name of an auxiliary task, such as a memset
    sizes: Sequence[int] = ()  # by address
    access_modes: Sequence[AccessMode] = ()
    block_dim = 0
    cache_slots: Sequence[int] = ()  # the operands of which it only writes a few rows

    @property
    def accessed_bytes(self) -> Sequence[int]:
        """By address: the bytes that pass through L2."""
        return self.sizes

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        """`cold` is, by address, the fraction of the bytes that is not in the L2 cache."""
        return estimate_copy_cost(sum(self.sizes), chip)

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        pass


class BoundOperation(NamedTuple):
    operation: DeviceOperation
    addresses: Sequence[int]
    slots: Sequence[int]  # the location of each address in the args; the verifier maps it to a buffer


class MemoryAccess(DeviceOperation):
    """Accesses that the verifier checks, with no computation."""

    def __init__(self, sizes: Sequence[int], access_modes: Sequence[AccessMode]) -> None:
        self.sizes, self.access_modes = sizes, access_modes


class Copy(DeviceOperation):
    unit, access_modes = "SDMA", (AccessMode.READ, AccessMode.WRITE)

    def __init__(self, size: int) -> None:
        self.sizes = check_operand_sizes(size, size)

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        source = numerics.memory.get_view(addresses[0], self.sizes[0])
        numerics.memory.get_view(addresses[1], self.sizes[1], writable=True)[:] = source


class ReadBack(DeviceOperation):
    """A copy of a value that the host needs before it can continue."""

    unit, op, access_modes = "SDMA", "ReadBack", (AccessMode.READ,)

    def __init__(self, size: int) -> None:
        self.sizes = check_operand_sizes(size)


class Fill(DeviceOperation):
    """A memset, or a write of one value."""

    def __init__(self, unit: str, sizes: Sequence[int], value: bytes = b"\0") -> None:
        self.unit, self.value = unit, value
        self.sizes, self.access_modes = check_operand_sizes(*sizes), (AccessMode.WRITE,) * len(sizes)
        self.op = "WriteValue" if unit == "WRITE_VALUE" else "MemSet"

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        for address, size in zip(addresses, self.sizes, strict=True):
            numerics.memory.get_view(address, size, writable=True)[:] = np.frombuffer(self.value, np.uint8)


class CacheOperation(DeviceOperation):
    def __init__(self, unit: str, size: int) -> None:
        self.unit, self.op, self.sizes = unit, unit.title(), check_operand_sizes(size)
        self.access_modes = (AccessMode.DISCARD if unit == "INVALIDATE" else AccessMode.READ,)

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        size = 0 if self.unit == "INVALIDATE" else self.sizes[0]
        return estimate_copy_cost(size, chip)._replace(launch_us=0)

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        discards = self.access_modes[0] == AccessMode.DISCARD
        data = numerics.memory.get_view(addresses[0], self.sizes[0], writable=discards)
        if discards:
            poison_bytes(data)


class Switch(DeviceOperation):
    """Loads values, and passes them to `select_branch`, which returns an index below `branch_count`."""

    unit = "SWITCH"

    def __init__(
        self, sizes: Sequence[int], branch_count: int, select_branch: Callable[..., int], may_loop: bool
    ) -> None:
        self.sizes, self.access_modes = sizes, (AccessMode.READ,) * len(sizes)
        self.branch_count, self.select_branch, self.may_loop = branch_count, select_branch, may_loop

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        return Cost(launch_us=chip.overheads.event)

    def evaluate_selector(self, memory: Memory, addresses: Sequence[int]) -> int:
        loaded = (memory.get_view(*span).tobytes() for span in zip(addresses, self.sizes, strict=True))
        return self.select_branch(*(int.from_bytes(data, "little", signed=len(data) > 1) for data in loaded))
