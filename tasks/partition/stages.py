"""Pipeline parallelism: keeps the layers of one stage, and exchanges activations with the adjacent stages."""

from collections.abc import Iterable
from dataclasses import replace

from ..ingest.frontends.huggingface.graph import Node, StepGraph
from .placement import RankPlacement


def send_tensors(graph: StepGraph, placement: RankPlacement, tensors: Iterable[str]) -> list[str]:
    """Send `tensors` to the next stage. Return the outputs of the new nodes, which equal their inputs."""
    group = placement.describe_transfer(placement.stage)
    return [
        graph.apply_op(f"{tensor}/Send", "HcomSend", tensor, dest_rank=1, sr_tag=tag, **group)
        for tag, tensor in enumerate(tensors)
    ]


def _find_constant_tensors(graph: StepGraph) -> set[str]:
    names = {"", *graph.weights, *graph.constants}
    for node in graph.nodes:
        if names.issuperset(node.inputs):
            names.update(node.outputs)
    return names


def _list_crossing_tensors(nodes: list[Node], first_layer: int) -> list[str]:
    """Return the tensors that are computed before `first_layer`, and read in it or after it."""
    read_names = {name for node in nodes if node.layer_index >= first_layer for name in node.inputs}
    return [
        name
        for node in nodes
        if node.layer_index < first_layer
        for name in node.outputs
        if name in read_names
    ]


def select_stage(source: StepGraph, placement: RankPlacement, layer_count: int) -> StepGraph:
    """Return the part of `source` in the stage of `placement`. Only the last stage has outputs.

    The tensors between layers are all [tokens, hidden_size]. Every stage computes constants itself.
    """
    layers = placement.parallelism.list_stage_layers(layer_count, placement.stage)
    constant_names = _find_constant_tensors(source)
    variable_nodes = [node for node in source.nodes if node.name not in constant_names]
    graph = replace(source, nodes=[], outputs=source.outputs if layers.stop == layer_count else [])
    for tag, name in enumerate(_list_crossing_tensors(variable_nodes, layers.start)):
        attributes = placement.describe_transfer(placement.stage - 1) | {
            "src_rank": 0, "sr_tag": tag, "shape": [graph.token_count, graph.hidden_size],
            "dtype": graph.dtype,
        }  # fmt: skip
        graph.nodes.append(Node(f"{name}/Receive", "HcomReceive", (), (name,), attributes, layers.start))
    stage_nodes, read_names = [], set()
    for node in reversed(source.nodes):
        if (
            not read_names.isdisjoint(node.outputs)
            if node.name in constant_names
            else node.layer_index in layers
        ):
            stage_nodes.append(node)
            read_names.update(node.inputs)
    graph.nodes += reversed(stage_nodes)
    if layers.stop < layer_count:
        send_tensors(graph, placement, _list_crossing_tensors(variable_nodes, layers.stop))
    graph.remove_unused_constants()
    return graph
