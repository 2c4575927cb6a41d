"""One rank's loaded program, with the expansion of each of its collectives."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.collectives import Collective, Communicator
from ...data.tables.cluster import CollectiveTask, Region
from ...data.tensors.dtypes import get_item_size
from ..device.collectives import CollectiveOperation
from ..device.trace import TaskLocation
from ..host.diagnosis import Diagnosis
from ..host.runtime import Runtime

OPERAND_REGIONS: tuple[Region, ...] = ("input", "output", "workspace")


class Channel(NamedTuple):
    """What the ranks of a collective must agree on. A notify reaches only a wait on the same channel."""

    communicator: Communicator
    kind: str
    dtype: str
    element_count: int
    reduction: str
    root: int
    tag: int


class CollectiveProgram:
    """The `hccl` entry with index `entry`, on `rank`."""

    def __init__(
        self,
        rank: int,
        entry: int,
        collective: Collective,
        addresses: Sequence[int],
        tasks: list[CollectiveTask],
    ) -> None:
        self.rank, self.entry, self.collective, self.tasks = rank, entry, collective, tasks
        self.addresses = dict(zip(OPERAND_REGIONS, addresses, strict=True))
        kind, root = ("Send", 0) if collective.is_point_to_point else (collective.kind, collective.peer)
        self.channel = Channel(collective.communicator, kind, *collective[2:5], root, collective.tag)

    @cached_property
    def batches(self) -> list[range]:
        """The indices of the tasks that start together."""
        starts = [index for index, task in enumerate(self.tasks) if not (task.concurrent and index)]
        return list(map(range, starts, [*starts[1:], len(self.tasks)], strict=False))


def _find_invalid_field(task: CollectiveTask, rank: int, operation: CollectiveOperation) -> str:
    """Return a description of the first field of `task` that no device could execute, or ""."""
    collective = operation.collective
    is_local = task.kind in ("copy", "reduce")
    if task.peer not in collective.communicator.ranks or (task.peer == rank and not is_local):
        return f"peer {task.peer}, which is not another rank of its group"
    if task.kind in ("record", "wait"):
        return ""
    sizes = dict(
        zip(OPERAND_REGIONS, operation.sizes, strict=True), buffer=collective.communicator.buffer_bytes
    )
    for region, offset in ((task.source, task.source_offset), (task.target, task.target_offset)):
        if not 0 <= offset <= offset + task.bytes <= sizes.get(region, -1):
            return (
                f"{task.bytes:,} bytes at offset {offset:,} of {region!r}, which has {sizes.get(region, 0):,}"
            )
    if task.kind == "send" and task.target != "buffer":
        return f"target {task.target!r}, but only the buffer of a peer is mapped"
    if task.kind == "reduce" and (not collective.reduction or task.bytes % get_item_size(collective.dtype)):
        return "a reduction, but its collective has none or its size is not a whole number of elements"
    return ""


class RankProgram:
    """Raises `DeviceFaultError` if a collective cannot be loaded. Ranks may share a `runtime` for timing."""

    def __init__(self, rank: int, rank_count: int, runtime: Runtime, tasks: Iterable[CollectiveTask]) -> None:
        self.rank, self.runtime, self.diagnosis = rank, runtime, Diagnosis(runtime)
        self.entries = runtime.program.entries
        self.collectives: dict[int, CollectiveProgram] = {}  # by entry
        tasks_by_id = defaultdict(list)
        for task in tasks:
            tasks_by_id[task.task].append(task)
        for index, entry in enumerate(self.entries):
            if entry.kind == "hccl":
                try:
                    self.collectives[index] = self._load_collective(
                        index, rank_count, tasks_by_id[entry.task]
                    )
                except DeviceFaultError as fault:
                    message = f"{self.describe_entry(index)} cannot be loaded: {fault.message}."
                    raise DeviceFaultError(fault.code, message[0].upper() + message[1:]) from fault

    def _load_collective(self, entry: int, rank_count: int, tasks: list[CollectiveTask]) -> CollectiveProgram:
        operation, addresses, _ = self.runtime.decoder.decode_entry(self.entries[entry])
        assert isinstance(operation, CollectiveOperation)
        ranks = operation.collective.communicator.ranks
        if self.rank not in ranks or max(ranks) >= rank_count:
            message = (
                f"its group {list(ranks)} must include rank {self.rank}, and only ranks below {rank_count}"
            )
            raise DeviceFaultError(ErrorCode.BAD_TASK, message)
        for index, task in enumerate(tasks):
            if problem := _find_invalid_field(task, self.rank, operation):
                raise DeviceFaultError(ErrorCode.BAD_ADDRESS, f"its collective task {index} has {problem}")
        return CollectiveProgram(self.rank, entry, operation.collective, addresses, tasks)

    def describe_entry(self, entry: int) -> str:
        return f"rank {self.rank}, {self.diagnosis.describe_location(TaskLocation(entry))}"
