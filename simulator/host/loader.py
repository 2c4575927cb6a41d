"""Translates the tasks of a static plan into queue entries."""

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.addresses import ARGS_BASE, MEMSET_PC, compute_kernel_pc
from ...data.tables.program import Args, Task
from ..device.aicpu import KERNEL_TYPES
from ..device.queue import EntryKind, QueueEntry, Signal
from .image import ProgramImage
from .tiling_resources import TilingKind

# By task kind: the entry kind and the signal kind.
_SIGNAL_TASKS: dict[str, tuple[EntryKind, str]] = {
    "record": ("record", "event"),
    "wait": ("wait", "event"),
    "reset": ("reset", "event"),
    "notify_record": ("record", "notify"),
    "notify_wait": ("take", "notify"),
}


def load_static_plan(image: ProgramImage) -> None:
    """Fill the entries of `image.program`. A static plan is loaded once, so this adds no host time."""
    image.apply_relocations()
    for task in image.graph.tables.read_rows(Task):
        image.program.entries += translate_task(image, task)


def translate_task(image: ProgramImage, task: Task) -> list[QueueEntry]:
    """Return the queue entries of a `task` whose args, if any, were built at compile time."""
    kind = task.kind
    if kind == "kernel":
        rows = enumerate(_list_args(image, task))
        return [_create_kernel_entry(image, task, args, index > 0) for index, args in rows]
    ids = (task.id, task.node, task.stream)
    if kind in _SIGNAL_TASKS:
        action, signal_kind = _SIGNAL_TASKS[kind]
        return [QueueEntry(*ids, action, signal=Signal(signal_kind, task.event), timeout_ms=task.timeout_ms)]
    if kind == "aicpu" or kind == "memcpy" or kind == "switch" or kind == "hccl":
        args = _list_args(image, task)[0]
        kernel_type, address = KERNEL_TYPES.get(args.layout, 0), ARGS_BASE + args.offset
        return [QueueEntry(*ids, kind, pc=kernel_type, args=address, block_dim=1, labels=task.labels)]
    if kind == "ffts" or kind == "label" or kind == "goto":
        return [QueueEntry(*ids, kind, labels=task.labels, sqe=task.sqe)]
    if kind == "described":
        from .vendor_kernel import bind_opaque_kernel

        return [QueueEntry(*ids, kind, work=bind_opaque_kernel(image.graph, image.program, task))]
    message = f"Task {task.id} has kind {kind}, which only the dynamic executor can issue."
    raise DeviceFaultError(ErrorCode.BAD_TASK, message)


def _list_args(image: ProgramImage, task: Task) -> list[Args]:
    rows = [image.args[index] for index in task.args if index in image.args]
    if not rows or len(rows) < len(task.args):
        message = f"Task {task.id} references args {list(task.args)}, which are not in the args table."
        raise DeviceFaultError(ErrorCode.ARGS_MISSING, message)
    return rows


def _create_kernel_entry(image: ProgramImage, task: Task, args: Args, chained: bool) -> QueueEntry:
    is_memset = args.layout == "clean"
    tiling = image.get_tiling(args.node, TilingKind.ATOMIC if is_memset else TilingKind.AICORE)
    pc = MEMSET_PC if is_memset else compute_kernel_pc(args.kernel, tiling.tiling_key)
    entry = QueueEntry(
        task.id, args.node, task.stream, "kernel", pc, ARGS_BASE + args.offset, tiling.block_dim
    )
    return entry._replace(chained=True) if chained else entry
