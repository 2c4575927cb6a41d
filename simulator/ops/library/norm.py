"""Ops that rescale each element by statistics of its row, its channel or adjacent channels."""

from math import prod
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL, FRACTAL_NZ, NC1HWC0
from ..base import (
    USED_OUTPUTS_ATTRIBUTE,
    Attrs,
    AxisMap,
    Formats,
    Invalid,
    Op,
    Operand,
    Operands,
    broadcast_shapes,
    map_broadcast_axis,
    normalize_axes,
    normalize_axis,
    select_outputs,
)
from ..cost.describe import count_float32_cycles, describe_streaming, get_nonscalar_shape
from ..registry import register, register_work_classes
from ..work import KernelCall, Work, find_largest
from .casts import get_dtype_name


class _Normalization(Op):
    def infer(self, attrs: Attrs, x: Operand, *parameters: Operand | None) -> list[Operand]:
        return [Operand(x.shape, x.dtype)]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        blocked = inputs[0].format == NC1HWC0 and USED_OUTPUTS_ATTRIBUTE not in attrs
        return Formats((NC1HWC0,), (NC1HWC0,)) if blocked else Formats()

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return (0,)


class _RowNormalization(_Normalization):
    def get_normalized_axes(self, attrs: Attrs, rank: int) -> tuple[int, ...]:
        return tuple(range(normalize_axis(attrs["axis"], rank), rank))

    def infer(self, attrs: Attrs, x: Operand, *parameters: Operand | None) -> list[Operand]:
        self.get_normalized_axes(attrs, x.rank)
        if broadcast_shapes(x.shape, *(parameter.shape for parameter in parameters if parameter)) != x.shape:
            raise Invalid(f"scale or bias does not broadcast to {list(x.shape)}")
        return [Operand(x.shape, x.dtype)]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        if (
            inputs[0].format == FRACTAL_NZ
            and USED_OUTPUTS_ATTRIBUTE not in attrs
            and len(self.get_normalized_axes(attrs, output.rank)) == 1
        ):
            return Formats((FRACTAL_NZ,), (FRACTAL_NZ,))
        return Formats()

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        shares_parameters = all(not parameter or parameter.rank < output.rank for parameter in inputs[1:])
        return (0,) if shares_parameters and 0 not in self.get_normalized_axes(attrs, output.rank) else ()

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return prod(output.shape[axis] for axis in self.get_normalized_axes(attrs, output.rank))

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        negative_axis, rank = axis - inputs[port].rank, inputs[0].rank
        if rank + negative_axis in self.get_normalized_axes(attrs, rank):
            return None
        return map_broadcast_axis(inputs, outputs, negative_axis)


class Softmax(_RowNormalization):
    passes = 7

    def __init__(self, name: str, ignores_masked_scores: bool = False) -> None:
        self.name, self.ignores_masked_scores = name, ignores_masked_scores

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        # Before version 13 the input is flattened to a matrix at the axis.
        return {**attrs, "flatten": int(version < 13)}

    def get_normalized_axes(self, attrs: Attrs, rank: int) -> tuple[int, ...]:
        return super().get_normalized_axes(attrs, rank)[: None if attrs["flatten"] else 1]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        if inputs[0].format == NC1HWC0 and self.get_normalized_axes(attrs, output.rank) == (1,):
            return Formats((NC1HWC0,), (NC1HWC0,))
        return super().formats(attrs, inputs, output, cube_reads_nd)

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        axes = self.get_normalized_axes(attrs, x.ndim)
        shifted = x - x.max(axes, keepdims=True)
        powers = np.exp(shifted)
        if self.name == "Softmax":
            return np.divide(powers, powers.sum(axes, keepdims=True), out=powers)
        # The largest term is exactly 1. Omitting it from the sum keeps a small remainder accurate.
        largest = shifted == 0
        ties = largest.sum(axes, x.dtype, keepdims=True) - 1
        return shifted - np.log1p((powers - largest).sum(axes, keepdims=True) + ties)


class Hardmax(Softmax):
    timed_as = "Softmax"
    exact = True

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        axes = self.get_normalized_axes(attrs, x.ndim)
        rows = x.reshape(prod(x.shape[: axes[0]]), -1, prod(x.shape[axes[-1] + 1 :]))
        first = np.arange(rows.shape[1])[:, None] == rows.argmax(1, keepdims=True)
        return first.astype(x.dtype).reshape(x.shape)


def compute_lp_norm(x: np.ndarray, p: float, axes: tuple[int, ...]) -> np.ndarray:
    """Computed in float64, so that the powers of float32 values cannot overflow."""
    return (np.abs(x, dtype=np.float64) ** p).sum(axes, keepdims=True) ** (1 / p)


