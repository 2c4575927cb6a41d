"""The device's flat memory: the args space, the weights and the arena."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.addresses import ARENA_BASE, ARGS_BASE, WEIGHT_BASE
from ...data.tensors.dtypes import to_numpy_dtype
from ..native.executor import allocate_bytes
from ..ops.base import Operand

POISON = 0x7FFF  # NaN as fp16 or fp32, and an out-of-range index as an integer


def _create_address_error(address: int, size: int, action: str) -> DeviceFaultError:
    return DeviceFaultError(
        ErrorCode.BAD_ADDRESS, f"it {action} {size:,} bytes at {address:#x}, outside the mapped memory"
    )


def poison_bytes(data: np.ndarray) -> None:
    even_size = len(data) & ~1
    data[:even_size].view("<u2").fill(POISON)
    data[even_size:] = POISON & 0xFF


def _allocate_poisoned(size: int) -> np.ndarray:
    data = allocate_bytes(size)
    poison_bytes(data)
    return data


class Memory:
    """`control` is the args space. The arena and the weights exist only after `map_regions`."""

    def __init__(self, control: bytearray) -> None:
        self.control = control
        self.weight_bytes = 0
        self.bound_kernels: dict[object, Any] = {}  # they hold host addresses, so moving a region clears them
        self._starts: list[int] = []
        self._regions: list[np.ndarray] = []

    def map_regions(self, arena_size: int, weights: Mapping[int, np.ndarray]) -> None:
        """Map `weights`, which are keyed by address, and a poisoned arena of `arena_size` bytes."""
        regions = {**weights, ARENA_BASE: _allocate_poisoned(arena_size)}
        self.weight_bytes, self.bound_kernels = sum(map(len, weights.values())), {}
        self._starts = sorted(regions)
        self._regions = [regions[start] for start in self._starts]

    def poison_arena(self) -> None:
        poison_bytes(self._regions[self._starts.index(ARENA_BASE)])

    def grow_arena(self, arena_size: int) -> None:
        """Grow the arena to at least `arena_size` bytes, and by at least half, to amortize the copies."""
        index = self._starts.index(ARENA_BASE)
        arena = self._regions[index]
        if arena_size > len(arena):
            self._regions[index] = _allocate_poisoned(max(arena_size, len(arena) * 3 // 2))
            self._regions[index][: len(arena)] = arena
            self.bound_kernels = {}

    def read_bytes(self, address: int, size: int) -> bytes:
        """Read args, tiling data or contexts from the args space."""
        start = address - ARGS_BASE
        if start < 0 or start + size > len(self.control):
            raise _create_address_error(address, size, "reads")
        return bytes(self.control[start : start + size])

    def write_bytes(self, address: int, data: bytes) -> None:
        """Write to the args space, where a kernel reports shapes to the host."""
        self.read_bytes(address, len(data))
        self.control[address - ARGS_BASE : address - ARGS_BASE + len(data)] = data

    def read_up_to(self, address: int, size: int) -> bytes:
        return self.read_bytes(address, max(1, min(size, ARGS_BASE + len(self.control) - address)))

    def get_view(self, address: int, size: int, writable: bool = False) -> np.ndarray:
        if not size:
            return np.empty(0, np.uint8)
        if address < WEIGHT_BASE and not writable:
            return np.frombuffer(self.read_bytes(address, size), np.uint8)
        index = bisect_right(self._starts, address) - 1
        start = address - self._starts[index]
        if index < 0 or start + size > len(self._regions[index]) or (writable and address < ARENA_BASE):
            raise _create_address_error(address, size, "writes" if writable else "reads")
        return self._regions[index][start : start + size]

    def get_storage_view(self, address: int, operand: Operand, writable: bool = False) -> np.ndarray:
        data = self.get_view(address, operand.nbytes, writable)
        return data.view(to_numpy_dtype(operand.dtype)).reshape(operand.storage_shape)
