"""The memory that collective tasks move bytes in: each rank's own, and its communication buffers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...data.layouts.collectives import Communicator
from ...data.tables.cluster import CollectiveTask, Region
from ...data.tensors.dtypes import to_numpy_dtype
from ..device.memory import Memory, poison_bytes
from .program import CollectiveProgram

_PAGE_BYTES = 1 << 14
_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _allocate_page() -> np.ndarray:
    page = np.empty(_PAGE_BYTES, np.uint8)
    poison_bytes(page)
    return page


class _PagedBuffer:
    """A communication buffer. Most of it is never used, so a page is allocated at its first access."""

    def __init__(self) -> None:
        self._pages: defaultdict[int, np.ndarray] = defaultdict(_allocate_page)

    def _iterate_views(self, offset: int, size: int) -> Iterator[np.ndarray]:
        for start in range(offset - offset % _PAGE_BYTES, offset + size, _PAGE_BYTES):
            yield self._pages[start][max(0, offset - start) : offset + size - start]

    def read_bytes(self, offset: int, size: int) -> np.ndarray:
        return np.concatenate(list(self._iterate_views(offset, size)))

    def write_bytes(self, offset: int, data: np.ndarray) -> None:
        for view in self._iterate_views(offset, len(data)):
            view[:], data = data[: len(view)], data[len(view) :]


class ClusterMemory:
    def __init__(self, memories: Sequence[Memory]) -> None:
        """`memories` is indexed by rank."""
        self._memories = memories
        self._buffers: defaultdict[tuple[int, Communicator], _PagedBuffer] = defaultdict(_PagedBuffer)

    def _read_bytes(self, program: CollectiveProgram, region: Region, offset: int, size: int) -> np.ndarray:
        if region == "buffer":
            return self._buffers[program.rank, program.collective.communicator].read_bytes(offset, size)
        return self._memories[program.rank].get_view(program.addresses[region] + offset, size)

    def execute_copy(self, program: CollectiveProgram, task: CollectiveTask) -> None:
        """Run a `send`, `copy` or `reduce`. A reduction rounds to the collective's dtype, as SDMA does."""
        collective = program.collective
        data = self._read_bytes(program, task.source, task.source_offset, task.bytes)
        if task.kind == "reduce":
            dtype = to_numpy_dtype(collective.dtype)
            target = self._read_bytes(program, task.target, task.target_offset, task.bytes)
            with np.errstate(all="ignore"):
                data = _REDUCTIONS[collective.reduction](target.view(dtype), data.view(dtype)).view(np.uint8)
        if task.target == "buffer":
            owner = task.peer if task.kind == "send" else program.rank
            self._buffers[owner, collective.communicator].write_bytes(task.target_offset, data)
        else:
            address = program.addresses[task.target] + task.target_offset
            self._memories[program.rank].get_view(address, task.bytes, writable=True)[:] = data
