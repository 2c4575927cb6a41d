"""Checks a plan against its chip's limits and the job's budgets, and its buffers against the arena."""

from collections import Counter
from collections.abc import Iterator
from heapq import nlargest

from ...data.chips.profiles import Chip
from ...data.errors import ErrorCode
from ...data.layouts.addresses import ARENA_BASE
from ...data.options.job import Job
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.graph import Buffer
from ...data.tables.sync import Stream
from ...simulator.host.runtime import Runtime, get_memory_limit
from ..common.resource_limits import ResourceLimit, get_event_limit, get_stream_limit, select_limit

_LISTED_BUFFER_COUNT = 3


def _describe_excess(count: int, limit: ResourceLimit) -> str:
    """Return a sentence if `count` exceeds `limit`, or else ""."""
    is_exceeded = count > limit.maximum
    return f"The plan needs {count:,} {limit.resource}, and {limit.description}." if is_exceeded else ""


def _describe_largest_buffers(runtime: Runtime) -> str:
    buffers = nlargest(_LISTED_BUFFER_COUNT, runtime.graph.tables.read_rows(Buffer), key=lambda row: row.size)
    return ", ".join(f"{buffer.name!r} ({buffer.size:,})" for buffer in buffers)


def check_limits(runtime: Runtime, job: Job, chip: Chip) -> Iterator[Finding]:
    program, limits, is_pooled = runtime.program, chip.limits, runtime.arena.pooled
    task_counts = Counter(entry.stream for entry in program.entries if not entry.chained)
    attached_count = sum(row.attached_to != NONE for row in runtime.graph.tables.read_rows(Stream))
    signal_counts = Counter(kind for kind, _ in {entry.signal[:2] for entry in program.entries})
    stream_count = len(task_counts) + attached_count
    event_count = signal_counts["event"] + signal_counts["host"]
    advice = "Use fewer stream labels, or --enable_single_stream."
    if excess := _describe_excess(stream_count, get_stream_limit(job, chip, is_pooled)):
        yield Finding(ErrorCode.TOO_MANY_STREAMS, "error", f"{excess} {advice}")
    if (lowest_stream := min(task_counts, default=0)) < 0:
        yield Finding(ErrorCode.BAD_STREAM, "error", f"A task is on stream {lowest_stream}. Ids start at 0.")
    if excess := _describe_excess(event_count, get_event_limit(job, chip, is_pooled)):
        yield Finding(ErrorCode.TOO_MANY_EVENTS, "error", f"{excess} {advice}")
    if excess := _describe_excess(signal_counts["notify"], get_event_limit(job, chip, uses_notifies=True)):
        yield Finding(ErrorCode.TOO_MANY_NOTIFIES, "error", f"{excess} {advice}")
    for stream, count in () if is_pooled else task_counts.items():
        if excess := _describe_excess(
            count, select_limit(f"tasks on stream {stream}", limits.tasks_per_stream)
        ):
            advice = "Distribute its nodes over more streams, or use --schedule parallel."
            yield Finding(ErrorCode.TOO_MANY_TASKS, "error", f"{excess} {advice}")
    communication_bytes = runtime.graph.compute_communication_bytes()
    memory_bytes = program.arena_size + runtime.arena.weight_bytes + communication_bytes
    memory_limit = select_limit("bytes of memory", get_memory_limit(chip), job.max_memory)
    if excess := _describe_excess(memory_bytes, memory_limit):
        if communication_bytes:
            excess += f" Its communication buffers take {communication_bytes:,} bytes; see --hccl_buffsize."
        advice = f"The largest buffers are {_describe_largest_buffers(runtime)}. Use smaller shapes"
        yield Finding(ErrorCode.OUT_OF_MEMORY, "error", f"{excess} {advice}, or a larger chip.")
    arena_end = ARENA_BASE + program.arena_size
    for row in runtime.graph.tables.read_rows(Buffer):
        base = program.bases[row.id]
        uses_arena = row.space != "weight" and row.size and base != NONE
        if uses_arena and not ARENA_BASE <= base <= arena_end - row.size:
            message = (
                f"Buffer {row.id} ({row.name!r}) occupies {row.size:,} bytes "
                f"at offset {base - ARENA_BASE:,}, and the arena has {program.arena_size:,}."
            )
            yield Finding(ErrorCode.OUT_OF_BOUNDS, "error", message)
