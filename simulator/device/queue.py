"""The entries that the host appends to a stream's queue."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .operations import BoundOperation


class Signal(NamedTuple):
    """An event or a notify."""

    kind: str  # event or notify; host or sync for the dynamic executor's events; hccl for a collective's end
    id: int
    instance: int = 0  # distinguishes the dynamic executor's records of one event


EntryKind = Literal[
    "kernel", "aicpu", "memcpy", "ffts", "described", "hccl",
    "record", "wait", "reset", "take",
    "label", "goto", "switch",
]  # fmt: skip
"""`take` waits for a notify and clears it. A `described` entry has no args, and carries its `work`."""


class QueueEntry(NamedTuple):
    task: int  # `task` and `node` are the host's ids; the device does not use them
    node: int
    stream: int
    kind: EntryKind
    pc: int = 0  # for an AI CPU kernel, its kernel type
    args: int = 0  # the address of the args
    block_dim: int = 0
    args_offset: int = 0  # the size of the compiled prefix at the start of the args
    signal: Signal = Signal("", 0)
    labels: Sequence[int] = ()
    sqe: bytes = b""
    work: BoundOperation | None = None
    timeout_ms: int = -1
    host_us: float = 0.0  # the host's time to issue the entry
    host_waits: bool = False  # the host issues nothing more until the entry has finished
    chained: bool = False  # the entry is part of the previous launch
