"""The vector kernels of a decoder layer: fused norms, rotary embedding, SwiGLU and quantization by token."""

from typing import Any, ClassVar

import numpy as np

from ....data.tensors.formats import Shape
from ..base import Attrs, Invalid, Operand, Operands
from ..registry import load_work_classes, register
from ..work import KernelCall, Work
from .llm_base import LlmOp, get_float_dtype, pad_inputs

_INT8_MAX = 127


def normalize_rms(x: np.ndarray, gamma: np.ndarray, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * gamma


def apply_silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def rotate_pairs(x: np.ndarray, cos: Any, sin: Any, interleaved: int, offset: int = 0) -> np.ndarray:
    """Rotate the pairs of the last axis from `offset` on. `cos` and `sin` have one element for each pair."""
    middle, end = offset + cos.shape[-1], offset + 2 * cos.shape[-1]
    first = slice(offset, end, 2) if interleaved else slice(offset, middle)
    second = slice(offset + 1, end, 2) if interleaved else slice(middle, end)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def check_rotary_size(pair_count: int, head_size: int, offset: int = 0) -> None:
    if offset + 2 * pair_count > head_size:
        raise Invalid(f"it rotates {2 * pair_count} elements from {offset}, but a head has {head_size}")


def quantize_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` as symmetric int8, and the scale of each row."""
    scale = np.abs(x).max(-1, keepdims=True) / _INT8_MAX
    return np.rint(x / np.where(scale, scale, 1)).astype(np.int8), scale[..., 0]


def _infer_quantized_rows(shape: Shape) -> list[Operand]:
    return [Operand(shape, "int8"), Operand(shape[:-1], "float32")]


class _RowKernel(LlmOp):
    """A vector kernel that computes each row of its first output on one core."""

    quantized_class = ""  # its work class with the attribute `quantize`

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[-1]

    def describe_work(self, call: KernelCall) -> Work:
        if call.attrs.get("quantize"):
            call = call.with_class(load_work_classes()[self.quantized_class])
        return call.op.describe(call)


class AddRmsNorm(_RowKernel):
    """The RMS norm of `x + residual`, and that sum. With `quantize`, the norm is int8, with a scale."""

    inputs = ("x", "residual", "gamma")
    attributes: ClassVar = {"epsilon": 1e-6, "quantize": 0}
    timed_as, quantized_class = "AddRmsNorm", "AddRmsNormQuant"
    wide_outputs = (2,)
    passes = 7

    def infer(self, attrs: Attrs, x: Operand, *others: Operand) -> list[Operand]:
        self.bind_dims((x, *others), "TH", "TH", "H")
        total = Operand(x.shape, get_float_dtype(x))
        result, *scale = _infer_quantized_rows(x.shape) if attrs["quantize"] else [total]
        return [result, total, *scale]

    def compute(self, attrs: Attrs, x: np.ndarray, residual: np.ndarray, gamma: np.ndarray) -> Any:
        total = x + residual
        normalized = normalize_rms(total, gamma, attrs["epsilon"])
        result, *scale = quantize_rows(normalized) if attrs["quantize"] else [normalized]
        return [result, total, *scale]


class SwiGlu(_RowKernel):
    """SiLU of the first half of each row, times the second half."""

    attributes: ClassVar = {"quantize": 0}
    timed_as, quantized_class = "SwiGlu", "DequantSwigluQuant"
    wide_outputs = (1,)
    passes = 4

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        dims, dtype = self.bind_dims((x,), "TN"), get_float_dtype(x)
        if dims["N"] % 2:
            raise Invalid(f"the last dimension of {list(x.shape)} is not even")
        shape = (dims["T"], dims["N"] // 2)
        return _infer_quantized_rows(shape) if attrs["quantize"] else [Operand(shape, dtype)]

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[-1] if attrs["quantize"] else 1

    def compute(self, attrs: Attrs, x: np.ndarray) -> Any:
        gate, up = np.split(x, 2, -1)
        result = apply_silu(gate) * up
        return quantize_rows(result) if attrs["quantize"] else result


class DynamicQuant(_RowKernel):
    timed_as = "DynamicQuant"
    wide_outputs = (1,)
    passes = 5

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        self.bind_dims((x,), "TK")
        get_float_dtype(x)
        return _infer_quantized_rows(x.shape)

    def compute(self, attrs: Attrs, x: np.ndarray) -> Any:
        return quantize_rows(x)


class RotaryPositionEmbedding(_RowKernel):
    inputs = ("x", "cos", "sin")
    attributes: ClassVar = {"interleaved": 0, "offset": 0}
    timed_as = "RotaryPositionEmbedding"
    passes = 3

    def infer(self, attrs: Attrs, x: Operand, *tables: Operand) -> list[Operand]:
        dims = self.bind_dims((x, *tables), "THD", "TP", "TP")
        check_rotary_size(dims["P"], dims["D"], attrs["offset"])
        return [Operand(x.shape, get_float_dtype(x))]

    def compute(self, attrs: Attrs, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        return rotate_pairs(x, cos[:, None], sin[:, None], attrs["interleaved"], attrs["offset"])


class SplitQkvRmsNormRope(_RowKernel):
    """Splits a fused projection into heads, normalizes each query and key head, and rotates them."""

    inputs = ("qkv", "cos", "sin", "query_gamma?", "key_gamma?")
    attributes: ClassVar = {"num_heads": int, "num_kv_heads": int, "epsilon": 1e-6, "interleaved": 0}
    timed_as = "KvRmsNormRopeCache"
    passes = 9

    def infer(self, attrs: Attrs, qkv: Operand, *others: Any) -> list[Operand]:
        dims = self.bind_dims((qkv, *others), "TN", "TP", "TP", "D", "D")
        head_counts = (attrs["num_heads"], attrs["num_kv_heads"], attrs["num_kv_heads"])
        head_size = dims.get("D", dims["N"] // sum(head_counts))
        if head_size * sum(head_counts) != dims["N"]:
            raise Invalid(f"qkv {list(qkv.shape)} does not hold {sum(head_counts)} heads of size {head_size}")
        check_rotary_size(dims["P"], head_size)
        return [Operand((dims["T"], count, head_size), get_float_dtype(qkv)) for count in head_counts]

    def compute(self, attrs: Attrs, qkv: np.ndarray, cos: Any, sin: Any, *gammas: Any) -> Any:
        heads, kv_heads = attrs["num_heads"], attrs["num_kv_heads"]
        parts = np.split(qkv.reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, heads + kv_heads], 1)
        for index, gamma in enumerate(pad_inputs(gammas, 2)):
            part = parts[index] if gamma is None else normalize_rms(parts[index], gamma, attrs["epsilon"])
            parts[index] = rotate_pairs(part, cos[:, None], sin[:, None], attrs["interleaved"])
        return parts


register(AddRmsNorm(), SwiGlu(), DynamicQuant(), RotaryPositionEmbedding(), SplitQkvRmsNormRope())
