"""Decomposes the ONNX ops that have no kernel into ops that have one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....data.tensors.dtypes import ONNX_NUMBERS, is_float
from ....data.tensors.formats import UNKNOWN, ceil_div
from ....simulator.ops.base import Attrs, Invalid, normalize_axis
from ....simulator.ops.library.casts import get_dtype_name
from ..ir import Value, get_op
from ..quantization import is_rolled_back
from .amct import rewrite_anti_quant, rewrite_dequant
from .attention import ATTENTION_REWRITES
from .builder import Builder, get_static_dim
from .einsum import rewrite_einsum
from .huawei_ops import rewrite_deformable_conv


def _rewrite_cast_like(builder: Builder, attrs: Attrs, tensor: Value, target: Value) -> Value:
    cast_attrs = get_op("Cast").upgrade(attrs | {"to": ONNX_NUMBERS[target.dtype]}, 0, 1)
    return builder.apply_op("Cast", tensor, **cast_attrs)


def _rewrite_dropout(
    builder: Builder, attrs: Attrs, tensor: Value, ratio: Any = None, training_mode: Any = None
) -> list[Value]:
    apply_op, add_constant = builder.apply_op, builder.add_constant
    if not (training_mode and builder.require_constant(training_mode, "training_mode").any()):
        return [tensor, apply_op("ConstantOfShape", apply_op("Shape", tensor), add_constant(True, "bool"))]
    ratio = apply_op("Cast", ratio or add_constant(0.5, "float32"), to="float32")
    seed = {"seed": attrs["seed"]} if "seed" in attrs else {}
    samples = apply_op("RandomUniform", shape=list(tensor.shape), low=0.0, high=1.0, dtype=1, **seed)
    mask, one = apply_op("GreaterOrEqual", samples, ratio), add_constant(1, "float32")
    scale = apply_op("Div", apply_op("Cast", mask, to="float32"), apply_op("Sub", one, ratio))
    return [apply_op("Mul", tensor, apply_op("Cast", scale, to=tensor.dtype)), mask]


def _rewrite_upsample(builder: Builder, attrs: Attrs, tensor: Value, scales: Value | None = None) -> Value:
    scales = scales or builder.add_constant(attrs["scales"], "float32")
    return builder.apply_op("Resize", tensor, None, scales, **get_op("Resize").upgrade(attrs, 10, 1))


def _align_to_axis(builder: Builder, parameter: Value, rank: int, axis: int) -> Value:
    """Reshape a scalar, or a vector for `axis`, so that it broadcasts against a tensor of `rank`."""
    if parameter.size == 1:
        return builder.apply_reshape(parameter, ())
    if len(parameter.shape) > 1:
        return parameter
    return builder.apply_reshape(parameter, (parameter.size, *(1,) * (rank - 1 - normalize_axis(axis, rank))))


def _broadcast_parameter(
    builder: Builder, attrs: Attrs, tensor: Value, parameter: Value | None
) -> Value | None:
    """Make a per-tensor, per-axis or per-block scale or zero point broadcast against `tensor`."""
    if not parameter:
        return None
    axis, block_size, shape = attrs.get("axis", 1), attrs.get("block_size", 0), tensor.shape
    if block_size > 0 and parameter.size != 1:
        size = get_static_dim(tensor, normalize_axis(axis, len(shape)))
        if len(parameter.shape) != len(shape) or parameter.shape[axis] != ceil_div(size, block_size):
            raise Invalid(f"{list(parameter.shape)} does not match {list(shape)} in blocks of {block_size}")
        block_indices = builder.add_constant(np.arange(size) // block_size)
        parameter = builder.apply_op("Gather", parameter, block_indices, axis=axis)
    else:
        parameter = _align_to_axis(builder, parameter, len(shape), axis)
    pairs = zip(reversed(parameter.shape), reversed(shape), strict=False)
    if any(dim not in (1, tensor_dim) and UNKNOWN not in (dim, tensor_dim) for dim, tensor_dim in pairs):
        raise Invalid(f"its scale or zero point does not match axis {axis} of {list(shape)}")
    return parameter


def _get_dtype_attribute(attrs: Attrs, name: str, default: str) -> str:
    return get_dtype_name(attrs[name]) if attrs.get(name) else default


def rewrite_quantize(
    builder: Builder, attrs: Attrs, tensor: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    default_precision = scale.dtype if scale.dtype in ("float16", "bfloat16") else "float32"
    return builder.apply_op(
        "Quantize",
        tensor,
        *(_broadcast_parameter(builder, attrs, tensor, parameter) for parameter in (scale, zero_point)),
        to=zero_point.dtype if zero_point else _get_dtype_attribute(attrs, "output_dtype", "uint8"),
        precision=_get_dtype_attribute(attrs, "precision", default_precision),
        saturate=attrs.get("saturate", 1),
    )


def rewrite_dequantize(
    builder: Builder, attrs: Attrs, tensor: Value, scale: Value, zero_point: Value | None = None
) -> Value:
    parameters = [_broadcast_parameter(builder, attrs, tensor, value) for value in (scale, zero_point)]
    dtype = _get_dtype_attribute(attrs, "output_dtype", scale.dtype)
    return builder.apply_op("Dequantize", tensor, *parameters, to=dtype)


def _requantize_sums(
    builder: Builder, sums: Value, scales: list[tuple[Value, int]], zero_point: Value
) -> Value:
    """Requantize `sums`. `scales` has (scale, axis of `sums`) for the two operands and for the output."""
    rank, (_, output_axis) = len(sums.shape), scales[-1]
    aligned_scales = [
        _align_to_axis(builder, builder.apply_op("Cast", scale, to="float32"), rank, axis)
        for scale, axis in scales
    ]
    scale = builder.apply_op("RequantizeScale", *aligned_scales)
    aligned_zero_point = _align_to_axis(builder, zero_point, rank, output_axis)
    return builder.apply_op("Requantize", sums, scale, aligned_zero_point, to=zero_point.dtype)


def _rewrite_quantized_matmul(builder: Builder, attrs: Attrs, *inputs: Value) -> Value:
    left, left_scale, left_zero, right, right_scale, right_zero, out_scale, out_zero = inputs
    if is_float(left.dtype) or is_float(right.dtype):
        one = builder.add_constant(1, "float32")
        sums = builder.apply_op(
            "MatMul",
            rewrite_dequantize(builder, {"axis": -2}, left, one, left_zero),
            rewrite_dequantize(builder, {"axis": -1}, right, one, right_zero),
        )
    else:
        sums = builder.apply_op("MatMulInteger", left, right, left_zero, right_zero)
    return _requantize_sums(builder, sums, [(left_scale, -2), (right_scale, -1), (out_scale, -2)], out_zero)


def _rewrite_quantized_conv(builder: Builder, attrs: Attrs, *inputs: Any) -> Value:
    tensor, input_scale, input_zero, filter, filter_scale, filter_zero, out_scale, out_zero, *bias = inputs
    producer = builder.state.producers.get(tensor)
    if producer and producer.op.quantizes and filter.is_constant and is_rolled_back("Conv", tensor):
        operands = [
            rewrite_dequantize(builder, {}, tensor, input_scale, input_zero),
            rewrite_dequantize(builder, {"axis": 0}, filter, filter_scale, filter_zero),
        ]
        if any(bias):
            bias_scale = builder.apply_op("Mul", input_scale, filter_scale)
            operands.append(rewrite_dequantize(builder, {"axis": 0}, bias[0], bias_scale))
        result = builder.apply_op("Conv", *operands, **attrs)
        return rewrite_quantize(builder, {}, result, out_scale, out_zero)
    sums = builder.apply_op("ConvInteger", tensor, filter, input_zero, filter_zero, **attrs)
    if any(bias):
        sums = builder.apply_op("Add", sums, _align_to_axis(builder, bias[0], len(tensor.shape), 1))
    return _requantize_sums(builder, sums, [(input_scale, 1), (filter_scale, 1), (out_scale, 1)], out_zero)


REWRITES: dict[str, Callable[..., Any]] = {
    **ATTENTION_REWRITES,
    "AscendAntiQuant": rewrite_anti_quant,
    "AscendDequant": rewrite_dequant,
    "CastLike": _rewrite_cast_like,
    "DeformableConv2D": rewrite_deformable_conv,
    "DequantizeLinear": rewrite_dequantize,
    "Dropout": _rewrite_dropout,
    "Einsum": rewrite_einsum,
    "QLinearConv": _rewrite_quantized_conv,
    "QLinearMatMul": _rewrite_quantized_matmul,
    "QuantizeLinear": rewrite_quantize,
    "Upsample": _rewrite_upsample,
}