class LpNormalization(_RowNormalization):
    name = "LpNormalization"
    timed_as = "LayerNormalization"
    passes = 6

    def get_normalized_axes(self, attrs: Attrs, rank: int) -> tuple[int, ...]:
        return super().get_normalized_axes(attrs, rank)[:1]

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        norm = compute_lp_norm(x, attrs["p"], self.get_normalized_axes(attrs, x.ndim))
        return x / np.where(norm == 0, 1, norm)


def _compute_moments(x: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `x` minus its mean, the mean, and the variance over `axes`."""
    # NumPy sums pairwise only along contiguous axes; elsewhere float32 would drift.
    x = np.ascontiguousarray(x, like=x)
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    return centered, mean, np.square(centered).mean(axes, keepdims=True)


class LayerNormalization(_RowNormalization):
    name = "LayerNormalization"
    fuses_layer_norm = True
    inputs = ("x", "scale?", "bias?")
    optional_outputs = True
    passes = 8
    affine_target = "scale"

    def infer(self, attrs: Attrs, x: Operand, *parameters: Operand | None) -> list[Operand]:
        axes = self.get_normalized_axes(attrs, x.rank)
        row = Operand((*x.shape[: axes[0]], *(1,) * len(axes)), get_dtype_name(attrs.get("stash_type", 1)))
        return select_outputs(attrs, [*super().infer(attrs, x, *parameters), row, row])

    def compute(self, attrs: Attrs, x: np.ndarray, scale: Any = None, bias: Any = None) -> Any:
        centered, mean, variance = _compute_moments(x, self.get_normalized_axes(attrs, x.ndim))
        deviation = np.sqrt(variance + attrs["epsilon"])
        centered /= deviation
        if scale is not None:
            centered *= scale
        return select_outputs(attrs, [centered if bias is None else centered + bias, mean, 1 / deviation])


class RMSNormalization(_RowNormalization):
    name = "RMSNormalization"
    timed_as = "RmsNorm"
    inputs = ("x", "scale")
    passes = 6

    def infer(self, attrs: Attrs, x: Operand, *parameters: Any) -> list[Operand]:
        return [super().infer(attrs, x, *parameters)[0]._replace(dtype=parameters[0].dtype)]

    def compute(self, attrs: Attrs, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        mean_square = np.square(x).mean(self.get_normalized_axes(attrs, x.ndim), keepdims=True)
        return x / np.sqrt(mean_square + attrs["epsilon"]) * scale


class MeanVarianceNormalization(_RowNormalization):
    """ONNX's function body computes E[x^2] - E[x]^2, which cancels and overflows in fp16."""

    name = "MeanVarianceNormalization"
    passes = 8

    def get_normalized_axes(self, attrs: Attrs, rank: int) -> tuple[int, ...]:
        return normalize_axes(attrs["axes"], rank) or tuple(range(rank))

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        return Formats()

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        centered, _, variance = _compute_moments(x, self.get_normalized_axes(attrs, x.ndim))
        return centered / (np.sqrt(variance) + attrs.get("epsilon", 1e-9))


class GroupNormalization(_Normalization):
    """InstanceNormalization has a group for each channel."""

    inputs = ("x", "scale", "bias")
    passes = 8

    def __init__(self, name: str, timed_as: str) -> None:
        self.name, self.timed_as = name, timed_as

    def infer(self, attrs: Attrs, x: Operand, *parameters: Any) -> list[Operand]:
        groups = attrs.get("num_groups", x.shape[1]) if x.rank > 1 else 0
        # Version 18 has its parameters by group, and later ones by channel.
        if (
            groups < 1
            or x.shape[1] % groups
            or any(parameter.shape not in ((groups,), x.shape[1:2]) for parameter in parameters)
        ):
            raise Invalid(f"num_groups, scale or bias does not match the channels of {list(x.shape)}")
        return super().infer(attrs, x)

    def granule(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        _, channels, *inner_dims = output.storage_shape
        return prod(inner_dims) * max(1, channels // attrs.get("num_groups", channels))

    def compute(self, attrs: Attrs, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        groups = x.reshape(len(x), attrs.get("num_groups", x.shape[1]), -1)
        centered, _, variance = _compute_moments(groups, (2,))
        centered /= np.sqrt(variance + attrs["epsilon"])
        scaled = centered.reshape(len(x), len(scale), -1) * scale[:, None]
        return (scaled.reshape(len(x), len(bias), -1) + bias[:, None]).reshape(x.shape)


class BatchNormalization(_Normalization):
    name = "BatchNormalization"
    timed_as = "BNInference"
    inputs = ("x", "scale", "bias", "mean", "variance")
    optional_outputs = True
    passes = 2

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        # Before version 14 the presence of additional outputs selects training mode.
        training = attrs.get("training_mode", outputs > 1)
        return {"epsilon": attrs["epsilon"]} | ({"momentum": attrs["momentum"]} if training else {})

    def infer(self, attrs: Attrs, x: Operand, *parameters: Any) -> list[Operand]:
        # Version 7 may keep statistics for every element.
        if any(parameter.shape not in (x.shape[1:2] or (1,), x.shape[1:]) for parameter in parameters):
            raise Invalid(
                f"scale, bias, mean and variance must have one value per channel of {list(x.shape)}"
            )
        running = [
            Operand(statistic.shape, statistic.dtype) for statistic in parameters[2:] if "momentum" in attrs
        ]
        return select_outputs(attrs, [*super().infer(attrs, x), *running])

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return () if "momentum" in attrs else (0,)

    def compute(self, attrs: Attrs, x: np.ndarray, *parameters: np.ndarray) -> Any:
        scale, bias, *statistics = (
            array.reshape(*array.shape, *(1,) * (x.ndim - 1 - array.ndim)) for array in parameters
        )
        running = []
        if (momentum := attrs.get("momentum")) is not None:
            statistics = _compute_moments(x, (0, *range(1 + parameters[0].ndim, x.ndim)))[1:]
            pairs = zip(parameters[2:], statistics, strict=True)
            running = [old * momentum + new.reshape(old.shape) * (1 - momentum) for old, new in pairs]
        mean, variance = statistics
        result = (x - mean) * (scale / np.sqrt(variance + attrs["epsilon"])) + bias
        return select_outputs(attrs, [result, *running])


class LRN(_Normalization):
    name = "LRN"
    passes = 14

    def infer(self, attrs: Attrs, x: Operand, *parameters: Operand | None) -> list[Operand]:
        if x.rank < 2 or attrs["size"] < 1:
            raise Invalid(
                f"size {attrs['size']} must be positive, and input {list(x.shape)} must have channels"
            )
        return super().infer(attrs, x)

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        size = attrs["size"]
        pad_widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
        squares = np.pad(np.square(x), pad_widths)
        total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
        return x / (attrs["bias"] + attrs["alpha"] / size * total) ** attrs["beta"]


def describe_normalization(call: KernelCall) -> Work:
    main = find_largest(call.inputs[:2])
    shape = list(get_nonscalar_shape(main))
    is_fractal = main.format == FRACTAL_NZ and len(shape) > 3
    row_length = shape[-4] * shape[-1] if is_fractal else shape[-1]
    if call.op.name in ("GroupNorm", "InstanceNorm") and len(shape) > 2:
        row_length = prod(shape[2:])
    statistics_size = call.outputs[1].size if len(call.outputs) > 1 else 0
    middle_size = main.size / shape[0] / shape[-1]
    features = (shape[-1], shape[0], middle_size, statistics_size, len(shape), is_fractal)
    # In FRACTAL_NZ and NC1HWC0, one instruction processes 16 rows.
    run_length = row_length * FRACTAL if is_fractal or main.format == NC1HWC0 else row_length
    row_count = main.size / run_length
    return describe_streaming(call, main, main.size, run_length, rows=row_count, features=features)


def describe_channel_normalization(call: KernelCall) -> Work:
    main = find_largest(call.inputs)
    cycles, run_length = count_float32_cycles(call, main), prod(main.shape[2:])
    return describe_streaming(call, main, main.size, run_length, vector=cycles, features=main.shape[:2])


register(
    Softmax("Softmax", ignores_masked_scores=True),
    Softmax("LogSoftmax"),
    Hardmax("Hardmax"),
    LpNormalization(),
    LRN(),
)
register(LayerNormalization(), RMSNormalization(), MeanVarianceNormalization(), BatchNormalization())
register(GroupNormalization("GroupNormalization", timed_as="GroupNorm"))
register(GroupNormalization("InstanceNormalization", timed_as="InstanceNorm"))
register_work_classes(
    "norm", describe_normalization, Softmax=14, LogSoftmax=14, SoftmaxGrad=10, LogSoftmaxGrad=10,
    SoftmaxCrossEntropyWithLogits=10, LayerNormalization=16, LayerNormGrad=32, GroupNorm=14, InstanceNorm=14,
    LRN=LRN.passes, RmsNorm=12, AddRmsNorm=16, RmsNormGrad=40, AddRmsNormQuant=24, KvRmsNormRopeCache=8,
    DynamicQuant=10, DequantSwigluQuant=14,
)  # fmt: skip
register_work_classes(
    "channel_norm", describe_channel_normalization, BNTrainingUpdate=4, BNTrainingReduceGrad=6
)
