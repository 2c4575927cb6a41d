"""The kernels of a mixture of experts: gating, routing, the grouped product and the weighted sum."""

from typing import Any, ClassVar

import numpy as np

from ..base import Attrs, Invalid, InvalidDataError, Operand, Operands
from ..cost.describe import describe_streaming
from ..registry import register
from ..work import KernelCall, Product, Work, make_stored_tensor, sum_bytes
from .experts import describe_experts
from .llm_attention import compute_softmax
from .llm_base import LlmOp, check_integer_dtype, get_float_dtype
from .llm_matmul import check_weight, dequantize_weight, get_result_dtype

_SCORING_FUNCTIONS = {"softmax": compute_softmax, "sigmoid": lambda logits: 1 / (1 + np.exp(-logits))}


def _select_largest(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, stable=True)[:, :count]


class MoeGatingTopK(LlmOp):
    """Selects `top_k` experts from the best `top_group_count` groups. `bias` affects only the selection."""

    inputs = ("logits", "bias?")
    wide_inputs = ("bias",)
    attributes: ClassVar = {
        "top_k": int, "scoring": "softmax", "normalize": 0, "scale": 1.0, "group_count": 1,
        "top_group_count": 1,
    }  # fmt: skip
    timed_as = "Softmax"
    passes = 16

    def infer(self, attrs: Attrs, logits: Operand, *bias: Any) -> list[Operand]:
        dims = self.bind_dims((logits, *bias), "TE", "E")
        if attrs["scoring"] not in _SCORING_FUNCTIONS:
            raise Invalid(f"attribute 'scoring' is {attrs['scoring']!r}, expected 'softmax' or 'sigmoid'")
        top_k, group_count, top_group_count = attrs["top_k"], attrs["group_count"], attrs["top_group_count"]
        group_size, remainder = divmod(dims["E"], group_count)
        if remainder or top_group_count > group_count or top_k > top_group_count * group_size:
            raise Invalid(
                f"top_k={top_k} experts cannot be selected from top_group_count={top_group_count} of "
                f"group_count={group_count} equal groups of {dims['E']} experts"
            )
        return [Operand((dims["T"], top_k), dtype) for dtype in (get_float_dtype(logits), "int32")]

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return attrs["top_k"]

    def compute(self, attrs: Attrs, logits: np.ndarray, bias: Any = None) -> Any:
        scores = _SCORING_FUNCTIONS[attrs["scoring"]](logits)
        groups = (scores if bias is None else scores + bias).reshape(len(scores), attrs["group_count"], -1)
        group_scores = groups.max(-1) if bias is None else np.sort(groups)[..., -2:].sum(-1)
        is_selected = np.zeros(group_scores.shape, bool)
        np.put_along_axis(is_selected, _select_largest(group_scores, attrs["top_group_count"]), True, 1)
        candidates = np.where(is_selected[..., None], groups, -np.inf).reshape(scores.shape)
        indices = _select_largest(candidates, attrs["top_k"])
        weights = np.take_along_axis(scores, indices, 1)
        if attrs["normalize"]:
            weights /= np.maximum(weights.sum(-1, keepdims=True), np.finfo(weights.dtype).tiny)
        return [weights * attrs["scale"], indices.astype(np.int32)]


def _count_local_experts(attrs: Attrs) -> int:
    return attrs["local_expert_count"] or attrs["expert_count"]


