"""ONNX Runtime's fused norms and block-quantized ops. Its attention ops are rewritten by the importer."""

from math import prod
from typing import Any, ClassVar

import numpy as np

from ....data.tensors.formats import UNKNOWN, ceil_div
from ..base import (
    Attrs,
    AxisMap,
    Invalid,
    Operand,
    Operands,
    UnsupportedOpError,
    map_broadcast_axis,
    map_unchanged_axis,
    normalize_axis,
    replace_axis,
    select_outputs,
)
from ..registry import register
from ..work import KernelCall, Product, Work
from .llm_base import (
    BatchedOp,
    check_integer_dtype,
    get_float_dtype,
    matches_dim,
    pad_inputs,
    read_attributes,
)
from .llm_matmul import describe_quantized_product, unpack_bits
from .norm import RMSNormalization

MICROSOFT_DOMAIN = "com.microsoft"
_MIN_BLOCK_SIZE = 16


class SimplifiedLayerNormalization(RMSNormalization):
    """ONNX Runtime registers this op in the default domain."""

    name = "SimplifiedLayerNormalization"
    optional_outputs = True

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        return read_attributes(attrs, {"axis": -1, "epsilon": 1e-5, "stash_type": 1})

    def infer(self, attrs: Attrs, x: Operand, *parameters: Any) -> list[Operand]:
        axes = self.get_normalized_axes(attrs, x.rank)
        row = Operand((*x.shape[: axes[0]], *(1,) * len(axes)), "float32")
        return select_outputs(attrs, [*super().infer(attrs, x, *parameters), row])

    def infer_dynamic(self, attrs: Attrs, x: Operand, scale: Operand) -> list[Operand]:
        outputs = self.infer(attrs, x._replace(shape=(1,) * x.rank), scale._replace(shape=()))
        axis = self.get_normalized_axes(attrs, x.rank)[0]
        shapes = select_outputs(attrs, [x.shape, (*x.shape[:axis], *(1,) * (x.rank - axis))])
        return [output._replace(shape=shape) for output, shape in zip(outputs, shapes, strict=True)]

    def compute(self, attrs: Attrs, x: np.ndarray, scale: np.ndarray) -> Any:
        mean_square = np.square(x).mean(self.get_normalized_axes(attrs, x.ndim), keepdims=True)
        reciprocal = 1 / np.sqrt(mean_square + attrs["epsilon"])
        return select_outputs(attrs, [x * reciprocal * scale, reciprocal])


class _MicrosoftOp(BatchedOp):
    domain = MICROSOFT_DOMAIN


class SkipLayerNormalization(_MicrosoftOp):
    """Returns the norm of `x + skip + bias`, its mean, the reciprocal of its deviation, and that sum."""

    inputs = ("x", "skip", "gamma", "beta?", "bias?")
    attributes: ClassVar = {"epsilon": 1e-12}
    timed_as = "LayerNormalization"
    optional_outputs = is_centered = True
    passes = 9

    def infer(self, attrs: Attrs, x: Operand, skip: Operand, *parameters: Any) -> list[Operand]:
        if x.rank not in (2, 3):
            raise Invalid(f"its input {list(x.shape)} must have rank 2 or 3")
        is_shared = skip.rank == 3 and skip.shape[0] == 1
        skip_pattern = "LTH" if is_shared else "BTH"[-min(x.rank, max(2, skip.rank)) :]
        self.bind_dims((x, skip, *parameters), "BTH"[-x.rank :], skip_pattern, "H", "H", "H")
        result, row = Operand(x.shape, get_float_dtype(x)), Operand((*x.shape[:-1], 1), "float32")
        return select_outputs(attrs, [result, row, row, result])

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[-1]

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        negative_axis = axis - inputs[port].rank
        return map_broadcast_axis(inputs, outputs, negative_axis) if negative_axis < -1 else None

    def compute(self, attrs: Attrs, x: Any, skip: Any, gamma: Any, *optional: Any) -> Any:
        beta, bias = pad_inputs(optional, 2) if self.is_centered else (None, *pad_inputs(optional, 1))
        total = x + skip if bias is None else x + skip + bias
        mean = total.mean(-1, keepdims=True) if self.is_centered else np.zeros_like(total[..., :1])
        centered = total - mean
        reciprocal = 1 / np.sqrt(np.square(centered).mean(-1, keepdims=True) + attrs["epsilon"])
        result = centered * reciprocal * gamma
        return select_outputs(attrs, [result if beta is None else result + beta, mean, reciprocal, total])


