"""The tables of a plan that the page draws, stored by column. tools/page/src/plan.ts reads them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from ....data.chips.profiles import Chip
from ....data.errors import DeviceFaultError
from ....data.layouts import ffts
from ....data.tables.base import Tables
from ....data.tables.graph import Buffer, Edge, Node, Tensor
from ....data.tables.program import PackedContext, Task
from ....data.tables.results import HOST_STREAM, Span
from ....data.tensors.formats import FRACTAL
from .live_buffers import AllocationColumns, MemoryUse

Columns = dict[str, Any]


def _to_columns(names: Sequence[str], rows: Iterable[tuple[Any, ...]]) -> Columns:
    return dict(zip(names, list(zip(*rows, strict=True)) or [()] * len(names), strict=True))


def _encode_dictionary(column: Sequence[Any]) -> dict[str, list[Any]]:
    """Return the distinct values of `column`, and the index of each row's value."""
    indices = dict(zip(dict.fromkeys(column), count(), strict=False))
    return {"values": list(indices), "indices": list(map(indices.__getitem__, column))}


def _encode_times(columns: Columns) -> Columns:
    """Replace the times by whole nanoseconds, which JSON writes several times as fast."""
    for name in ("start", "end"):
        columns[f"{name}_ns"] = np.rint(np.array(columns.pop(f"{name}_us")) * 1e3).astype(np.int64).tolist()
    return columns


def _match_records_to_waits(spans: list[Span], tasks: list[Task]) -> list[tuple[int, int]]:
    """Return the span indices of each wait and the latest record of its event, as (record, wait)."""
    signals = {
        task.id: (task.kind.endswith("wait"), (task.kind.rpartition("_")[0], task.event))
        for task in tasks
        if task.kind.endswith(("record", "wait"))
    }
    uses = [
        (span.end_us, *signals[span.task], index)
        for index, span in enumerate(spans)
        if span.task in signals and span.stream != HOST_STREAM
    ]
    latest_records: dict[tuple[str, int], int] = {}
    pairs = []
    for _, is_wait, signal, index in sorted(uses):
        if not is_wait:
            latest_records[signal] = index
        elif signal in latest_records:
            pairs.append((latest_records[signal], index))
    return pairs


def _build_span_columns(spans: list[Span]) -> Columns:
    columns = _encode_times(_to_columns(Span._fields, spans))
    # An op's span has the name of its node.
    columns["name"] = ["" if span.op else span.name for span in spans]
    return columns | {name: _encode_dictionary(columns[name]) for name in ("op", "unit", "bound", "basis")}


def _build_node_columns(tables: Tables) -> Columns:
    nodes = tables.read_rows(Node)
    tensors = dict(enumerate(tables.read_rows(Tensor)))
    outputs = (tensors.get(node.outputs[0]) if node.outputs else None for node in nodes)
    return {
        "id": [node.id for node in nodes],
        "name": [node.name for node in nodes],
        "op": _encode_dictionary([node.op for node in nodes]),
        "engine": _encode_dictionary([node.engine for node in nodes]),
        "graph": [node.graph for node in nodes],
        "subgraphs": _encode_dictionary([node.subgraphs for node in nodes]),
        "sources": [() if node.sources == (node.name,) else node.sources for node in nodes],
        "output": _encode_dictionary([row and (row.dtype, row.shape, row.format) for row in outputs]),
    }


def _build_context_columns(tables: Tables) -> Columns:
    rows = []
    for row in tables.read_rows(PackedContext):
        kind, successors = "damaged", []
        with suppress(DeviceFaultError):
            context = ffts.unpack_links(row.data)
            kind, successors = context.type.name, context.successors + context.alternates
        rows.append((row.task, row.id, row.node, kind, successors))
    return _to_columns(("task", "id", "node", "kind", "successors"), rows)


def _build_allocation_columns(tables: Tables, allocations: AllocationColumns) -> Columns:
    columns = _encode_times(
        {name: column if name.endswith("_us") else column.tolist() for name, column in allocations.items()}
    )
    rows = list(map(dict(enumerate(tables.read_rows(Buffer))).get, columns.pop("buffer")))
    columns["name"] = [row.name if row else "workspace" for row in rows]
    columns["space"] = _encode_dictionary([row.space if row else "workspace" for row in rows])
    return columns


def build_plan_data(tables: Tables, chip: Chip, memory: MemoryUse) -> dict[str, Any]:
    spans = tables.read_rows(Span)
    return {
        # A cube core multiplies two fp16 fractals in a cycle.
        "peak_macs_per_us": FRACTAL**3 * chip.cube_cores * chip.mhz,
        "peak_bytes_per_us": chip.peak_memory_gbps * 1e3,
        "spans": _build_span_columns(spans),
        "arrows": _match_records_to_waits(spans, tables.read_rows(Task)),
        "nodes": _build_node_columns(tables),
        "edges": {name: tables.read_column(Edge, name) for name in ("src", "dst")},
        "contexts": _build_context_columns(tables),
        "allocations": _build_allocation_columns(tables, memory.allocations),
        "peak": {"time": memory.peak_time, "bytes": memory.peak_bytes},
    }
