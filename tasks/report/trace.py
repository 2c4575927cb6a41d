"""The timeline in Chrome's trace format, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappush, heapreplace
from json.encoder import encode_basestring_ascii as quote
from pathlib import Path

from ...data.tables.results import HOST_STREAM, Span

TRACE_FILE = "trace.json"
_DEVICE, _HOST = 1, 2


def _encode_name_event(kind: str, process: int, thread: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}})


def _iterate_events(spans: list[Span], rank: int | None) -> Iterator[str]:
    """Yield JSON objects. Slices of a track may not overlap, so each concurrent context gets a lane."""
    lanes: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by stream: heap of (end time, thread)
    device, host, suffix = (
        _DEVICE + 2 * (rank or 0),
        _HOST + 2 * (rank or 0),
        "" if rank is None else f", rank {rank}",
    )
    yield _encode_name_event("process_name", device, 0, f"Ascend Hardware{suffix}")
    yield _encode_name_event("process_name", host, 0, f"Host{suffix}")
    thread_count = 0
    for task, context, stream, _, name, op, unit, start_us, end_us, _, bound, _, _, critical, _ in spans:
        process, heap = host if stream == HOST_STREAM else device, lanes[stream]
        # Viewers keep whole nanoseconds; rounding both ends first keeps adjacent slices from overlapping.
        start, end = round(start_us * 1e3), round(end_us * 1e3)
        if heap and heap[0][0] <= start:
            thread = heapreplace(heap, (end, heap[0][1]))[1]
        else:
            label = f"Stream {stream}, lane {len(heap)}" if heap else f"Stream {stream}"
            thread = thread_count = thread_count + 1
            heappush(heap, (end, thread))
            yield _encode_name_event("thread_name", process, thread, "Launches" if process == host else label)
        # A dict for each span and `json.dumps` take twice as long.
        yield (
            f'{{"ph": "X", "name": {quote(name)}, "cat": {quote(unit)}, "pid": {process}, "tid": {thread}, '
            f'"ts": {start / 1e3!r}, "dur": {(end - start) / 1e3!r}, "args": {{"Task Type": {quote(unit)}, '
            f'"Physic Stream Id": {stream}, "Task Id": {task}, "Subtask Id": {context}, '
            f'"OP Type": {quote(op)}, "Bound": {quote(bound)}, '
            f'"Critical": {"true" if critical else "false"}}}}}'
        )


def _join_events(events: Iterable[str]) -> bytes:
    return f"[{', '.join(events)}]".encode()


def encode_trace_events(spans: list[Span]) -> bytes:
    return _join_events(_iterate_events(spans, None))


def encode_cluster_trace_events(rank_spans: Sequence[list[Span]]) -> bytes:
    return _join_events(
        event for rank, spans in enumerate(rank_spans) for event in _iterate_events(spans, rank)
    )


def write_trace_file(directory: Path, events_json: bytes) -> None:
    with (directory / TRACE_FILE).open("wb") as file:
        file.writelines((b'{"displayTimeUnit": "ns", "traceEvents": ', events_json, b"}"))
