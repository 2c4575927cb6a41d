"""The program: the tables that `taskdef`, `args` and `link` write. The runtime loads only these."""

from typing import Literal, NamedTuple

from .base import NONE, declare_table
from .sync import Phase

TaskKind = Literal[
    # Operations. `described` has no args bytes: its node's tensors determine its accesses and cost.
    "kernel", "aicpu", "memcpy", "ffts", "described",
    # A collective among several ranks. The cluster expands it when it loads the plan for a rank.
    "hccl",
    # Built by the host at each launch, under the dynamic executor.
    "launch",
    # Signals.
    "record", "wait", "reset", "notify_record", "notify_wait", "host_record", "host_wait",
    # Jumps within a stream, for control flow on chips without FFTS+.
    "label", "goto", "switch",
    # The host's pools.
    "alloc", "access", "free",
]  # fmt: skip
Role = Literal["main", "clean"]


@declare_table("tasks")
class Task(NamedTuple):
    """Rows are in host issue order, which is also the order within each stream. Ids need not be dense."""

    id: int
    stream: int
    kind: TaskKind
    node: int = NONE
    args: tuple[int, ...] = ()  # rows of `args`; a SuperKernel has several
    event: int = NONE  # the device event or notify
    timeout_ms: int = NONE
    labels: tuple[int, ...] = ()  # a label's own id, or a jump's targets
    buffer: int = NONE
    sqe: bytes = b""  # the queue entry of an FFTS+ task
    phase: Phase = "model"
    gear: int = 0


@declare_table("task_drafts")
class TaskDraft(NamedTuple):
    """A task before it has args or a queue entry. Ids are row numbers."""

    id: int
    stream: int
    kind: TaskKind
    node: int = NONE
    starts: tuple[int, ...] = ()  # the root nodes whose work begins with this task
    kernels: tuple[int, ...] = ()  # rows of `args_requests`
    event: int = NONE
    timeout_ms: int = NONE
    labels: tuple[int, ...] = ()
    buffer: int = NONE
    phase: Phase = "model"
    gear: int = 0


@declare_table("args_requests")
class ArgsRequest(NamedTuple):
    """One args block to build. It has a node for each slice of an auto-threaded op."""

    id: int
    nodes: tuple[int, ...]
    role: Role = "main"
    event: int = NONE  # the event that a blocking op signals


@declare_table("context_drafts")
class ContextDraft(NamedTuple):
    """An FFTS+ context with no id, counter, list or address yet."""

    task: int
    draft: int  # its number within the task
    type: str
    purpose: str
    root: int  # the root node that it belongs to; its first draft is where that node's work begins
    node: int
    args: int = NONE
    tensors: tuple[
        int, ...
    ] = ()  # the tensors that it copies, loads or caches; of the first and last slice only
    lane: int = NONE
    slices: int = 0
    window: int = 0
    notify: int = NONE
    or_join: bool = False


@declare_table("context_edges")
class ContextEdge(NamedTuple):
    """A dependency between two drafts of a task, by their `draft` numbers."""

    task: int
    src: int
    dst: int
    kind: str = "plain"


@declare_table("contexts")
class PackedContext(NamedTuple):
    """A task's contexts, in id order."""

    task: int
    id: int
    node: int
    data: bytes


ArgsLayout = Literal["aicore", "clean", "copy", "switch", "cc", "custom_cc", "host_cc", "tf", "hccl"]


@declare_table("args")
class Args(NamedTuple):
    """Ids are row numbers. An address slot holds only the addend of its relocation."""

    id: int
    node: int
    layout: ArgsLayout
    kernel: int
    offset: int  # in the args space
    data: bytes


@declare_table("relocations")
class Relocation(NamedTuple):
    """At load, `target`'s address is added to the 64-bit word at `offset` of an args block or a context."""

    args: int  # NONE for a context
    offset: int
    kind: Literal["buffer", "tiling", "clean_tiling", "kernel_offset", "device_ext_info"]
    target: int  # a buffer; a node, for tiling; else a byte offset in the block itself
    task: int = NONE
    context: int = NONE


@declare_table("tiling_resources")
class SavedTiling(NamedTuple):
    """One row: the tiling resource table in its saved form."""

    data: bytes


@declare_table("arena")
class Arena(NamedTuple):
    """One row per gear."""

    size: int  # 0 if the buffers come from the host's pools
    peak_live_bytes: int
    weight_bytes: int
    pooled: bool = False
    gear: int = 0
