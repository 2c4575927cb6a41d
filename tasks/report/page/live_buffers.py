"""The lifetime of each buffer in one run, and the buffers that are live at the peak."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ....data.layouts.addresses import BUFFER_ALIGNMENT
from ....data.tables.base import NONE, Tables, to_arrow
from ....data.tables.graph import Buffer, Node, NodeTiling, Tensor
from ....data.tables.results import Allocation, Span
from ....data.tensors.formats import round_up
from ....simulator.ops.pseudo import get_pseudo_op

AllocationColumns = dict[str, np.ndarray]
"""An array for each field of `Allocation`. Without a timeline, the times are positions in the op order."""


class MemoryUse(NamedTuple):
    allocations: AllocationColumns
    peak_bytes: int
    peak_time: float

    def list_peak_allocations(self) -> list[Allocation]:
        """Return the allocations that are live at the peak, the largest first."""
        columns = self.allocations
        live = np.flatnonzero((columns["start_us"] <= self.peak_time) & (self.peak_time < columns["end_us"]))
        live = live[np.argsort(-columns["size"][live], kind="stable")]
        rows = zip(*(columns[name][live].tolist() for name in Allocation._fields), strict=True)
        return list(map(Allocation._make, rows))


def _to_arrays(table: pa.Table) -> AllocationColumns:
    return {name: table[name].to_numpy().copy() for name in Allocation._fields}


def _read_integers(tables: Tables, row_type: type, name: str) -> np.ndarray:
    return np.array(tables.read_column(row_type, name), np.int64)


def _flatten_lists(lists: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the list of each element, and the elements."""
    lengths = np.fromiter(map(len, lists), np.int64)
    return np.repeat(np.arange(len(lists)), lengths), np.fromiter(chain.from_iterable(lists), np.int64)


def _look_up(values: np.ndarray, ids: np.ndarray, default: float) -> np.ndarray:
    """Return `values[ids]`, with `default` for an id that has no row, as in an edited table."""
    return np.append(values, default)[np.where((ids >= 0) & (ids < len(values)), ids, -1)]


