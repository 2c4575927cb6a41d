"""A model's layers (its nodes, grouped by fusion) and their float32 results."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....data.tables.base import Tables
from ....data.tables.source import SourceGraph, SourceNode
from ....data.tensors.float16_cast import sort_axes_by_stride
from ....simulator.device.operands import FP16_OVERFLOW, MIN_MASK_MAGNITUDE, has_underflow
from ....simulator.ops.registry import find_op
from ...common.step_names import StepName
from .metrics import Metrics
from .trials import TensorKey


class LayerResult(NamedTuple):
    key: TensorKey
    step: StepName
    dtype: str
    shape: tuple[int, ...]
    metrics: Metrics


class TensorFiles:
    """Stores tensors on disk, because those of a large model or data set do not fit in memory."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._entries: dict[Hashable, tuple[Path, np.dtype, tuple[int, ...], list[int]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def save_tensor(self, key: Hashable, tensor: np.ndarray) -> None:
        path = self._directory / f"{len(self._entries)}.bin"
        order = sort_axes_by_stride(tensor)
        (stored := np.asarray(tensor.transpose(order), order="C")).tofile(path)
        self._entries[key] = path, tensor.dtype, stored.shape, np.argsort(order).tolist()

    def load_tensor(self, key: Hashable) -> np.ndarray:
        path, dtype, shape, order = self._entries[key]
        return np.fromfile(path, dtype).reshape(shape).transpose(order)


def is_outside_float16_range(tensor: np.ndarray) -> bool:
    """Return whether a float32 tensor would overflow or underflow float16. Masks are ignored."""
    if tensor.dtype != np.float32:
        return False
    largest = max(float(tensor.max(initial=0)), -float(tensor.min(initial=0)))
    if largest < FP16_OVERFLOW:
        return has_underflow(tensor, largest)
    magnitudes = np.abs(tensor)
    peak = float(magnitudes.max(initial=0, where=np.isfinite(tensor) & (tensor > -MIN_MASK_MAGNITUDE)))
    return peak >= FP16_OVERFLOW


def _list_subgraph_indices(node: SourceNode) -> list[int]:
    attributes = json.loads(node.attributes).values()
    return [value["graph"] for value in attributes if isinstance(value, dict) and "graph" in value]


class LayerGraph:
    """A layer has the name of its last node. Edges pass through views and folded nodes."""

    def __init__(self, tables: Tables, steps: dict[str, StepName]) -> None:
        nodes, graphs = tables.read_rows(SourceNode), tables.read_rows(SourceGraph)
        subgraphs = {node.name: [graphs[index] for index in _list_subgraph_indices(node)] for node in nodes}
        # A control-flow node has no kernel, but it determines the dtype of the values that it carries.
        control_steps = {
            node.name: StepName(node.name, node.op, (node.name,), False)
            for node in nodes
            if subgraphs[node.name]
        }
        self.steps, self._node_names = control_steps | steps, subgraphs.keys()
        self.layer_by_node = {name: layer for layer, step in self.steps.items() for name in step.sources}
        self.predecessors: dict[str, set[str]] = defaultdict(set)
        self.successors: dict[str, set[str]] = defaultdict(set)
        producers: dict[int, set[str]] = {}
        for node in sorted(nodes, key=lambda node: node.graph):
            input_layers = {layer for tensor in node.inputs for layer in producers.get(tensor, ())}
            if layer := self.layer_by_node.get(node.name):
                self.predecessors[layer] |= input_layers - {layer}
            reads_shapes_only = (op := find_op(node.op)) and op.reads_shapes_only
            output_layers = {layer} if layer else set() if reads_shapes_only else input_layers
            producers.update(dict.fromkeys(node.outputs, output_layers))
            producers.update(
                (tensor, output_layers) for graph in subgraphs[node.name] for tensor in graph.inputs
            )
        for name in control_steps:
            self.predecessors[name].update(
                *(producers.get(tensor, ()) for graph in subgraphs[name] for tensor in graph.outputs)
            )
        for layer, predecessors in self.predecessors.items():
            for predecessor in predecessors:
                self.successors[predecessor].add(layer)
        self.output_producers = [producers.get(tensor, set()) for tensor in graphs[0].outputs]

    def get_layers(self, nodes: Iterable[str]) -> set[str]:
        return {self.layer_by_node[name] for name in nodes if name in self.layer_by_node}

    def find_reachable(self, start: set[str], max_depth: int, *adjacencies: dict[str, set[str]]) -> set[str]:
        visited, frontier = set(start), start
        while frontier and max_depth:
            neighbors = {other for layer in frontier for edges in adjacencies for other in edges[layer]}
            frontier = neighbors - visited
            visited, max_depth = visited | frontier, max_depth - 1
        return visited

    def list_nodes(self, layers: set[str]) -> list[str]:
        """Return every node of `layers`, because ATC may fuse them differently."""
        names = (name for layer, step in self.steps.items() if layer in layers for name in step.sources)
        return [name for name in dict.fromkeys(names) if name in self._node_names]  # AIPP is not one
