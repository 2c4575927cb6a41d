"""Converts ONNX graphs to rows: names become ids, and nodes are sorted topologically."""

import json
from collections import ChainMap
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_NESTING, MAX_NODES, check_limit
from ...data.storage.names import UniqueNames
from ...data.tables.base import NONE
from ...data.tables.source import SourceEdge, SourceGraph, SourceNode, SourceTensor
from ...data.tensors.dtypes import ONNX_NAMES
from ..common.ordering import CycleError, sort_topologically
from .frontends.onnx_file import ParsedModel
from .schemas import DEFAULT_DOMAINS, Schema, decode_attribute, find_schema, get_default_opset
from .tensors import convert_to_dense, describe_constant, describe_declared_type

Scope = ChainMap[str, int]  # tensor ids by name
_JSON_ENCODER = json.JSONEncoder(sort_keys=True)
_JSON_ATTRIBUTE_TYPES = {
    AttributeProto.AttributeType.Value(name)
    for name in ("INT", "FLOAT", "STRING", "INTS", "FLOATS", "STRINGS")
}


_UnsortedNode = tuple[SourceNode, tuple[int, ...]]
"""A row with a provisional id, and the tensors that the node or its subgraphs read."""
_Edge = tuple[int, int, int]  # the fields of a `SourceEdge`