def _compute_node_intervals(tables: Tables, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first start and the last end of each node. They are infinite if it did not run."""
    has_task = np.array([node.engine != "local" for node in tables.read_rows(Node)], bool)
    starts, ends = np.full(len(has_task), np.inf), np.full(len(has_task), -np.inf)
    if spans:
        nodes = np.array([span.node for span in spans])
        is_known = (nodes >= 0) & (nodes < len(has_task))
        np.minimum.at(starts, nodes[is_known], np.array([span.start_us for span in spans])[is_known])
        np.maximum.at(ends, nodes[is_known], np.array([span.end_us for span in spans])[is_known])
    else:
        starts[has_task] = np.arange(has_task.sum())
        ends[has_task] = starts[has_task] + 1
    return starts, ends


def _list_buffer_uses(tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """Return a node and a buffer for each operand and each workspace."""
    nodes, tensors = _flatten_lists([node.inputs + node.outputs for node in tables.read_rows(Node)])
    buffers = _look_up(_read_integers(tables, Tensor, "buffer"), tensors, NONE)
    workspace_nodes, workspaces = _flatten_lists(tables.read_column(NodeTiling, "workspaces"))
    return np.append(nodes, workspace_nodes), np.append(buffers, workspaces)


def _derive_allocations(tables: Tables, spans: list[Span], spaces: np.ndarray) -> AllocationColumns:
    """Return the allocations of a plan whose buffers have fixed sizes and offsets."""
    sizes, (nodes, buffers) = _read_integers(tables, Buffer, "size"), _list_buffer_uses(tables)
    node_starts, node_ends = _compute_node_intervals(tables, spans)
    starts, ends = _look_up(node_starts, nodes, np.inf), _look_up(node_ends, nodes, -np.inf)
    uses = np.flatnonzero(np.isfinite(starts) & _look_up((sizes > 0) & (spaces != "weight"), buffers, False))
    by_start, by_end = (uses[np.argsort(times[uses], kind="stable")] for times in (starts, -ends))
    ids, first_positions = np.unique(buffers[by_start], return_index=True)
    first, last = by_start[first_positions], by_end[np.unique(buffers[by_end], return_index=True)[1]]
    offsets = _read_integers(tables, Buffer, "offset")[ids]
    aligned_sizes = -(-sizes[ids] // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
    columns = (ids, offsets, aligned_sizes, starts[first], ends[last], nodes[first], nodes[last])
    return dict(zip(Allocation._fields, columns, strict=True))


def _derive_loop_allocations(tables: Tables, spans: list[Span]) -> AllocationColumns:
    """A buffer in a loop is dead until it is written again, so it has one allocation for each iteration."""
    nodes, tensors = dict(enumerate(tables.read_rows(Node))), dict(enumerate(tables.read_rows(Tensor)))
    buffers = dict(enumerate(tables.read_rows(Buffer)))
    workspaces = {row.node: row.workspaces for row in tables.read_rows(NodeTiling)}
    finished: list[Allocation] = []
    current: dict[int, Allocation] = {}
    for span in spans:
        if not (node := nodes.get(span.node)):
            continue
        inputs, outputs = (list(filter(None, map(tensors.get, ids))) for ids in (node.inputs, node.outputs))
        # None means that the node reads the buffer. A control-flow node writes nothing itself.
        written_sizes: dict[int, float | None] = dict.fromkeys(workspaces.get(node.id, ()), np.inf)
        written_sizes |= {tensor.buffer: tensor.bytes for tensor in outputs if not node.subgraphs}
        written_sizes |= dict.fromkeys(tensor.buffer for tensor in inputs)
        for buffer_id, written_size in written_sizes.items():
            if not (buffer := buffers.get(buffer_id)) or buffer.space == "weight" or buffer.size <= 0:
                continue
            row = current.get(buffer_id)
            # Of several nodes that each write a part, the first one begins the iteration.
            is_rewritten = row and written_size and (written_size >= buffer.size or node.id == row.first_node)
            if row and is_rewritten and row.end_us <= span.start_us and buffer.space != "output":
                finished.append(row)
                row = None
            size = round_up(buffer.size, BUFFER_ALIGNMENT)
            row = row or Allocation(buffer_id, buffer.offset, size, span.start_us, 0.0, node.id, node.id)
            current[buffer_id] = row._replace(end_us=max(row.end_us, span.end_us), last_node=node.id)
    return _to_arrays(to_arrow(Allocation, [*finished, *current.values()]))


def compute_memory_use(tables: Tables) -> MemoryUse:
    spans = [span for span in tables.read_rows(Span) if span.op]
    spaces = np.array(tables.read_column(Buffer, "space"), object)
    if spans and tables.has_table(Allocation):
        columns = _to_arrays(tables.read_arrow(Allocation))
    elif spans and any(get_pseudo_op(op).is_loop for op in set(tables.read_column(Node, "op"))):
        columns = _derive_loop_allocations(tables, spans)
    else:
        columns = _derive_allocations(tables, spans, spaces)
    # The caller owns the inputs during the whole run, and reads the outputs after it.
    is_input, is_output = (_look_up(spaces == name, columns["buffer"], False) for name in ("input", "output"))
    columns["start_us"][is_input], columns["first_node"][is_input] = 0, NONE
    columns["end_us"][is_input | is_output] = columns["end_us"].max(initial=0)
    # At equal times, the stable sort puts the releases before the allocations.
    times = np.concatenate(([0], columns["end_us"], columns["start_us"]))
    order = np.argsort(times, kind="stable")
    totals = np.concatenate(([0], -columns["size"], columns["size"]))[order].cumsum()
    return MemoryUse(columns, int(totals.max()), float(times[order[totals.argmax()]]))