class SkipSimplifiedLayerNormalization(SkipLayerNormalization):
    inputs = ("x", "skip", "gamma", "bias?")
    timed_as = "AddRmsNorm"
    is_centered = False
    passes = 7


def _check_block_attributes(attrs: Attrs) -> None:
    if attrs["bits"] not in (2, 4, 8):
        raise UnsupportedOpError(f"attribute 'bits' is {attrs['bits']}, expected 2, 4 or 8")
    if attrs["block_size"] < _MIN_BLOCK_SIZE or attrs["block_size"].bit_count() != 1:
        raise Invalid(f"attribute 'block_size' is {attrs['block_size']}, expected a power of 2 from 16")


class MatMulNBits(_MicrosoftOp):
    """`accuracy_level` only permits a lower precision, so `x` is never quantized."""

    inputs = ("x", "weight", "scales", "zero_points?", "group_indices?", "bias?")
    wide_inputs = ("scales",)
    attributes: ClassVar = {
        "K": int, "N": int, "block_size": int, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0,
    }  # fmt: skip
    unit = "cube"
    timed_as = "WeightQuantMatMul"
    uses_vector_unit = True

    def infer(self, attrs: Attrs, x: Operand, *parameters: Any) -> list[Operand]:
        _check_block_attributes(attrs)
        if attrs["weight_prepacked"]:
            raise UnsupportedOpError("its weight is prepacked for CUDA (weight_prepacked)")
        depth, columns, bits = attrs["K"], attrs["N"], attrs["bits"]
        if not x.rank or not matches_dim(x.shape[-1], depth):
            raise Invalid(f"the last dimension of its input {list(x.shape)} is not K={depth}")
        weight, _, zero_points, group_indices = pad_inputs(parameters, 4)
        if weight.dtype != "uint8":
            raise UnsupportedOpError(f"its weight is {weight.dtype}, expected uint8")
        check_integer_dtype("g_idx", group_indices)
        block_count = ceil_div(depth, attrs["block_size"])
        padded_depth = block_count * attrs["block_size"]
        is_packed = zero_points and zero_points.dtype == "uint8"
        sizes = (
            [columns * padded_depth * bits // 8],
            [columns * block_count],
            [columns * (ceil_div(block_count * bits, 8) if is_packed else block_count)],
            [depth, padded_depth],
            [columns],
        )
        for port, (operand, expected) in enumerate(zip(parameters, sizes, strict=False), 1):
            if operand and UNKNOWN not in operand.shape and operand.size not in expected:
                raise Invalid(
                    f"input {port} ({self.input_name(port)!r}) has {operand.size} elements, expected "
                    f"{expected[0]} for K={depth}, N={columns}, bits={bits} and {block_count} blocks a row"
                )
        return [Operand((*x.shape[:-1], columns), get_float_dtype(x))]

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, [inputs[0].rank - 1])

    def product(self, attrs: Attrs, inputs: Operands, output: Any) -> Product:
        return Product(1, prod(inputs[0].shape[:-1]), attrs["N"], attrs["K"])

    def describe_work(self, call: KernelCall) -> Work:
        return describe_quantized_product(
            call, self.product(call.attrs, call.inputs, None), call.attrs["bits"]
        )

    def compute(self, attrs: Attrs, x: np.ndarray, weight: Any, scales: Any, *optional: Any) -> np.ndarray:
        zero_points, group_indices, bias = pad_inputs(optional, 3)
        depth, columns, bits = attrs["K"], attrs["N"], attrs["bits"]
        scales = scales.reshape(columns, -1)
        if zero_points is None:
            zero_points = np.full(scales.shape, 1 << (bits - 1))
        elif zero_points.dtype == np.uint8:
            zero_points = unpack_bits(zero_points.reshape(columns, -1), bits)
        zero_points = zero_points.reshape(columns, -1).astype(scales.dtype)
        blocks = np.arange(depth) // attrs["block_size"] if group_indices is None else group_indices[:depth]
        matrix = unpack_bits(weight.reshape(columns, -1), bits)[:, :depth] - zero_points.take(blocks, 1)
        matrix *= scales.take(blocks, 1)
        return x @ matrix.T if bias is None else x @ matrix.T + bias


