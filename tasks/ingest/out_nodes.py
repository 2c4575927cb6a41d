"""--out_nodes: selects other tensors as the model's outputs. Only what they depend on is compiled."""

from collections.abc import Container
from difflib import get_close_matches

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.shapes import split_named_entries
from ...data.tables.base import NONE
from ...data.tables.graph import ROOT
from ...data.tables.source import SourceEdge, SourceGraph, SourceNode, SourceTensor


def split_output_entries(text: str | None, nodes: list[SourceNode], tensors: list[SourceTensor]) -> list[str]:
    return split_named_entries(text, (row.name for row in (*nodes, *tensors))) if text else []


def find_output(flag: str, entry: str, nodes: list[SourceNode], tensors: list[SourceTensor]) -> int:
    """Return the id of the tensor that `entry` names, as `node:index` or by its own name."""
    name, _, index = entry.rpartition(":")
    outputs = {node.name: node.outputs for node in nodes if node.graph == ROOT}
    if name in outputs and index.isdecimal():
        if int(index) >= len(outputs[name]) or outputs[name][int(index)] == NONE:
            message = f"{flag} has {entry!r}, but that node has no output {index}. Output indices start at 0."
            raise InvalidInputError(ErrorCode.UNKNOWN_NODE, message)
        return outputs[name][int(index)]
    tensor_ids = {tensor.name: tensor.id for tensor in tensors if tensor.graph == ROOT}
    if entry in tensor_ids:
        return tensor_ids[entry]
    similar_names = get_close_matches(entry, [*(f"{name}:0" for name in outputs), *tensor_ids], 3)
    raise InvalidInputError(
        ErrorCode.UNKNOWN_NODE,
        f"{flag} has {entry!r}, which is neither node:index nor a tensor of the main graph (ATC's E10016). "
        + (
            f"Similar names are: {', '.join(similar_names)}."
            if similar_names
            else 'Write it as "Conv_3:0;Relu_7:0".'
        ),
    )


def select_outputs(
    root: SourceGraph, out_nodes: str | None, nodes: list[SourceNode], tensors: list[SourceTensor]
) -> SourceGraph:
    entries = split_output_entries(out_nodes, nodes, tensors)
    outputs = tuple(find_output("--out_nodes", entry, nodes, tensors) for entry in entries)
    return root._replace(outputs=outputs or root.outputs)


def find_live_nodes(
    graphs: list[SourceGraph], nodes: list[SourceNode], edges: list[SourceEdge], kept_ids: Container[int] = ()
) -> list[SourceNode]:
    """Return the nodes that have hints or are in `kept_ids`, and those that they or an output depend on."""
    output_ids = {tensor_id for graph in graphs for tensor_id in graph.outputs}
    is_live = [
        bool(node.hints) or node.id in kept_ids or not output_ids.isdisjoint(node.outputs) for node in nodes
    ]
    for edge in reversed(edges):
        is_live[edge.src] |= is_live[edge.dst]
    return [node for node in nodes if is_live[node.id]]
