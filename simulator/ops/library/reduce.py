"""Reductions, scans and selections along axes."""

from collections.abc import Callable
from itertools import groupby
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL_NZ, NC1HWC0, Shape
from ..base import (
    Attrs,
    AxisMap,
    Formats,
    Invalid,
    Op,
    Operand,
    Operands,
    Pole,
    map_unchanged_axis,
    normalize_axes,
    normalize_axis,
    replace_axis,
)
from ..cost.describe import count_float32_cycles, describe_streaming, get_nonscalar_shape
from ..kernel.workload import BUFFER_BLOCK_BYTES
from ..registry import register, register_work_classes
from ..work import KernelCall, Work, find_largest, sum_bytes

LOG_SUM_EXP_PASSES = 5


def _reduce_shape(shape: tuple[int, ...], axes: tuple[int, ...], keep: int) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


def _map_kept_axis(axis: int, reduced: tuple[int, ...], keep: int) -> AxisMap | None:
    if axis in reduced:
        return None
    return AxisMap([axis], [axis if keep else axis - sum(other < axis for other in reduced)])


def resolve_reduced_axes(attrs: Attrs, rank: int, axes: np.ndarray | None) -> tuple[int, ...]:
    if axes is not None and axes.size:
        return normalize_axes(axes, rank)
    return () if attrs.get("noop_with_empty_axes") else tuple(range(rank))


