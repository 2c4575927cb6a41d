"""Builds the IR from the source tables, by selecting how each node is lowered."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ....data.errors import ErrorCode, InvalidInputError
from ....data.layouts.collectives import Communicator
from ....data.tables.base import NONE, Tables
from ....data.tables.source import SourceEdge, SourceGraph, SourceNode, SourceTensor
from ....data.tensors.dtypes import to_numpy_dtype
from ....data.tensors.formats import Shape
from ....simulator.ops.base import Invalid, UnsupportedOpError
from ....simulator.ops.pseudo import CASE, IF, WHILE, PseudoOp
from ....simulator.ops.registry import check_tag, find_op
from ....simulator.ops.user_ops import NodeErrorContext
from ...ingest.out_nodes import find_live_nodes
from ..ir import ConstantFolder, Graph, Node, Value
from .amct import import_amct_layer, is_amct_layer
from .builder import Builder, ImportState, check_size
from .collectives import bind_collective, find_communicating_nodes
from .control_flow import SubgraphImporter, import_branches, import_while
from .dynamic_shapes import OnnxSignature
from .errors import create_node_error, create_unknown_ops_error
from .functions import has_function_body, read_function_body
from .huawei_ops import resolve_op_name
from .loops import import_batched_scan, import_loop, import_scan, import_sequence_map
from .qlinear import QLINEAR_REWRITES
from .rewrites import REWRITES
from .sequences import SEQUENCE_OPS
from .templates import build_template_key

_ALL_REWRITES = REWRITES | QLINEAR_REWRITES
LoweringKind = Literal["control", "kernel", "rewrite", "sequence", "function"]


class _ControlOp(NamedTuple):
    op: PseudoOp
    import_node: Callable[[Builder, SubgraphImporter], list[Any]]
    allows_hints: bool = True  # it can be imported as one node
    first_body_result: int | None = None  # the index of the body output that is the node's first output


_CONTROL_OPS = {
    "If": _ControlOp(IF, import_branches),
    "Case": _ControlOp(CASE, import_branches),
    "While": _ControlOp(WHILE, import_while),
    "Loop": _ControlOp(PseudoOp("Loop"), import_loop, first_body_result=1),
    "Scan": _ControlOp(PseudoOp("Scan"), import_scan, allows_hints=False, first_body_result=0),
    "SequenceMap": _ControlOp(PseudoOp("SequenceMap"), import_sequence_map, allows_hints=False),
}


class _SourceRows(NamedTuple):
    graphs: list[SourceGraph]
    nodes: list[SourceNode]
    tensors: list[SourceTensor]
    edges: list[SourceEdge]


def get_lowering_kind(op_name: str, version: int, registry: int = 0) -> LoweringKind | None:
    """Return how a node of this op is lowered, or None if npuflow does not support the op."""
    if op_name in _CONTROL_OPS:
        return "control"
    if find_op(op_name, registry):
        return "kernel"
    if op_name in _ALL_REWRITES:
        return "rewrite"
    if op_name in SEQUENCE_OPS:
        return "sequence"
    if (huawei_name := resolve_op_name(op_name, registry)) != op_name:
        return get_lowering_kind(huawei_name, version, registry)
    return "function" if has_function_body(op_name, version) else None


class _GraphImporter:
    """Imports the nodes of a model, or of the function body that replaces the node `caller`."""

    def __init__(
        self, rows: _SourceRows, constants: ConstantFolder, state: ImportState, caller: Node | None = None
    ) -> None:
        self.constants, self.state, self.caller = constants, state, caller
        self.tensors, self.graphs = rows.tensors, rows.graphs
        kept_ids = find_communicating_nodes(rows.nodes) if state.world else ()
        self.live_nodes = find_live_nodes(rows.graphs, rows.nodes, rows.edges, kept_ids)
        self.values: dict[int, Any] = {}  # by tensor id: a value, a sequence or an empty optional
        self._nodes_by_graph: dict[int, list[SourceNode]] = defaultdict(list)
        for node in self.live_nodes:
            self._nodes_by_graph[node.graph].append(node)
        self._used_tensor_ids = {tensor_id for node in self.live_nodes for tensor_id in node.inputs}
        self._used_tensor_ids.update(*(graph.outputs for graph in self.graphs))
        self._used_tensor_ids.discard(NONE)
        self._control_input_names = {
            name for node in self.live_nodes if node.hints for name in node.scheduling_hints.after
        }
        self._nodes_by_name: dict[str, Node] = {}

    def import_graph(self, graph_id: int, inputs: Sequence[Any], target: Graph) -> list[Any]:
        """Add the nodes of a source graph to `target`, and return the source graph's outputs."""
        source = self.graphs[graph_id]
        if len(inputs) != len(source.inputs):
            raise Invalid(f"its subgraph takes {len(source.inputs)} inputs and is given {len(inputs)}")
        self.values.update(zip(source.inputs, inputs, strict=True))
        for node in self._nodes_by_graph[graph_id]:
            try:
                self.import_node(node, target)
            except Invalid as error:
                if self.caller:
                    raise
                raise self.convert_error(node, error) from error
        return [self.get_value(tensor_id) for tensor_id in source.outputs]

    def _import_subgraph(self, attribute: Any, inputs: Sequence[Any], target: Graph) -> list[Any]:
        return self.import_graph(attribute["graph"], inputs, target)

    def convert_error(self, node: SourceNode, error: Invalid) -> InvalidInputError:
        inputs = map(self.values.get, node.inputs)
        has_dynamic_inputs = any(isinstance(value, Value) and value.has_dynamic_shape for value in inputs)
        return create_node_error(node, error, self.state, has_dynamic_inputs)

    def get_value(self, tensor_id: int) -> Any:
        if tensor_id not in self.values:
            tensor = self.tensors[tensor_id]
            # The constants of a function body are in no table, so their recipes hold their data.
            origin = (NONE, tensor.data) if self.caller else (tensor_id,)
            self.values[tensor_id] = self.constants.add_recipe(
                tensor.name, tensor.shape, tensor.dtype, *origin
            )
        return self.values[tensor_id]

    def import_node(self, source: SourceNode, graph: Graph) -> None:
        is_pinned, used_ids = (
            bool(source.hints) or source.name in self._control_input_names,
            self._used_tensor_ids,
        )
        inputs = [None if tensor_id == NONE else self.get_value(tensor_id) for tensor_id in source.inputs]
        output_names = [
            self.tensors[tensor_id].name if tensor_id in used_ids or (is_pinned and tensor_id != NONE) else ""
            for tensor_id in source.outputs
        ]
        sources = list(self.caller.sources) if self.caller else [source.name]
        templates = self.state.templates
        key = None if is_pinned or "" in output_names else build_template_key(source, inputs)
        if key and (template := templates.find_template(key, inputs, self.constants)):
            node = template.create_node(source.name, inputs, output_names, sources)
            self.state.append_node(graph, node)
            for port, tensor_id in enumerate(source.outputs):
                self.values[tensor_id] = node.outputs[port]
            return
        hints = source.scheduling_hints
        if "." in source.op:
            source = source._replace(op=resolve_op_name(source.op, hints.registry))
        op = find_op(source.op, check_tag(hints.registry)) or PseudoOp(source.op)
        node = Node(source.name, op, json.loads(source.attributes), [*inputs], [], sources, hints, is_pinned)
        with NodeErrorContext(source.name):
            outputs = self._lower_node(Builder(node, graph, self.constants, self.state), source, output_names)
        is_one_to_one = (
            node.inputs == inputs and node.outputs == outputs and len(outputs) == len(output_names)
        )
        if key and is_one_to_one and graph.nodes[-1:] == [node]:
            templates.add_template(key, node, self.constants)
        node.control_inputs = [self._nodes_by_name[name] for name in hints.after]
        self._nodes_by_name[source.name] = node
        self.values.update(zip(source.outputs, outputs, strict=False))
        if not used_ids.isdisjoint(source.outputs[len(outputs) :]):
            raise UnsupportedOpError(
                f"it has {len(source.outputs)} outputs, and npuflow computes only {len(outputs)}"
            )

    def _lower_node(self, builder: Builder, source: SourceNode, output_names: list[str]) -> list[Any]:
        node = builder.node
        kind = get_lowering_kind(source.op, source.version, node.hints.registry)
        if kind not in ("control", "sequence") and tuple in map(type, node.inputs):
            if source.op == "Identity":
                return node.inputs
            raise Invalid("it is given a sequence where it takes a tensor")
        if kind == "kernel":
            return self._import_kernel(builder, source, output_names)
        if node.is_pinned and not (kind == "control" and _CONTROL_OPS[source.op].allows_hints):
            raise UnsupportedOpError("it is decomposed into several nodes, so it cannot have hints")
        first_new_index = len(builder.graph.nodes)
        if kind == "control":
            outputs = self._import_control_flow(builder, source)
        elif kind == "function":
            outputs = self._import_function(builder, source.version, output_names)
        elif kind:
            result = (_ALL_REWRITES.get(source.op) or SEQUENCE_OPS[source.op])(
                builder, node.attrs, *node.inputs
            )
            outputs = result if isinstance(result, list) else [result]
        else:
            raise UnsupportedOpError(f"its definition uses {source.op}")
        new_values = {value for step in builder.graph.nodes[first_new_index:] for value in step.outputs}
        for value, name in zip(outputs, output_names, strict=False):
            if name and value in new_values:
                value.name = name
        return outputs

    def _import_control_flow(self, builder: Builder, source: SourceNode) -> list[Any]:
        control_op = _CONTROL_OPS[source.op]
        builder.node.op = control_op.op
        if control_op.first_body_result is not None:
            body = self.graphs[builder.node.attrs["body"]["graph"]]
            tensors = [self.tensors[tensor_id] for tensor_id in body.outputs[control_op.first_body_result :]]
            builder.declared_outputs = [
                Value(tensor.name, tensor.shape, tensor.dtype) if tensor.dtype else None for tensor in tensors
            ]
        if (source.op, source.version) == ("Scan", 8):
            return import_batched_scan(builder, self._import_subgraph)
        return control_op.import_node(builder, self._import_subgraph)

    def _import_function(self, builder: Builder, version: int, output_names: list[str]) -> list[Any]:
        body = read_function_body(builder.node, version, output_names)
        rows = _SourceRows(body.graphs, body.nodes, body.tensors, body.edges)
        importer = _GraphImporter(rows, self.constants, self.state, caller=builder.node)
        outputs = iter(importer.import_graph(0, list(filter(None, builder.node.inputs)), builder.graph))
        return [next(outputs) if name else None for name in output_names]

    def _import_kernel(self, builder: Builder, source: SourceNode, output_names: list[str]) -> list[Any]:
        node, output_count = builder.node, len(source.outputs)
        if self.state.allows_dynamic_shapes:
            attrs = {
                name: self.get_value(attribute["tensor"]) if isinstance(attribute, dict) else attribute
                for name, attribute in node.attrs.items()
            }
            builder.signature = OnnxSignature(source.op, source.version, attrs, [*node.inputs], output_count)
        node.attrs = node.op.upgrade(node.attrs, source.version, output_count)
        if (source.op, source.version) == ("Resize", 10):
            node.inputs.insert(1, None)  # this version has no roi input
        self._bind_inputs(node)
        if self.state.world:
            bind_collective(node, self.state.world)
        if is_amct_layer(builder):
            return [import_amct_layer(builder)]
        return builder.add_node(node, output_names)

    def _bind_inputs(self, node: Node) -> None:
        """Move attributes that have the name of an input to that input, and check the number of inputs."""
        formals = node.op.inputs
        for port, formal in enumerate(formals):
            if (name := formal.rstrip("?*")) in node.attrs:
                node.inputs += [None] * (port + 1 - len(node.inputs))
                node.inputs[port] = self._convert_attribute(node, name)
            if not formal.endswith("?") and (port >= len(node.inputs) or not node.inputs[port]):
                raise Invalid(f"required input {port} ({name!r}) is missing")
        if formals and formals[-1].endswith("*"):
            if None in node.inputs[len(formals) :]:
                raise Invalid(f"required input {node.inputs.index(None, len(formals))} is missing")
        elif len(node.inputs) > len(formals):
            raise Invalid(f"it has {len(node.inputs)} inputs and takes at most {len(formals)}")

    def _convert_attribute(self, node: Node, name: str) -> Value:
        """Remove the attribute `name` from `node`, and return it as a constant."""
        attribute: Any = node.attrs.pop(name)
        if isinstance(attribute, dict):
            return self.get_value(attribute["tensor"])
        dtype = to_numpy_dtype(node.inputs[0].dtype) if isinstance(attribute, float) else None
        with np.errstate(over="ignore"):
            array = np.array(attribute, np.int64 if attribute == [] else dtype)
        return self.constants.add_literal(f"{node.name}/{name}", array)