def _add_declared_type(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """Default the attributes `shape` and `dtype` to the type that `graph` declares for the node's output."""
    names = {attribute.name for attribute in node.attribute}
    info = next((info for info in (*graph.value_info, *graph.output) if info.name in node.output), None)
    if info is None:
        return
    tensor = info.type.tensor_type
    if tensor.elem_type and "dtype" not in names:
        node.attribute.add(name="dtype", type=AttributeProto.INT, i=tensor.elem_type)
    is_static = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    if is_static and "shape" not in names:
        node.attribute.add(
            name="shape", type=AttributeProto.INTS, ints=[dim.dim_value for dim in tensor.shape.dim]
        )


def _get_constant_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """Return the value of the Constant `node`, or None unless it is ONNX's op and is numeric."""
    if node.domain not in DEFAULT_DOMAINS or len(node.attribute) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name.startswith(("value_int", "value_float")):
        dtype = np.int64 if attribute.name.startswith("value_int") else np.float32
        return numpy_helper.from_array(np.array(decode_attribute(attribute), dtype))
    if attribute.name == "sparse_value":
        return convert_to_dense(attribute.sparse_tensor)
    return attribute.t if attribute.name == "value" else None


def _resolve_tensor(scope: Scope, name: str, consumer: str) -> int:
    tensor_id = scope.maps[0].get(name)  # much faster than a ChainMap lookup
    if tensor_id is None and (tensor_id := scope.get(name)) is None:
        raise InvalidInputError(
            ErrorCode.BAD_MODEL,
            f"{consumer} reads {name!r}, which is not defined. Correct the name, or export the model again.",
        )
    return tensor_id


def _sort_rows(rows: list[SourceNode], edges: list[_Edge]) -> Sequence[int]:
    predecessors: list[list[int]] = [[] for _ in rows]
    for src, dst, _ in edges:
        predecessors[dst].append(src)
    try:
        return sort_topologically(predecessors)
    except CycleError as cycle:
        path = " -> ".join(rows[index].name for index in cycle.steps)
        message = f"These nodes form a dependency cycle: {path}. Remove one of the edges."
        raise InvalidInputError(ErrorCode.GRAPH_CYCLE, message) from None


class GraphReader:
    def __init__(self, model: ParsedModel) -> None:
        self.model = model
        self.opset = get_default_opset(model.proto)
        self.graphs: list[SourceGraph] = []
        self.nodes: list[SourceNode] = []
        self.tensors: list[SourceTensor] = []
        self.edges: list[SourceEdge] = []
        self._node_names = UniqueNames()
        self._encoded_attributes: dict[tuple[object, ...], str] = {}  # by schema and serialized attributes
        self._read_graph(model.proto.graph, ChainMap())

    def _create_row(self, graph_id: int, name: str, kind: Any) -> SourceTensor:
        return SourceTensor(len(self.tensors), graph_id, name, kind)

    def _define_tensor(self, scope: Scope, row: SourceTensor) -> int:
        if scope.maps[0].setdefault(row.name, row.id) != row.id:
            message = f"Tensor {row.name!r} is defined twice. Give each tensor a unique name."
            raise InvalidInputError(ErrorCode.BAD_MODEL, message)
        self.tensors.append(row)
        return row.id

    def _read_inputs(self, proto: onnx.GraphProto, graph_id: int, scope: Scope) -> tuple[int, ...]:
        """Define the initializers and the inputs of a graph, and return the ids of the inputs."""
        is_root, input_ids = not graph_id, []
        initializers = [*proto.initializer[:], *map(convert_to_dense, proto.sparse_initializer)]
        # Some exporters store a shared weight twice. As in ONNX Runtime, the last one is used.
        for name, index in {tensor.name: index for index, tensor in enumerate(initializers)}.items():
            row = self._create_row(graph_id, name, "constant")
            data_range = self.model.data_ranges.get(index) if is_root else None
            has_values = name not in self.model.shape_only_names
            self._define_tensor(scope, describe_constant(row, initializers[index], data_range, has_values))
        for info in proto.input:
            if info.name not in scope.maps[0]:
                row = self._create_row(graph_id, info.name, "input")
                input_ids.append(row.id)
                self._define_tensor(scope, describe_declared_type(row, info) if is_root else row)
        return tuple(input_ids)

    def _read_graph(self, proto: onnx.GraphProto, outer_scope: Scope) -> tuple[int, set[int]]:
        """Return the id of the graph, and the ids of the outer tensors that it reads."""
        scope, graph_id, first_tensor_id = outer_scope.new_child(), len(self.graphs), len(self.tensors)
        check_limit("The depth of nested subgraphs", len(outer_scope.maps) - 1, MAX_NESTING)
        check_limit("The number of nodes", len(self.nodes) + len(proto.node), MAX_NODES)
        self.graphs.append(SourceGraph(graph_id, self._read_inputs(proto, graph_id, scope), ()))
        # All outputs are defined first, because the nodes may be in any order.
        pending_nodes = []
        for node in proto.node[:]:  # a slice of a repeated field is several times faster than its iterator
            op_type, output_names = node.op_type, node.output[:]
            if op_type == "Constant" and (tensor := _get_constant_tensor(node)) is not None and output_names:
                row = self._create_row(graph_id, output_names[0], "constant")
                self._define_tensor(scope, describe_constant(row, tensor))
                continue
            output_ids = [
                self._define_tensor(scope, self._create_row(graph_id, name, "computed")) if name else NONE
                for name in output_names
            ]
            if op_type == "HcomReceive":
                _add_declared_type(node, proto)
            pending_nodes.append((node, op_type, tuple(output_ids)))
        nodes = [
            self._read_node(node, node_id, op, output_ids, graph_id, scope)
            for node_id, (node, op, output_ids) in enumerate(pending_nodes, len(self.nodes))
        ]
        outputs = tuple(_resolve_tensor(scope, info.name, "The graph's output list") for info in proto.output)
        self.graphs[graph_id] = self.graphs[graph_id]._replace(outputs=outputs)
        if graph_id:
            # A loop body that is invalid and never executed has no other source for its output types.
            for tensor_id, info in zip(outputs, proto.output, strict=True):
                row = self.tensors[tensor_id]
                if row.kind == "computed" and info.type.tensor_type.elem_type in ONNX_NAMES:
                    self.tensors[tensor_id] = describe_declared_type(row, info)
        self._append_sorted_nodes(nodes)
        read_ids = set(outputs).union(*(tensor_ids for _, tensor_ids in nodes)) if graph_id else ()
        return graph_id, {tensor_id for tensor_id in read_ids if NONE < tensor_id < first_tensor_id}

    def _create_schema_error(self, name: str, op_type: str, violation: str) -> InvalidInputError:
        return InvalidInputError(
            ErrorCode.BAD_NODE,
            f"Node {name!r} is not a valid {op_type} at opset {self.opset}: {violation}. "
            "Correct it, or export the model again.",
        )

    def _read_attributes(
        self, node: onnx.NodeProto, name: str, schema: Schema | None, graph_id: int, scope: Scope
    ) -> tuple[str, tuple[int, ...]]:
        """Return the attributes as JSON, and the tensors that the subgraphs among them capture."""
        protos, key = node.attribute[:], None
        if _JSON_ATTRIBUTE_TYPES.issuperset([attribute.type for attribute in protos]):
            key = (schema, *[attribute.SerializeToString() for attribute in protos])
            if text := self._encoded_attributes.get(key):
                return text, ()
        if schema and (violation := schema.find_attribute_violation(protos)):
            raise self._create_schema_error(name, node.op_type, violation)
        attributes, captured_ids = dict(schema.defaults if schema else {}), []
        for attribute in protos:
            if attribute.type in _JSON_ATTRIBUTE_TYPES:
                attributes[attribute.name] = decode_attribute(attribute)
            elif attribute.type == AttributeProto.TENSOR:
                tensor_row = self._create_row(graph_id, f"{name}/{attribute.name}", "constant")
                self.tensors.append(describe_constant(tensor_row, attribute.t))
                attributes[attribute.name] = {"tensor": tensor_row.id}
            elif attribute.type == AttributeProto.GRAPH:
                subgraph_id, outer_ids = self._read_graph(attribute.g, scope)
                attributes[attribute.name] = {"graph": subgraph_id}
                captured_ids += sorted(outer_ids)
        text = _JSON_ENCODER.encode(attributes)
        if key:
            self._encoded_attributes[key] = text
        return text, tuple(captured_ids)

    def _read_node(
        self,
        node: onnx.NodeProto,
        node_id: int,
        op_type: str,
        output_ids: tuple[int, ...],
        graph_id: int,
        scope: Scope,
    ) -> _UnsortedNode:
        declared_name, domain, input_names = node.name, node.domain, node.input[:]
        name, is_standard = self._node_names.reserve_name(declared_name or op_type), domain in DEFAULT_DOMAINS
        schema = find_schema(op_type, self.opset) if is_standard else None
        if schema and (violation := schema.find_port_violation(input_names, len(output_ids))):
            raise self._create_schema_error(name, op_type, violation)
        local_ids = scope.maps[0]
        input_ids = tuple([
            (local_ids.get(tensor) or _resolve_tensor(scope, tensor, f"Node {name!r}")) if tensor else NONE
            for tensor in input_names
        ])  # fmt: skip
        attributes, captured_ids = self._read_attributes(node, name, schema, graph_id, scope)
        hints = self.model.hints.get(declared_name)
        hints_json = hints.model_dump_json(exclude_defaults=True) if hints else "{}"
        op, version = op_type if is_standard else f"{domain}.{op_type}", schema.version if schema else 0
        hints_json = "" if hints_json == "{}" else hints_json
        row = SourceNode(node_id, graph_id, name, op, version, input_ids, output_ids, attributes, hints_json)
        return row, input_ids + captured_ids

    def _append_sorted_nodes(self, nodes: list[_UnsortedNode]) -> None:
        rows = [row for row, _ in nodes]
        producers = {tensor_id: index for index, row in enumerate(rows) for tensor_id in row.outputs}
        producers.pop(NONE, None)
        # The edges have indices into `rows`, and are sorted by their targets.
        edges = [
            (producers[tensor_id], index, tensor_id)
            for index, (_, read_ids) in enumerate(nodes)
            for tensor_id in read_ids
            if tensor_id in producers
        ]
        if self.model.hints:
            edges = sorted([*edges, *self._iterate_control_edges(rows)], key=itemgetter(1))
        node_ids = list(range(len(self.nodes), len(self.nodes) + len(rows)))
        if any(src >= dst for src, dst, _ in edges):
            order = _sort_rows(rows, edges)
            for node_id, index in enumerate(order, len(self.nodes)):
                node_ids[index] = node_id
            rows = [rows[index] for index in order]
            edges.sort(key=lambda edge: node_ids[edge[1]])
        self.nodes += [
            row if row.id == node_id else row._replace(id=node_id)
            for node_id, row in enumerate(rows, len(self.nodes))
        ]
        self.edges += [SourceEdge(node_ids[src], node_ids[dst], tensor_id) for src, dst, tensor_id in edges]

    def _iterate_control_edges(self, rows: list[SourceNode]) -> Iterator[_Edge]:
        indices = {row.name: index for index, row in enumerate(rows)}
        for index, row in enumerate(rows):
            for name in self.model.hints[row.name].after if row.hints else ():
                if name not in indices:
                    cause = f"cannot come after {name!r}, which is a constant or in another graph"
                    raise InvalidInputError(ErrorCode.BAD_GRAPH_FILE, f"Node {row.name!r} {cause}.")
                yield indices[name], index, NONE