class MoeInitRouting(LlmOp):
    """Copies each token once for each local expert that it selects, sorted by expert. Other rows are zero."""

    inputs = ("x", "indices")
    attributes: ClassVar = {
        "expert_count": int,
        "first_expert": 0,
        "local_expert_count": 0,
        "row_capacity": 0,
    }
    timed_as = "MoeRouting"
    exact = only_moves = True

    def infer(self, attrs: Attrs, x: Operand, indices: Operand) -> list[Operand]:
        dims, local_count = self.bind_dims((x, indices), "TH", "TK"), _count_local_experts(attrs)
        check_integer_dtype("indices", indices)
        if attrs["first_expert"] + local_count > attrs["expert_count"]:
            raise Invalid(
                f"{local_count} local experts from first_expert={attrs['first_expert']} "
                f"exceed expert_count={attrs['expert_count']}"
            )
        return [
            Operand((self._count_rows(attrs, indices), dims["H"]), x.dtype),
            Operand(indices.shape, "int32"),
            Operand((local_count,), "int32"),
        ]

    def _count_rows(self, attrs: Attrs, indices: Any) -> int:
        token_count, top_k = indices.shape
        return attrs["row_capacity"] or token_count * min(top_k, _count_local_experts(attrs))

    def describe_work(self, call: KernelCall) -> Work:
        """Only the rows of local experts are moved."""
        x, indices = call.inputs
        row_count = max(
            1, round(indices.size * _count_local_experts(call.attrs) / call.attrs["expert_count"])
        )
        rows = make_stored_tensor((row_count, x.shape[1]), x.dtype)
        return call.op.describe(call._replace(outputs=(rows, *call.outputs[1:])))

    def compute(self, attrs: Attrs, x: np.ndarray, indices: np.ndarray) -> Any:
        if indices.min() < 0 or indices.max() >= attrs["expert_count"]:
            raise InvalidDataError(f"its indices must be from 0 to {attrs['expert_count'] - 1}")
        experts, local_count = indices.ravel() - attrs["first_expert"], _count_local_experts(attrs)
        local = np.flatnonzero((experts >= 0) & (experts < local_count))
        order = local[np.argsort(experts[local], stable=True)]
        rows = np.zeros((self._count_rows(attrs, indices), x.shape[1]), x.dtype)
        if len(order) > len(rows):
            raise InvalidDataError(f"{len(order)} rows are routed, which exceeds row_capacity={len(rows)}")
        rows[: len(order)] = x[order // indices.shape[1]]
        row_indices = np.full(indices.size, -1, np.int32)
        row_indices[order] = np.arange(len(order))
        group_sizes = np.bincount(experts[local], minlength=local_count).astype(np.int32)
        return [rows, row_indices.reshape(indices.shape), group_sizes]


def _estimate_routing(attrs: Attrs, local_count: int) -> tuple[float, float]:
    """Return the expected numbers of rows and of local experts with a row, under uniform routing."""
    probability, token_count = attrs["top_k"] / attrs["expert_count"], attrs["token_count"]
    return token_count * probability * local_count, local_count * (1 - (1 - probability) ** token_count)


class GroupedMatmul(LlmOp):
    """Multiplies each group of consecutive rows by its expert's weight. The remaining rows are zero."""

    inputs = ("rows", "weight", "group_sizes", "weight_scale?", "x_scale?")
    wide_inputs = ("weight_scale", "x_scale")
    attributes: ClassVar = {"token_count": int, "top_k": int, "expert_count": int, "bits": 8, "dtype": ""}
    unit = "cube"
    timed_as = "GroupedMatmul"
    uses_vector_unit = True
    fuses_vector_steps = False

    def infer(
        self,
        attrs: Attrs,
        rows: Operand,
        weight: Operand,
        sizes: Operand,
        scale: Any = None,
        x_scale: Any = None,
    ) -> list[Operand]:
        dims = self.bind_dims((rows, weight, sizes, scale, x_scale), "MK", "LNP", "L", "", "M")
        check_weight(weight, scale, dims["K"], attrs["bits"])
        check_integer_dtype("group_sizes", sizes)
        if max(attrs["top_k"], dims["L"]) > attrs["expert_count"]:
            raise Invalid(
                f"expert_count={attrs['expert_count']} is less than top_k, or than its {dims['L']} weights"
            )
        if (rows.dtype == "int8") != bool(x_scale):
            raise Invalid(f"its rows are {rows.dtype}, and 'x_scale' is required exactly if they are int8")
        dtype = get_result_dtype(attrs) if x_scale else get_float_dtype(rows)
        return [Operand((dims["M"], dims["N"]), dtype)]

    def product(self, attrs: Attrs, inputs: Operands, output: Any) -> Product:
        row_count, active_count = _estimate_routing(attrs, inputs[1].shape[0])
        batch = max(1, round(active_count))
        return Product(batch, max(1, round(row_count / batch)), output.shape[1], inputs[0].shape[1])

    def describe_work(self, call: KernelCall) -> Work:
        """Only the weights of the experts that receive a row are read. At least one is, on some rank."""
        (rows, weight, _, *scales), output = call.inputs, call.outputs[0]
        local_count, product = weight.shape[0], self.product(call.attrs, call.inputs, output)
        row_count = product.batch * product.m
        active_fraction = max(1, _estimate_routing(call.attrs, local_count)[1]) / local_count
        used_rows = make_stored_tensor((row_count, product.k), rows.dtype)
        weights = weight._replace(shape=(local_count, product.k, product.n))
        work = describe_experts(call._replace(inputs=(used_rows, weights), outputs=()))
        return work._replace(
            read=used_rows.nbytes + active_fraction * sum_bytes((weight, *scales[:1])),
            written=row_count * product.n * output.width,
        )

    def compute(
        self, attrs: Attrs, rows: Any, weight: Any, sizes: Any, scale: Any = None, x_scale: Any = None
    ) -> Any:
        if sizes.min() < 0 or sizes.sum() > len(rows):
            raise InvalidDataError(f"its group_sizes must not be negative, or exceed {len(rows)} in total")
        rows = rows if x_scale is None else rows * x_scale[:, None]
        result, ends = np.zeros((len(rows), weight.shape[1]), rows.dtype), sizes.cumsum()
        for expert in np.flatnonzero(sizes):
            group = slice(ends[expert] - sizes[expert], ends[expert])
            matrix = dequantize_weight(weight[expert], None if scale is None else scale[expert])
            result[group] = rows[group] @ matrix.T
        return result


class MoeFinalizeRouting(LlmOp):
    """The weighted sum of each token's rows. The row index -1 marks an expert on another rank."""

    inputs = ("rows", "row_indices", "weights")
    timed_as = "MoeFinalizeRouting"
    passes = 2

    def infer(self, attrs: Attrs, rows: Operand, indices: Operand, weights: Operand) -> list[Operand]:
        dims = self.bind_dims((rows, indices, weights), "MH", "TK", "TK")
        check_integer_dtype("row_indices", indices)
        return [Operand((dims["T"], dims["H"]), get_float_dtype(rows))]

    def describe_work(self, call: KernelCall) -> Work:
        return describe_streaming(call, call.inputs[0], call.inputs[0].size)

    def compute(self, attrs: Attrs, rows: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> Any:
        if indices.min() < -1 or indices.max() >= len(rows):
            raise InvalidDataError(f"its row_indices must be from -1 to {len(rows) - 1}")
        terms = (
            np.where(index[:, None] < 0, 0, rows[index] * weight[:, None])
            for index, weight in zip(indices.T, weights.T, strict=True)
        )
        return sum(terms)


register(MoeGatingTopK(), MoeInitRouting(), GroupedMatmul(), MoeFinalizeRouting())