class GatherBlockQuantized(_MicrosoftOp):
    """uint8 data is packed along its last axis. An index that is out of range gives zeros."""

    inputs = ("data", "indices", "scales", "zero_points?")
    wide_inputs = ("scales",)
    attributes: ClassVar = {"gather_axis": 0, "quantize_axis": 1, "block_size": 128, "bits": 4}
    timed_as = "Gather"
    passes = 3

    def infer(
        self, attrs: Attrs, data: Operand, indices: Operand, scales: Operand, zero_points: Any = None
    ) -> list[Operand]:
        if data.dtype not in ("uint8", "int4", "uint4"):
            raise UnsupportedOpError(f"its data is {data.dtype}, expected uint8, int4 or uint4")
        _check_block_attributes(attrs)
        check_integer_dtype("indices", indices)
        gather_axis, axis = (
            normalize_axis(attrs[name], data.rank) for name in ("gather_axis", "quantize_axis")
        )
        if data.dtype == "uint8" and (gather_axis or axis != data.rank - 1 or not axis):
            raise UnsupportedOpError(
                "with uint8 data, gather_axis must be 0 and quantize_axis a later, last axis"
            )
        if UNKNOWN in data.shape:
            raise UnsupportedOpError("its data must have a static shape")
        packing = 8 // attrs["bits"] if data.dtype == "uint8" else 1
        shape = replace_axis(data.shape, axis, data.shape[axis] * packing)
        block_count = ceil_div(shape[axis], attrs["block_size"])
        for name, operand, size in (
            ("scales", scales, block_count),
            ("zero_points", zero_points, ceil_div(block_count, packing)),
        ):
            if operand and operand.shape != (expected := replace_axis(shape, axis, size)):
                raise Invalid(
                    f"its input {name!r} has shape {list(operand.shape)}, expected {list(expected)}"
                )
        if zero_points and zero_points.dtype != data.dtype:
            raise Invalid(f"its zero_points are {zero_points.dtype}, but its data is {data.dtype}")
        return [Operand(replace_axis(shape, gather_axis, *indices.shape), get_float_dtype(scales))]

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return AxisMap([None, axis], [attrs["gather_axis"] % inputs[0].rank + axis]) if port == 1 else None

    def bytes_read(self, inputs: Operands, output: Operand) -> list[int]:
        return [min(operand.nbytes, output.nbytes) if operand else 0 for operand in inputs]

    def describe_work(self, call: KernelCall) -> Work:
        dequantizing_class = call.op._replace(fused_passes=self.passes)
        return call.op.describe(call._replace(op=dequantizing_class, inputs=call.inputs[:2]))

    def compute(self, attrs: Attrs, data: Any, indices: Any, scales: Any, zero_points: Any = None) -> Any:
        gather_axis, axis = attrs["gather_axis"] % data.ndim, attrs["quantize_axis"] % data.ndim
        count, is_packed = data.shape[gather_axis], data.dtype == np.uint8
        is_valid = (indices.ravel() >= -count) & (indices.ravel() < count)
        rows = np.where(is_valid, indices.ravel() % count, 0)
        values = data.take(rows, gather_axis)
        values = unpack_bits(values, attrs["bits"]) if is_packed else values

        def select_blocks(parameter: np.ndarray) -> np.ndarray:
            if axis == gather_axis:
                return parameter.take(rows // attrs["block_size"], axis)
            selected = parameter.take(rows, gather_axis)
            selected = unpack_bits(selected, attrs["bits"]) if selected.dtype == np.uint8 else selected
            return selected.take(np.arange(values.shape[axis]) // attrs["block_size"], axis)

        default_zero_point = 1 << (attrs["bits"] - 1) if is_packed else 0
        zero_point = default_zero_point if zero_points is None else select_blocks(zero_points)
        result = (values.astype(scales.dtype) - zero_point) * select_blocks(scales)
        np.moveaxis(result, gather_axis, 0)[~is_valid] = 0
        return result.reshape(replace_axis(result.shape, gather_axis, *indices.shape))


register(SimplifiedLayerNormalization(), SkipLayerNormalization(), SkipSimplifiedLayerNormalization())
register(MatMulNBits(), GatherBlockQuantized())
