"""Implements --quantization int8: gives a float model the structure that AMCT would give it."""

import numpy as np

from ....data.errors import ErrorCode
from ....data.tables.findings import Finding
from ....data.tensors.dtypes import is_float
from ..ir import ConstantFolder, Graph, Node, Value, get_op, map_consumers
from ..pass_manager import PassContext
from ..quantization import (
    IntegerInputs,
    build_integer_layer,
    has_integer_form,
    is_channel_vector,
    is_matrix_product,
)

# The steps and the zero point are placeholders. They affect neither time nor memory.
_QUANTIZER_ATTRIBUTES = {"scale": 1.0, "offset": -128.0, "round_mode": "Round"}


def _is_quantizable(node: Node) -> bool:
    if not has_integer_form(node):
        return False
    data, weight = node.inputs[:2]
    if not weight.is_constant or not is_float(data.dtype):
        return False
    if is_matrix_product(node):
        return len(weight.shape) == 2
    return node.op.builtin_name == "Conv" or max(node.attrs.get("dilations") or [1]) == 1


class _GraphQuantizer:
    def __init__(self, constants: ConstantFolder) -> None:
        self.constants, self.nodes = constants, list[Node]()
        self.quantized: dict[Value, Value] = {}
        self.zero_point = constants.add_literal("zero_point", np.array(-128, np.int8))

    def _append_conversion(self, consumer: Node, op_name: str, attrs: dict, *inputs: Value) -> Value:
        output = Value(f"{inputs[0].name}/{op_name}", inputs[0].shape, attrs.get("to", "int8"))
        self.nodes.append(
            Node(output.name, get_op(op_name), attrs, [*inputs], [output], consumer.sources[:1])
        )
        return output

    def append_layer(self, layer: Node) -> None:
        data, weight, bias, *_ = *layer.inputs, None
        if data not in self.quantized:  # rule 2
            self.quantized[data] = self._append_conversion(
                layer, "AscendQuant", dict(_QUANTIZER_ATTRIBUTES), data
            )
        is_product, integer_bias = is_matrix_product(layer), None
        if bias and (not is_product or is_channel_vector(bias, layer)):
            integer_bias = self.constants.apply_reshape(self.constants.apply_op("Cast", bias, to="int32"), -1)
        weight = self.constants.apply_op("Cast", weight, to="int8")
        inputs = IntegerInputs(self.quantized[data], weight, self.zero_point, None, integer_bias)
        scale = np.ones(1 if is_product else max(1, layer.outputs[0].shape[1]))
        self.nodes += build_integer_layer(layer, inputs, scale, self.constants)

    def read_quantized_input(self, node: Node, port: int) -> None:
        value, step = node.inputs[port], self.constants.add_literal("step", np.array(1, np.float32))
        node.inputs[port] = self._append_conversion(
            node, "Dequantize", {"to": value.dtype}, self.quantized[value], step, self.zero_point
        )


def quantize_float_layers(root: Graph, context: PassContext) -> None:
    """With --quantization int8, convert each layer that AMCT quantizes and ATC does not roll back.

    1. Those are Conv with more than 16 input channels, ConvTranspose without dilation, and Gemm or MatMul
       with a 2-D weight. The weight must be constant.
    2. Layers that read one tensor share its quantizer.
    3. A residual Add reads the int8 form of a tensor whose other consumers are all int8 convolutions, as with
       AMCT's joint quantization.
    """
    if context.job.quantization != "int8":
        return
    consumers, layer_count = map_consumers(root), 0
    for graph in list(root.iterate_graphs()):
        quantizer, layers = _GraphQuantizer(context.constants), set(filter(_is_quantizable, graph.nodes))
        convolutions = {layer for layer in layers if not is_matrix_product(layer)}
        for node in graph.nodes:
            if node in layers:
                quantizer.append_layer(node)
                continue
            for port, value in enumerate(
                node.inputs if node.op.operator == "+" and not node.is_pinned else ()
            ):
                if value in quantizer.quantized and convolutions >= set(consumers[value]) - {node}:  # rule 3
                    quantizer.read_quantized_input(node, port)
            quantizer.nodes.append(node)
        graph.nodes, layer_count = quantizer.nodes, layer_count + len(layers)
    if layer_count:
        message = (
            f"--quantization int8 estimates latency and memory with {layer_count:,} of the model's layers in "
            "int8. It computes no outputs, so the accuracy is unknown: quantize the model to measure it."
        )
        context.findings.append(Finding(ErrorCode.INT8_ESTIMATE, "note", message))
    else:
        message = (
            "--quantization int8 has no effect: the model has no float matrix product with a constant "
            "weight, and no float convolution with more than 16 input channels."
        )
        context.findings.append(Finding(ErrorCode.FLAG_WITHOUT_EFFECT, "warning", message))
