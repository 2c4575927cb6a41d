"""Adds the IR nodes for one node of the model, with shape inference and constant folding."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from zlib import crc32

import numpy as np

from ....data.errors import ErrorCode
from ....data.layouts.collectives import Communicator
from ....data.limits import MAX_RANK, MAX_TENSOR_BYTES, check_limit
from ....data.tensors.dtypes import to_numpy_dtype
from ....data.tensors.formats import UNKNOWN
from ....simulator.ops.base import (
    USED_OUTPUTS_ATTRIBUTE,
    Invalid,
    MissingValueError,
    Operand,
    UnsupportedOpError,
)
from ..ir import ConstantFolder, Graph, Node, Value, get_op
from .dynamic_shapes import (
    OnnxSignature,
    derive_signature,
    fold_static_dims,
    infer_dynamic_outputs,
    should_run_on_host,
)
from .templates import TemplateCache

_SEED_STRIDE = 0x9E3779B9  # large, so that the repetitions of a node do not get the seeds of other nodes
_MAX_ITEM_BYTES = 16


class NotConstantError(Invalid):
    """A shape or a tiling depends on `values`, which are known only at run time."""

    def __init__(self, cause: str, values: list[Value], code: ErrorCode = ErrorCode.DYNAMIC_SHAPE) -> None:
        super().__init__(cause)
        self.values, self.code = [value for value in values if not value.is_constant], code


def check_size(description: str, operand: Operand) -> None:
    if operand.rank > MAX_RANK or operand.size > MAX_TENSOR_BYTES // _MAX_ITEM_BYTES:
        check_limit(f"The rank of {description}", operand.rank, MAX_RANK)
        check_limit(f"The size in bytes of {description}", operand.nbytes, MAX_TENSOR_BYTES)


def get_static_dim(value: Value, axis: int) -> int:
    if value.shape[axis] == UNKNOWN:
        raise UnsupportedOpError(f"it requires a static size for axis {axis} of {value.name!r}")
    return value.shape[axis]


def _select_inputs(node: Node, names: Sequence[str]) -> list[Value]:
    return [value for port, value in enumerate(node.inputs) if value and node.op.input_name(port) in names]


def _has_index_input(node: Node) -> bool:
    """Return whether an integer input that shape inference has not validated can make the op fail."""
    validated = _select_inputs(node, node.op.value_inputs)
    return any(value.dtype in ("int32", "int64") and value not in validated for value in node.inputs if value)


def _get_output_name(node: Node, output_names: Sequence[str], port: int) -> str:
    return (output_names[port] if port < len(output_names) else "") or f"{node.name}:{port}"


def _list_by_port(values: dict[int, Value]) -> list[Any]:
    return [values.get(port) for port in range(max(values) + 1)]


def _infer_static_outputs(node: Node, operands: list[Operand | None]) -> list[Operand]:
    op = node.op
    try:
        outputs = op.infer(node.attrs, *operands)
    except MissingValueError as error:
        if op.shape_from_data:
            max_shape = list(op.upper_bound(node.attrs, *operands)[0].shape)
            cause = f"the shape of its output, at most {max_shape}, depends on the data"
        else:
            cause = f"its input {op.input_name(operands.index(error.operand))!r} decides its shape"
        raise NotConstantError(cause, _select_inputs(node, op.value_inputs)) from error
    for output in outputs:
        if UNKNOWN in output.shape:
            raise UnsupportedOpError("it requires static shapes")
        check_size(f"an output of node {node.name!r}", output)
    if op.tiling_inputs and not node.is_pinned:
        for value in _select_inputs(node, op.tiling_inputs):
            if not value.is_constant:
                cause = f"its tiling needs {value.name!r}"
                raise NotConstantError(cause, [value], ErrorCode.TILING_NEEDS_VALUE)
    return outputs


@dataclass(slots=True)
class ImportState:
    """The state that all graphs of one model share while they are imported."""

    allows_dynamic_shapes: bool
    world: Communicator | None = None  # of all ranks, if the model is a rank of a cluster
    model_inputs: list[Value] = field(default_factory=list)
    producers: dict[Value, Node] = field(default_factory=dict)
    templates: TemplateCache = field(default_factory=TemplateCache)
    # By name, how often each random node has been added. An unrolled loop repeats its nodes.
    random_node_counts: Counter[str] = field(default_factory=Counter)
    unroll_cost: int = 0  # the iterations, nodes and folded constants that unrolling made, kept or discarded
    conditional_depth: int = 0  # how many of the enclosing subgraphs might never be executed

    def append_node(self, graph: Graph, node: Node) -> None:
        graph.nodes.append(node)
        for value in node.outputs:
            self.producers[value] = node


@dataclass(slots=True)
class Builder:
    node: Node  # the model's node
    graph: Graph  # receives the new nodes
    constants: ConstantFolder
    state: ImportState
    signature: OnnxSignature | None = None  # of `node`
    # For a loop: the types that its body declares for the node's outputs, with None for an undeclared one.
    declared_outputs: Sequence[Value | None] = ()

    def with_graph(self, graph: Graph) -> Builder:
        return replace(self, graph=graph)

    def add_constant(self, data: Any, dtype: str = "int64") -> Value:
        return self.constants.add_literal(f"{self.node.name}/constant", np.array(data, to_numpy_dtype(dtype)))

    def require_constant(self, value: Value, input_name: str) -> np.ndarray:
        if not value.is_constant:
            raise NotConstantError(f"its {input_name} is not a constant", [value])
        return self.constants.get_array(value)

    def apply_op(self, op_name: str, *inputs: Value | None, **attrs: Any) -> Value:
        """Add one step of a node that is decomposed. `attrs` have the form that `Op.upgrade` returns."""
        name, sources = f"{self.node.name}/{op_name}", list(self.node.sources)
        return self.add_node(Node(name, get_op(op_name), attrs, list(inputs), [], sources), [name])[0]

    def apply_reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return self.apply_op("Reshape", value, self.add_constant(shape), allowzero=1)

    def append_node(self, node: Node) -> None:
        self.state.append_node(self.graph, node)

    def add_node(self, node: Node, output_names: Sequence[str]) -> list[Any]:
        """Add or fold `node`, and return its outputs by port. An output with an empty name may be None."""
        op, operands = node.op, self.constants.get_operands(node)
        if op.random:
            self._assign_seed(node)
        ports = [port for port, name in enumerate(output_names) if name] or [0]
        if op.optional_outputs and ports != [0]:
            node.attrs[USED_OUTPUTS_ATTRIBUTE] = ports
        if (outputs := self._try_infer_static_outputs(node, operands)) is None:
            return self._add_dynamic_node(node, output_names, ports)
        if not op.optional_outputs:
            if len(outputs) == 1 and outputs[0].size and output_names and output_names[0]:  # the common case
                return self._add_static_node(node, operands, [output_names[0]], outputs)
            ports = list(range(len(outputs)))
        can_omit = not node.is_pinned and (op.optional_outputs or not any(output.size for output in outputs))
        computed_outputs, values = {}, {}
        for port, output in zip(ports, outputs, strict=True):
            if can_omit and not output.size:  # an empty output is a constant
                array = np.empty(output.shape, to_numpy_dtype(output.dtype))
                values[port] = self.constants.add_literal(_get_output_name(node, output_names, port), array)
            else:
                computed_outputs[port] = output
        if computed_outputs:
            if values:
                node.attrs[USED_OUTPUTS_ATTRIBUTE] = list(computed_outputs)
            names = [_get_output_name(node, output_names, port) for port in computed_outputs]
            computed_values = self._add_static_node(node, operands, names, list(computed_outputs.values()))
            values.update(zip(computed_outputs, computed_values, strict=True))
        return _list_by_port(values)

    def _assign_seed(self, node: Node) -> None:
        seed, counts = int(node.attrs.get("seed", crc32(node.name.encode()))), self.state.random_node_counts
        node.attrs["seed"] = (seed + _SEED_STRIDE * counts[node.name]) % (1 << 32)
        counts[node.name] += 1

    def _try_infer_static_outputs(self, node: Node, operands: list[Operand | None]) -> list[Operand] | None:
        """Return the outputs of `node`, or None if their shapes are dynamic and that is allowed."""
        if not self.state.allows_dynamic_shapes:
            return _infer_static_outputs(node, operands)
        if node.has_dynamic_shape:
            return None
        try:
            return _infer_static_outputs(node, operands)
        except NotConstantError as error:
            node.dynamic_reason = str(error)
            return None

    def _add_dynamic_node(self, node: Node, output_names: Sequence[str], ports: list[int]) -> list[Any]:
        signature = self.signature if node is self.node else derive_signature(node)
        if signature and not node.op.optional_outputs:
            ports = list(range(signature.output_count))
        outputs = infer_dynamic_outputs(node, signature, self.constants, ports)
        node.outputs = [
            Value(_get_output_name(node, output_names, port), output.shape, output.dtype)
            for port, output in zip(ports, outputs, strict=False)
        ]
        self._append_to_host_or_device(node, outputs)
        return _list_by_port(dict(zip(ports, node.outputs, strict=False)))

    def _add_static_node(
        self, node: Node, operands: list[Any], names: list[str], outputs: list[Operand]
    ) -> list[Value]:
        if not node.is_pinned and (values := self._fold_node(node, operands, names, outputs)):
            return values
        node.outputs = [
            Value(name, output.shape, output.dtype) for name, output in zip(names, outputs, strict=True)
        ]
        self._append_to_host_or_device(node, outputs)
        return node.outputs

    def _fold_node(
        self, node: Node, operands: list[Any], names: list[str], outputs: list[Operand]
    ) -> list[Value] | None:
        """Return constants or existing values that replace the outputs of `node`, if there are any."""
        op, output, constants = node.op, outputs[0], self.constants
        if op.reads_shapes_only:
            array = op.compute(node.attrs, *operands).astype(to_numpy_dtype(output.dtype))
            return [constants.add_literal(names[0], array)]
        if node.inputs and node.inputs[0] and node.inputs[0].is_on_host:
            dims = fold_static_dims(node, self.state.producers.get(node.inputs[0]), constants)
            if dims is not None:
                return [constants.add_literal(names[0], dims)]
        if all(value.is_constant for value in node.inputs if value) and op.is_pure:
            values = [
                constants.fold_output(name, node, port, outputs[port]) for port, name in enumerate(names)
            ]
            if self.state.conditional_depth and _has_index_input(node):
                # Folding is lazy, but an index error must be raised while its subgraph is being imported.
                constants.get_array(values[0])
            return values
        is_identity = op.is_view(node.attrs, operands, output) and operands[0].shape == output.shape
        return [node.inputs[0]] if is_identity and operands[0].dtype == output.dtype else None

    def _append_to_host_or_device(self, node: Node, outputs: list[Operand]) -> None:
        if self.state.allows_dynamic_shapes and not node.is_pinned and should_run_on_host(node, outputs):
            node.engine = "host"
            for value in node.outputs:
                value.is_on_host = True
        self.append_node(node)
