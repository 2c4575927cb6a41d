"""Matrix products with quantized weights, and by head. A weight is [N, K]: output channels, then inputs."""

from typing import Any, ClassVar

import numpy as np

from ....data.tensors.formats import ND
from ..base import Attrs, Formats, Invalid, Operand, Operands
from ..registry import register
from ..work import KernelCall, Product, StoredTensor, Work, make_stored_tensor, sum_bytes
from .llm_base import DOMAIN, LlmOp, get_float_dtype
from .matmul import MatMul, describe_matmul

_WEIGHT_DTYPES = {8: "int8", 4: "uint8"}  # by the attribute `bits`
_RESULT_DTYPES = ("float32", "float16", "bfloat16")
_INT4_OFFSET = 8


def unpack_bits(data: np.ndarray, bits: int) -> np.ndarray:
    """Return the unsigned fields of `bits` bits along the last axis of `data`, least significant first."""
    fields = [(data >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*data.shape[:-1], -1)


def dequantize_weight(weight: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    """`weight` is [N, K], or has two 4-bit values in each uint8. `scale` is [N] or [N, groups]."""
    if scale is None:
        return weight
    if weight.dtype == np.uint8:
        weight = unpack_bits(weight, 4).view(np.int8) - _INT4_OFFSET
    scale = scale.reshape(len(weight), -1, 1)
    return (weight.reshape(*scale.shape[:2], -1) * scale).reshape(weight.shape)


def check_weight(weight: Operand, scale: Operand | None, depth: int, bits: int = 8) -> None:
    """Raise unless `weight` and `scale` describe rows of `depth` values. A float weight has no scale."""
    if bits not in _WEIGHT_DTYPES:
        raise Invalid(f"attribute 'bits' is {bits}, expected 4 or 8")
    if weight.dtype != (expected := _WEIGHT_DTYPES[bits] if scale else get_float_dtype(weight)):
        raise Invalid(f"its weight is {weight.dtype}, expected {expected} with a scale and bits={bits}")
    if weight.shape[-1] * (8 // bits if scale else 1) != depth:
        raise Invalid(f"its weight {list(weight.shape)} with bits={bits} does not have {depth} values a row")
    rows = weight.shape[:-1]
    if scale and scale.shape != rows and (scale.shape[:-1] != rows or depth % max(1, scale.shape[-1])):
        raise Invalid(
            f"its weight scale has shape {list(scale.shape)}, expected {list(rows)}, "
            f"with an optional last dimension that divides {depth}"
        )


def get_result_dtype(attrs: Attrs) -> str:
    if attrs["dtype"] not in _RESULT_DTYPES:
        raise Invalid(f"attribute 'dtype' is {attrs['dtype']!r}, expected {' or '.join(_RESULT_DTYPES)}")
    return attrs["dtype"]


def describe_quantized_product(call: KernelCall, product: Product, bits: int) -> Work:
    """Return the work of the vendor's kernel for a weight of `bits` bits, whatever its packing."""
    operands: tuple[StoredTensor, ...] = (
        make_stored_tensor((product.m, product.k), call.inputs[0].dtype),
        make_stored_tensor((product.k, product.n), "int4" if bits < 8 else "int8"),
    )
    work = describe_matmul(call._replace(inputs=operands, outputs=(), attrs={}))
    return work._replace(read=sum_bytes(call.inputs), written=sum_bytes(call.outputs))


class _QuantizedMatMul(LlmOp):
    unit = "cube"
    wide_inputs = ("weight_scale", "x_scale")
    uses_vector_unit = True

    def product(self, attrs: Attrs, inputs: Operands, output: Any) -> Product:
        return Product(1, output.shape[0], output.shape[1], inputs[0].shape[1])

    def describe_work(self, call: KernelCall) -> Work:
        product = self.product(call.attrs, call.inputs, call.outputs[0])
        return describe_quantized_product(call, product, call.attrs["bits"])


class QuantBatchMatmul(_QuantizedMatMul):
    """W8A8 and W4A8: int8 rows with one scale each."""

    inputs = ("x", "weight", "weight_scale", "x_scale", "bias?")
    attributes: ClassVar = {"dtype": str, "bits": 8}
    timed_as = "QuantMatMul"

    def infer(self, attrs: Attrs, x: Operand, weight: Operand, scale: Operand, *others: Any) -> list[Operand]:
        dims = self.bind_dims((x, weight, scale, *others), "TK", "NP", "", "T", "N")
        check_weight(weight, scale, dims["K"], attrs["bits"])
        if x.dtype != "int8":
            raise Invalid(f"its input 'x' is {x.dtype}, expected int8")
        return [Operand((dims["T"], dims["N"]), get_result_dtype(attrs))]

    def compute(self, attrs: Attrs, x: Any, weight: Any, scale: Any, x_scale: Any, bias: Any = None) -> Any:
        result = (x * x_scale[:, None]) @ dequantize_weight(weight, scale).T
        return result if bias is None else result + bias


class WeightQuantBatchMatmul(_QuantizedMatMul):
    """W4A16 and W8A16: the vector unit converts the weight to the dtype of `x`."""

    inputs = ("x", "weight", "weight_scale", "bias?")
    attributes: ClassVar = {"bits": 8}
    timed_as = "WeightQuantMatMul"

    def infer(self, attrs: Attrs, x: Operand, weight: Operand, scale: Operand, *bias: Any) -> list[Operand]:
        dims = self.bind_dims((x, weight, scale, *bias), "TK", "NP", "", "N")
        check_weight(weight, scale, dims["K"], attrs["bits"])
        return [Operand((dims["T"], dims["N"]), get_float_dtype(x))]

    def compute(self, attrs: Attrs, x: Any, weight: Any, scale: Any, bias: Any = None) -> Any:
        result = x @ dequantize_weight(weight, scale).T
        return result if bias is None else result + bias


class TransposeBatchMatMul(LlmOp):
    """One product for each head, on tokens that stay the outer axis."""

    inputs = ("x", "weight")
    unit = "cube"
    timed_as = "BatchMatMul"

    def infer(self, attrs: Attrs, x: Operand, weight: Operand) -> list[Operand]:
        dims = self.bind_dims((x, weight), "THK", "HNK")
        return [Operand((dims["T"], dims["H"], dims["N"]), get_float_dtype(x))]

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        heads, columns, depth = inputs[1].shape
        return Product(heads, inputs[0].shape[0], columns, depth)

    def describe_work(self, call: KernelCall) -> Work:
        x, *others = call.inputs
        tokens, heads, depth = x.shape
        return describe_matmul(call._replace(inputs=(x._replace(shape=(heads, tokens, depth)), *others)))

    def compute(self, attrs: Attrs, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return multiply_by_head(x, weight)


class TiedMatMul(MatMul):
    """Its weight is also an embedding table, so it stays row-major if the cube reads that format."""

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        return super().formats(attrs, [inputs[0], inputs[1]._replace(format=ND)], output, cube_reads_nd)


def multiply_by_head(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return [tokens, heads, N] for `x` [tokens, heads, K] and `weight` [heads, N, K]."""
    return (x.swapaxes(0, 1) @ weight.swapaxes(1, 2)).swapaxes(0, 1)


register(QuantBatchMatmul(), WeightQuantBatchMatmul(), TransposeBatchMatMul())
register(TiedMatMul(f"{DOMAIN}.TiedMatMul", timed_as="MatMul"))