class Reduce(Op):
    inputs = ("x", "axes?")
    value_inputs = ("axes",)

    def __init__(
        self, name: str, function: Callable[..., Any], *, passes: float = 1, timed_as: str = ""
    ) -> None:
        """`function` reduces the last axis."""
        self.name, self.function, self.passes, self.timed_as = name, function, passes, timed_as

    def get_reduced_axes(self, attrs: Attrs, inputs: Operands) -> tuple[int, ...]:
        axes = inputs[1] if len(inputs) > 1 else None
        return resolve_reduced_axes(attrs, inputs[0].rank, axes.value if axes else None)

    def infer(self, attrs: Attrs, *inputs: Any) -> list[Operand]:
        shape = _reduce_shape(inputs[0].shape, self.get_reduced_axes(attrs, inputs), attrs["keepdims"])
        return [Operand(shape, inputs[0].dtype)]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        if inputs[0].format == NC1HWC0 and attrs["keepdims"] and output.shape[1] == inputs[0].shape[1]:
            return Formats((NC1HWC0,), (NC1HWC0,))
        return Formats()

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return () if 0 in self.get_reduced_axes(attrs, inputs) else (0,)

    def flatten_reduced_axes(self, attrs: Attrs, x: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
        """Return `x` in the output's shape, with an extra last axis that holds each element's terms."""
        reduced_axes = resolve_reduced_axes(attrs, x.ndim, axes)
        moved = np.moveaxis(x, reduced_axes, range(x.ndim - len(reduced_axes), x.ndim))
        term_count = prod(x.shape[axis] for axis in reduced_axes)
        shape = (*_reduce_shape(x.shape, reduced_axes, attrs["keepdims"]), term_count)
        # Contiguous rows make NumPy sum pairwise, which keeps long sums accurate.
        return np.ascontiguousarray(moved, like=moved).reshape(shape)

    def compute(self, attrs: Attrs, x: np.ndarray, axes: np.ndarray | None = None) -> Any:
        return self.function(self.flatten_reduced_axes(attrs, x, axes))

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return None if port else _map_kept_axis(axis, self.get_reduced_axes(attrs, inputs), attrs["keepdims"])


class ReduceLogSum(Reduce):
    pole = Pole(lambda *_: True, "takes the logarithm of 0")
    domain_error = "it takes the logarithm of a negative value"


class SplitReduce(Reduce):
    """A sum that can be split over several cores."""

    def depth(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return inputs[0].size // max(output.size, 1)

    def partial(self, attrs: Attrs, start: int, stop: int, x: np.ndarray, axes: Any = None) -> np.ndarray:
        rows = self.flatten_reduced_axes(attrs, x, axes)
        partial_sum = rows[..., start:stop].sum(-1)
        return partial_sum / rows.shape[-1] if self.name == "ReduceMean" else partial_sum


def _reduce_extremum(rows: np.ndarray, largest: bool) -> np.ndarray:
    kind = rows.dtype.kind
    bounds = (-np.inf, np.inf) if kind == "f" else (False, True) if kind == "b" else None
    low, high = bounds or (np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max)
    return rows.max(-1, initial=low) if largest else rows.min(-1, initial=high)


def _compute_log_sum_exp(rows: np.ndarray) -> np.ndarray:
    peak = np.nan_to_num(_reduce_extremum(rows, True), nan=0, posinf=0, neginf=0)
    return np.log(np.exp(rows - np.expand_dims(peak, -1)).sum(-1)) + peak


class ArgExtreme(Op):
    passes = 3

    def __init__(self, name: str, function: Callable[..., Any], timed_as: str = "") -> None:
        self.name, self.function, self.timed_as = name, function, timed_as

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        if not x.shape[axis := normalize_axis(attrs["axis"], x.rank)]:
            raise Invalid(f"axis {attrs['axis']} of {list(x.shape)} is empty")
        return [Operand(_reduce_shape(x.shape, (axis,), attrs["keepdims"]), "int64")]

    def compute(self, attrs: Attrs, x: np.ndarray) -> Any:
        axis, keep = attrs["axis"], bool(attrs["keepdims"])
        if attrs.get("select_last_index"):
            return x.shape[axis] - 1 - self.function(np.flip(x, axis), axis, keepdims=keep)
        return self.function(x, axis, keepdims=keep)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return _map_kept_axis(axis, (normalize_axis(attrs["axis"], inputs[0].rank),), attrs["keepdims"])


class TopK(Op):
    name = "TopK"
    inputs = ("x", "k")
    value_inputs = ("k",)
    exact = True
    passes = 24

    def infer(self, attrs: Attrs, x: Operand, k: Operand) -> list[Operand]:
        if k.size != 1:
            raise Invalid(f"k has {k.size} elements")
        axis, count = normalize_axis(attrs["axis"], x.rank), int(k.value.item())
        if not 0 <= count <= x.shape[axis]:
            raise Invalid(f"k is {count}, but the axis has {x.shape[axis]} elements")
        shape = replace_axis(x.shape, axis, count)
        return [Operand(shape, x.dtype), Operand(shape, "int64")]

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[attrs["axis"]]

    def compute(self, attrs: Attrs, x: np.ndarray, k: np.ndarray) -> Any:
        axis = attrs["axis"]
        # Ties go to the lower index. Inverting integers, unlike negating them, cannot overflow.
        keys = (-x if x.dtype.kind == "f" else ~x) if attrs.get("largest", 1) else x
        indices = np.argsort(keys, axis, kind="stable").take(np.arange(k.item()), axis)
        return np.take_along_axis(x, indices, axis), indices

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, [normalize_axis(attrs["axis"], inputs[0].rank)])


class Cumulative(Op):
    inputs = ("x", "axis")
    tiling_inputs = ("axis",)
    passes = 8

    def __init__(self, name: str, function: np.ufunc, timed_as: str = "") -> None:
        self.name, self.function, self.timed_as = name, function, timed_as

    def infer(self, attrs: Attrs, x: Operand, axis: Operand) -> list[Operand]:
        return [Operand(x.shape, x.dtype)]

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.shape[normalize_axis(int(inputs[1].value.item()), output.rank)]

    def compute(self, attrs: Attrs, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
        scan_axis, order = normalize_axis(int(axis.item()), x.ndim), -1 if attrs["reverse"] else 1
        sums = self.function.accumulate(np.moveaxis(x, scan_axis, 0)[::order], 0)
        if attrs["exclusive"]:
            sums = np.concatenate([np.full_like(sums[:1], self.function.identity), sums[:-1]])
        return np.moveaxis(sums[::order], 0, scan_axis)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        if inputs[1].data is None:
            return None
        scan_axis = normalize_axis(int(inputs[1].value.item()), inputs[0].rank)
        return map_unchanged_axis(outputs, port, axis, [scan_axis])


def _infer_reduced_mask(call: KernelCall, shape: Shape) -> list[bool]:
    """Return whether each axis of `shape` is reduced: from the attributes, or else from the output shape."""
    axes = call.attrs.get("axes", call.attrs.get("axis", call.attrs.get("dim")))
    format = call.inputs[0].format
    if isinstance(axes, int | list | tuple) and axes != [] and format not in (NC1HWC0, FRACTAL_NZ):
        reduced_axes = {axis % len(shape) for axis in ([axes] if isinstance(axes, int) else axes)}
        return [axis in reduced_axes for axis in range(len(shape))]
    output_shape = call.outputs[0].shape if call.outputs else ()
    if len(output_shape) == len(shape):
        return [dim != output_dim for dim, output_dim in zip(shape, output_shape, strict=True)]
    if format == FRACTAL_NZ and len(shape) == 4 and prod(output_shape) > 1:
        return [False, True, True, False]
    unmatched_dims, mask = [dim for dim in output_shape if dim > 1], []
    for dim in shape:
        mask.append(not unmatched_dims or dim != unmatched_dims[0])
        if not mask[-1]:
            del unmatched_dims[0]
    return mask


def describe_reduction(call: KernelCall) -> Work:
    main = find_largest(call.inputs)
    shape = get_nonscalar_shape(main)
    axes = [axis for axis in zip(_infer_reduced_mask(call, shape), shape, strict=True) if axis[1] > 1]
    # Adjacent axes that are all reduced or all kept form one span. The innermost span comes first.
    spans = [prod([dim for _, dim in group]) for _, group in groupby(reversed(axes), itemgetter(0))]
    reduces_innermost = bool(axes) and axes[-1][0]
    kept_size = prod([dim for is_reduced, dim in axes if not is_reduced])
    inner, middle, *_ = *spans, 1, 1
    # The rows of a reduced outer axis are contiguous, so one instruction adds many of them.
    run_length = inner if reduces_innermost or inner * main.width % BUFFER_BLOCK_BYTES else inner * middle
    order = call.attrs.get("p")
    order = min(abs(order), 1e9) if isinstance(order, int | float) else 0
    work = describe_streaming(
        call,
        main,
        main.size,
        run_length,
        written=sum_bytes(call.outputs) or kept_size * main.width,
        features=(reduces_innermost, inner, middle, len(spans), kept_size, order),
    )
    return work._replace(vector=count_float32_cycles(call, main)) if call.op.name.startswith("BN") else work


def describe_sort(call: KernelCall) -> Work:
    main = call.inputs[0]
    row_length = get_nonscalar_shape(main)[-1]
    kept_length = call.outputs[0].size / main.size * row_length if call.outputs else row_length
    row_count = main.size / row_length
    features = (row_length, kept_length, kept_length / row_length, row_count)
    return describe_streaming(call, main, main.size, row_length, rows=row_count, features=features)


register(
    SplitReduce("ReduceSum", lambda rows: rows.sum(-1)),
    SplitReduce("ReduceMean", lambda rows: rows.sum(-1) / max(rows.shape[-1], 1)),
    Reduce("ReduceMax", lambda rows: _reduce_extremum(rows, largest=True)),
    Reduce("ReduceMin", lambda rows: _reduce_extremum(rows, largest=False), timed_as="ReduceMax"),
    Reduce("ReduceProd", lambda rows: rows.prod(-1), timed_as="ReduceSum"),
    Reduce("ReduceL1", lambda rows: np.abs(rows).sum(-1), passes=2, timed_as="LpNorm"),
    Reduce("ReduceL2", lambda rows: np.sqrt(np.square(rows).sum(-1)), passes=2, timed_as="LpNorm"),
    Reduce("ReduceSumSquare", lambda rows: np.square(rows).sum(-1), passes=2, timed_as="SquareSum"),
    ReduceLogSum("ReduceLogSum", lambda rows: np.log(rows.sum(-1)), timed_as="ReduceSum"),
    Reduce("ReduceLogSumExp", _compute_log_sum_exp, passes=LOG_SUM_EXP_PASSES),
    ArgExtreme("ArgMax", np.argmax),
    ArgExtreme("ArgMin", np.argmin, timed_as="ArgMax"),
    TopK(),
    Cumulative("CumSum", np.add),
    Cumulative("CumProd", np.multiply, timed_as="CumSum"),
)
register_work_classes(
    "reduce", describe_reduction, ReduceSum=4, ReduceMean=4, ReduceMax=4, SquareSum=4, LpNorm=5, ArgMax=7,
    ReduceLogSumExp=LOG_SUM_EXP_PASSES, CumSum=Cumulative.passes, ReduceStd=4, L2Loss=7, MseLoss=4,
    BinaryCrossEntropy=60, NLLLoss=1, BNTrainingReduce=3, BNTrainingUpdateGrad=4,
    LayerNormBetaGammaBackprop=3,
)  # fmt: skip
register_work_classes("sort", describe_sort, TopK=TopK.passes, Sort=32, TopKTopPSample=24)
