"""Finds the input slots whose bytes are written on another stream."""

from collections import defaultdict
from collections.abc import Sequence

from ...data.tables.graph import Tensor
from ...data.tables.sync import CrossStreamAccess, NodeStream
from ...simulator.ops.pseudo import get_pseudo_op
from ..streams.graph import MAIN_STREAM, RootGraph


def find_cross_stream_accesses(
    graph: RootGraph, rows: Sequence[NodeStream], tensors: Sequence[Tensor]
) -> list[CrossStreamAccess]:
    """The producers of a view or a slice are the writers of its buffer. Weights belong to no stream."""
    if all(row.stream <= MAIN_STREAM for row in rows):
        return []
    tensor_streams: dict[int, int] = {}
    buffer_streams: defaultdict[int, dict[int, None]] = defaultdict(dict)
    accesses = []
    for row in rows:
        index = graph.node_indices[row.node]
        node, has_task = graph.nodes[index], graph.has_task[index]
        for slot, tensor in enumerate(node.inputs if has_task else ()):
            producer = tensor_streams.get(tensor)
            streams = buffer_streams[tensors[tensor].buffer] if producer is None else (producer,)
            for stream in streams:
                if stream != row.stream:
                    accesses.append(CrossStreamAccess(node.id, slot, tensor, stream, row.stream))
                    break
        if has_task or get_pseudo_op(node.op).is_model_input:
            for tensor in node.outputs:
                tensor_streams[tensor] = stream = row.stream if has_task else MAIN_STREAM
                buffer_streams[tensors[tensor].buffer][stream] = None
    return accesses
