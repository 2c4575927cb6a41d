"""Rare ops, which run on the AI CPU and are computed by `onnx.reference`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....data.tensors.dtypes import ONNX_NAMES, ONNX_NUMBERS
from ..base import Attrs, Invalid, InvalidDataError, Op, Operand, UnsupportedOpError
from ..registry import register

if TYPE_CHECKING:
    import onnx

_VERSION = "schema_version"


def make_node_proto(
    op: str, version: int, attrs: Attrs, inputs: Sequence[Any], outputs: int
) -> onnx.NodeProto:
    """Return a node for ONNX's shape inference and reference evaluator. An absent input is None."""
    from onnx import defs, helper

    names = ["" if operand is None else f"input{port}" for port, operand in enumerate(inputs)]
    node = helper.make_node(op, names, [f"output{port}" for port in range(outputs)])
    schema: Any = defs.get_schema(op, version)
    for name, declared in schema.attributes.items():
        if name in attrs:
            value = float(attrs[name]) if declared.type == declared.type.FLOAT else attrs[name]
            node.attribute.append(helper.make_attribute(name, value, attr_type=declared.type))
    return node


def make_type_proto(operand: Operand | None) -> onnx.TypeProto:
    from onnx import TypeProto, helper

    if not operand:
        return TypeProto()
    return helper.make_tensor_type_proto(ONNX_NUMBERS[operand.dtype], operand.shape)


class ReferenceOp(Op):
    unit = "aicpu"
    passes = 16

    def __init__(self, name: str, inputs: str, value_inputs: str = "", wide_inputs: str = "") -> None:
        self.name, self.inputs = name, tuple(inputs.split())
        self.value_inputs, self.wide_inputs = tuple(value_inputs.split()), tuple(wide_inputs.split())

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        return attrs | {_VERSION: version}

    def infer(self, attrs: Attrs, *inputs: Operand | None) -> list[Operand]:
        from onnx import checker, defs, numpy_helper, shape_inference

        node = make_node_proto(self.name, attrs[_VERSION], attrs, inputs, 1)
        operands = {name: operand for name, operand in zip(node.input, inputs, strict=True) if operand}
        types = {name: make_type_proto(operand) for name, operand in operands.items()}
        values = {
            name: numpy_helper.from_array(operands[name].value, name)
            for port, name in enumerate(node.input)
            if name and self.input_name(port) in self.value_inputs
        }
        try:
            schema = defs.get_schema(self.name, attrs[_VERSION])
            output_types = shape_inference.infer_node_outputs(schema, node, types, values)
        except (shape_inference.InferenceError, checker.ValidationError) as error:
            raise Invalid(str(error).rstrip(".")) from error
        result = output_types[node.output[0]].tensor_type
        if not result.HasField("shape") or not all(dim.HasField("dim_value") for dim in result.shape.dim):
            raise UnsupportedOpError("ONNX's shape inference does not give a static output shape")
        if min(shape := [dim.dim_value for dim in result.shape.dim], default=0) < 0:
            raise Invalid(f"its output would have shape {shape}")
        return [Operand(tuple(shape), ONNX_NAMES[result.elem_type])]

    def compute(self, attrs: Attrs, *inputs: Any) -> Any:
        from onnx.reference import ReferenceEvaluator

        node = make_node_proto(self.name, attrs[_VERSION], attrs, inputs, 1)
        feeds = {name: array.copy() for name, array in zip(node.input, inputs, strict=True) if name}
        try:
            return ReferenceEvaluator(node, opsets={"": attrs[_VERSION]}).run(None, feeds)
        except (RuntimeError, AssertionError) as error:
            raise InvalidDataError(f"onnx.reference failed: {error}") from error


register(
    ReferenceOp("Col2Im", "x image_shape block_shape", "image_shape block_shape"),
    ReferenceOp("DFT", "x length? signal_axis?", "length signal_axis"),
    ReferenceOp("DeformConv", "x filter offsets bias? mask?"),
    ReferenceOp("DequantizePacked", "x"),
    ReferenceOp("Det", "x"),
    ReferenceOp("MelWeightMatrix", "bins length rate lowest highest", "bins length", "lowest highest"),
    ReferenceOp("ReverseSequence", "x lengths"),
    ReferenceOp("TfIdfVectorizer", "x"),
)
