"""Infers the dtype, the rank and the static dimensions of outputs whose shapes are dynamic."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ....data.tensors.dtypes import ONNX_NAMES, ONNX_NUMBERS, to_numpy_dtype
from ....data.tensors.formats import UNKNOWN, Shape
from ....simulator.ops.base import Invalid, Operand, UnsupportedOpError
from ..ir import ConstantFolder, Node, Value

MAX_HOST_ELEMENTS = 1024  # of a tensor that the host computes
_TRIAL_SIZES = (2, 64, 1)


class OnnxSignature(NamedTuple):
    """A node before `Op.upgrade`, which is the form that ONNX's shape inference expects."""

    op: str
    version: int
    attrs: dict[str, Any]
    inputs: Sequence[Any]
    output_count: int


def derive_signature(node: Node) -> OnnxSignature | None:
    """Return the signature of a node that npuflow created, if ONNX defines its op."""
    from onnx import defs

    name = node.op.name
    if node.op.elementwise or not defs.has(name):
        return None
    return OnnxSignature(name, defs.get_schema(name).since_version, node.attrs, node.inputs, output_count=1)


def merge_shapes(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that is dynamic in each dimension where `shapes` differ."""
    if len(set(map(len, shapes))) > 1:
        raise UnsupportedOpError("its branches or loop iterations give tensors of different ranks")
    return tuple(dims[0] if len(set(dims)) == 1 else UNKNOWN for dims in zip(*shapes, strict=True))


def _infer_with_onnx(
    signature: OnnxSignature, constants: ConstantFolder, ports: Sequence[int]
) -> list[Operand] | None:
    from onnx import TypeProto, checker, defs, helper, numpy_helper, shape_inference

    from ....simulator.ops.library.reference import make_node_proto

    def make_tensor(value: Value, name: str = "") -> Any:
        return numpy_helper.from_array(constants.get_array(value), name)

    if not signature.version:
        return None
    attrs = {
        name: make_tensor(attribute) if isinstance(attribute, Value) else attribute
        for name, attribute in signature.attrs.items()
    }
    proto = make_node_proto(signature.op, signature.version, attrs, signature.inputs, signature.output_count)
    input_types, input_data = {}, {}
    for name, value in zip(proto.input, signature.inputs, strict=True):
        if value:
            dims = [None if dim < 0 else dim for dim in value.shape]
            input_types[name] = helper.make_tensor_type_proto(ONNX_NUMBERS[value.dtype], dims)
            if value.is_constant and value.size <= MAX_HOST_ELEMENTS:
                input_data[name] = make_tensor(value, name)
    schema = defs.get_schema(signature.op, signature.version)
    try:
        output_types = shape_inference.infer_node_outputs(schema, proto, input_types, input_data)
    except shape_inference.InferenceError, checker.ValidationError:
        return None  # some of ONNX's rules treat a dynamic dimension as 0, so its errors are not reliable
    outputs = []
    for port in ports:
        tensor_type = output_types.get(proto.output[port], TypeProto()).tensor_type
        if not tensor_type.HasField("shape"):
            return None
        shape = [dim.dim_value if dim.HasField("dim_value") else UNKNOWN for dim in tensor_type.shape.dim]
        outputs.append(Operand(tuple(shape), ONNX_NAMES[tensor_type.elem_type]))
    return outputs


def _make_trial_operand(node: Node, port: int, operand: Operand, size: int) -> Operand:
    """Return `operand` with `size` for each dynamic dimension, and with ones if its data is needed."""
    op = node.op
    operand = operand._replace(shape=tuple(size if dim < 0 else dim for dim in operand.shape))
    if operand.data is None and op.input_name(port) in op.value_inputs and not op.shape_from_data:
        return operand._replace(data=np.ones(operand.shape, to_numpy_dtype(operand.dtype)).tobytes())
    return operand


def _broadcast_dynamic_shapes(shapes: Sequence[Shape]) -> Shape:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(max(dims) if max(dims) > 1 else min(dims) for dims in columns)[::-1]


def _infer_with_trial_sizes(node: Node, operands: list[Operand | None]) -> list[Operand]:
    """Return the outputs for the first trial size that the op accepts. The host checks ranks at run time."""
    op, last_error = node.op, Invalid()
    shapes = [operand.shape for operand in operands if operand]
    # A dynamic dimension may have to equal a static one, or be the length of a list with entries per axis.
    related_sizes = [size for shape in shapes for size in (*shape, len(shape), 2 * len(shape)) if size > 0]
    for size in dict.fromkeys((*_TRIAL_SIZES, *related_sizes)):
        trial_operands = [
            operand and _make_trial_operand(node, port, operand, size)
            for port, operand in enumerate(operands)
        ]
        try:
            return (op.upper_bound if op.shape_from_data else op.infer)(node.attrs, *trial_operands)
        except Invalid as error:
            last_error = error
    raise last_error


def infer_dynamic_outputs(
    node: Node, signature: OnnxSignature | None, constants: ConstantFolder, ports: Sequence[int]
) -> list[Operand]:
    """Return the outputs at `ports`. ONNX's inference gives static dimensions, and a trial gives ranks."""
    op, operands = node.op, constants.get_operands(node)
    if op.reads_shapes_only:
        return op.infer(node.attrs, *operands)
    if outputs := op.infer_dynamic(node.attrs, *operands):
        return outputs
    onnx_outputs = signature and _infer_with_onnx(signature, constants, ports)
    if op.output_shape_port is not None and (rank := node.inputs[op.output_shape_port].size) != UNKNOWN:
        return onnx_outputs or [Operand((UNKNOWN,) * rank, node.inputs[0].dtype)]
    try:
        trial_outputs = _infer_with_trial_sizes(node, operands)
    except Invalid as error:
        if onnx_outputs:
            return onnx_outputs
        if op.preserves_rank_and_dtype and (operand := operands[0]):
            return [Operand((UNKNOWN,) * operand.rank, operand.dtype)] * len(ports)
        raise UnsupportedOpError(f"the rank of its output is unknown at compile time ({error})") from error
    if onnx_outputs:
        # ONNX's rules round some sizes differently from runtimes. Such a dimension stays dynamic.
        for index, (output, trial) in enumerate(zip(onnx_outputs, trial_outputs, strict=False)):
            if output.rank == trial.rank and not op.shape_from_data:
                onnx_outputs[index] = output._replace(shape=merge_shapes([output.shape, trial.shape]))
        return onnx_outputs
    if op.elementwise:
        shape = _broadcast_dynamic_shapes([operand.shape for operand in operands if operand])
        return [Operand(shape, trial_outputs[0].dtype)]
    return [Operand((UNKNOWN,) * output.rank, output.dtype) for output in trial_outputs]


def should_run_on_host(node: Node, outputs: Sequence[Operand]) -> bool:
    """Return whether `node` is shape arithmetic, whose results the host needs before it launches kernels."""
    if node.op.reads_shapes_only:
        return True
    inputs = [value for value in node.inputs if value]
    if not any(value.is_on_host for value in inputs) or not node.op.is_pure:
        return False
    is_small = all(
        min(tensor.shape, default=0) >= 0 and tensor.size <= MAX_HOST_ELEMENTS
        for tensor in (*inputs, *outputs)
    )
    return is_small and all(value.is_on_host or value.is_constant for value in inputs)


def fold_static_dims(node: Node, producer: Node | None, constants: ConstantFolder) -> np.ndarray | None:
    """Return the result of a Gather or Slice of a Shape, if the selected dimensions are static."""
    if node.op.builtin_name not in ("Gather", "Slice") or not producer or producer.op.builtin_name != "Shape":
        return None
    parameters = node.inputs[1:]
    if not all(value.is_constant for value in parameters if value):
        return None
    dims = producer.op.compute(producer.attrs, producer.inputs[0].operand)
    arrays = (value and constants.get_array(value) for value in parameters)
    selected_dims = np.asarray(node.op.compute(node.attrs, dims, *arrays))
    return selected_dims if (selected_dims >= 0).all() else None
