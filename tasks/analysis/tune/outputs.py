"""The settings that change a model's outputs: their data type, or a cut before an AI CPU tail."""

import re
from collections import Counter

from ....data.tables.base import NONE, Tables
from ....data.tables.graph import CPU_ENGINES, ROOT, Binding, Node
from ....data.tables.source import SourceEdge, SourceGraph, SourceNode, SourceTensor
from ...ingest.out_nodes import find_live_nodes
from ...report.text import format_count
from .settings import Dimension, Setting

_MAX_LISTED_OPS = 6


def _format_node_outputs(tables: Tables, tensor_ids: list[int]) -> list[str] | None:
    """Return `node:index` for each tensor, or None if a producer may have no name in the model file."""
    nodes = tables.read_rows(SourceNode)
    # The first unnamed node of an op gets the op's name, and the others a numeric suffix too.
    unnamed_ops = {node.name for node in nodes if node.name == node.op.rpartition(".")[2]}
    entries = {
        tensor_id: f"{node.name}:{index}"
        for node in nodes
        if node.graph == ROOT and re.sub(r"_\d+$", "", node.name) not in unnamed_ops
        for index, tensor_id in enumerate(node.outputs)
    }
    return [entries[tensor_id] for tensor_id in tensor_ids] if entries.keys() >= set(tensor_ids) else None


def create_output_type_setting(tables: Tables) -> Setting | None:
    outputs = [binding for binding in tables.read_rows(Binding) if binding.direction == "output"]
    if not any(binding.dtype == "float32" for binding in outputs):
        return None
    flags = {"output_type": "FP16"}
    if any(binding.dtype not in ("float32", "float16") for binding in outputs):
        # ATC accepts the type of a single output only together with --out_nodes.
        if not (entries := _format_node_outputs(tables, list(tables.read_rows(SourceGraph)[ROOT].outputs))):
            return None
        types = (
            f"{entry}:FP16"
            for entry, output in zip(entries, outputs, strict=True)
            if output.dtype == "float32"
        )
        flags = {"out_nodes": ";".join(entries), "output_type": ";".join(types)}
    changes = {
        "interface": "The float32 outputs become float16.",
        "numerics": "The outputs are rounded to float16.",
        "host_work": "The host converts the outputs if it needs float32.",
    }
    cause = "The outputs need no Cast to float32."
    return Setting(Dimension.OUTPUT, "float16 outputs", flags, cause, changes, affects_values=True)


def _find_reachable(node_ids: set[int], edges: list[tuple[int, int]]) -> set[int]:
    """Return `node_ids` and their successors. `edges` is in topological order."""
    reachable = set(node_ids)
    for source, target in edges:
        if source in reachable:
            reachable.add(target)
    return reachable


def create_cut_setting(tables: Tables) -> Setting | None:
    """Cut before each AI CPU node that no cube kernel depends on. Return None if there is no such node."""
    graphs, all_edges = tables.read_rows(SourceGraph), tables.read_rows(SourceEdge)
    live_nodes = find_live_nodes(graphs, tables.read_rows(SourceNode), all_edges)
    nodes = {node.id: node for node in live_nodes if node.graph == ROOT}
    edges = sorted(edge for edge in all_edges if edge.src in nodes and edge.dst in nodes)
    plan_nodes = tables.read_rows(Node)

    def find_sources(kernels: list[Node]) -> set[int]:
        names = {name for kernel in kernels for name in kernel.sources}
        return {node.id for node in nodes.values() if node.name in names}

    forward_edges = [(edge.src, edge.dst) for edge in edges]
    cube_ids = find_sources([node for node in plan_nodes if node.core in ("cube", "mix")])
    body_ids = _find_reachable(cube_ids, [(target, source) for source, target in reversed(forward_edges)])
    cpu_ids = find_sources([node for node in plan_nodes if node.engine in CPU_ENGINES]) - body_ids
    tail_ids = _find_reachable(cpu_ids, forward_edges)
    # The remaining nodes are folded into constants, which the host's copy of the tail keeps.
    device_ids = find_sources([node for node in plan_nodes if node.engine != "local"])
    kept_ids = _find_reachable(device_ids, forward_edges) - tail_ids
    kept_tensors = {tensor_id for node_id in kept_ids for tensor_id in nodes[node_id].outputs} - {NONE}
    needed_tensors = [*graphs[ROOT].outputs, *(edge.tensor for edge in edges if edge.dst in tail_ids)]
    tensor_ids = [tensor_id for tensor_id in dict.fromkeys(needed_tensors) if tensor_id in kept_tensors]
    if not tail_ids or not tensor_ids:
        return None
    tensors = tables.read_rows(SourceTensor)
    names = [tensors[tensor_id].name for tensor_id in tensor_ids]
    cpu_ops = ", ".join(dict.fromkeys(nodes[node_id].op for node_id in sorted(cpu_ids)))
    op_counts = Counter(nodes[node_id].op for node_id in sorted(tail_ids))
    ops = ", ".join(f"{count} {op}" for op, count in op_counts.most_common(_MAX_LISTED_OPS))
    ops += ", ..." if len(op_counts) > _MAX_LISTED_OPS else ""
    changes = {
        "interface": f"The model returns {', '.join(map(repr, names))} instead of its outputs.",
        "host_work": f"The host computes {format_count(len(tail_ids), 'node')} ({ops}).",
        "prerequisite": "Implement the removed nodes in the application.",
    }
    flags = {"out_nodes": ";".join(_format_node_outputs(tables, tensor_ids) or names)}
    cause = f"The AI CPU no longer runs {cpu_ops}."
    return Setting(Dimension.OUTPUT, "cut before the AI CPU tail", flags, cause, changes, affects_values=True)