class Importer(_GraphImporter):
    def __init__(
        self,
        tables: Tables,
        constants: ConstantFolder,
        allows_dynamic_shapes: bool,
        world: Communicator | None = None,
    ) -> None:
        read = tables.read_rows
        rows = _SourceRows(read(SourceGraph), read(SourceNode), read(SourceTensor), read(SourceEdge))
        super().__init__(rows, constants, ImportState(allows_dynamic_shapes, world))
        examples = {(node.op, node.version, node.hints): node for node in self.live_nodes}
        unknown_keys = {
            key
            for key, node in examples.items()
            if not get_lowering_kind(node.op, node.version, node.scheduling_hints.registry)
        }
        if unknown_keys:
            nodes = [node for node in self.live_nodes if (node.op, node.version, node.hints) in unknown_keys]
            raise create_unknown_ops_error(nodes)

    def import_model(self, input_shapes: list[Shape], constant_inputs: dict[str, np.ndarray]) -> Graph:
        """An input that `constant_inputs` names becomes a constant, and is not an input of the graph."""
        source, arguments = self.graphs[0], []
        for tensor_id, shape in zip(source.inputs, input_shapes, strict=True):
            value = Value(self.tensors[tensor_id].name, shape, self.tensors[tensor_id].dtype)
            if value.name in constant_inputs:
                value = self.constants.add_literal(value.name, constant_inputs[value.name])
            else:
                check_size(f"input {value.name!r}", value.operand)
                self.state.model_inputs.append(value)
            arguments.append(value)
        graph = Graph(inputs=list(self.state.model_inputs))
        graph.outputs = self.import_graph(0, arguments, graph)
        for tensor_id, value in zip(source.outputs, graph.outputs, strict=True):
            if not isinstance(value, Value):
                raise InvalidInputError(
                    ErrorCode.UNSUPPORTED_TYPE,
                    f"Output {self.tensors[tensor_id].name!r} is a sequence or an empty optional, and an NPU "
                    "returns only tensors. Export the model with tensor outputs.",
                )
        return graph
