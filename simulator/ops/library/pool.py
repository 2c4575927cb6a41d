"""Pooling over windows and over whole feature maps."""

from functools import reduce
from math import prod
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL, NC1HWC0
from ..base import (
    USED_OUTPUTS_ATTRIBUTE,
    Attrs,
    Formats,
    Invalid,
    Op,
    Operand,
    Operands,
    UnsupportedOpError,
    select_outputs,
)
from ..cost.describe import describe_streaming
from ..registry import register, register_work_classes
from ..work import KernelCall, Work, find_largest, sum_bytes
from .norm import compute_lp_norm
from .windows import WindowGeometry, compute_window_geometry, get_line_length

DEFAULT_WINDOW_SIZE = 9  # assumed for a pooling op whose attributes were not recorded


class _FeatureMapOp(Op):
    fuses_quantizer = True

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        return Formats((NC1HWC0,), (NC1HWC0,))

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return () if USED_OUTPUTS_ATTRIBUTE in attrs else (0,)


class _WindowPool(_FeatureMapOp):
    def compute_geometry(self, attrs: Attrs, x: Any) -> WindowGeometry:
        return compute_window_geometry(attrs, x.shape[2:], tuple(attrs["kernel_shape"]))

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        return [Operand((*x.shape[:2], *self.compute_geometry(attrs, x).output), x.dtype)]

    def elements(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.storage_size * prod(attrs["kernel_shape"])


class MaxPool(_WindowPool):
    name = "MaxPool"
    exact = optional_outputs = True
    supports_strided_output = True

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        [output] = super().infer(attrs, x)
        return select_outputs(attrs, [output, output._replace(dtype="int64")])

    def find_argmax_indices(
        self, attrs: Attrs, x: np.ndarray, taps: list[np.ndarray], largest: np.ndarray
    ) -> np.ndarray:
        """Return the index in the flattened `x` of each window's first maximum."""
        geometry, sizes = self.compute_geometry(attrs, x), x.shape[2:]
        pixels = np.arange(prod(sizes)).reshape(sizes, order="F" if attrs.get("storage_order") else "C")
        indices = np.full(largest.shape, -1)
        for tap, pixel in zip(
            taps, geometry.iter_taps(geometry.pad_input(pixels[None, ..., None], -1)), strict=True
        ):
            indices = np.where((indices < 0) & ((tap == largest) | (tap != tap)), pixel, indices)
        return indices + np.arange(0, x.size, prod(sizes)).reshape(len(x), *(1,) * len(sizes), -1)

    def compute(self, attrs: Attrs, x: np.ndarray) -> Any:
        geometry = self.compute_geometry(attrs, x)
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        taps = list(geometry.iter_taps(geometry.pad_input(np.moveaxis(x, 1, -1), lowest)))
        results = [reduce(np.maximum, taps)]
        if USED_OUTPUTS_ATTRIBUTE in attrs:
            results.append(self.find_argmax_indices(attrs, x, taps, results[0]))
        return [np.moveaxis(result, -1, 1) for result in select_outputs(attrs, results)]


class LpPool(_WindowPool):
    name = "LpPool"
    timed_as = "AveragePool"
    passes = 2

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        geometry, powers = self.compute_geometry(attrs, x), np.abs(np.moveaxis(x, 1, -1)) ** attrs["p"]
        total = reduce(np.add, geometry.iter_taps(geometry.pad_input(powers, 0)))
        return np.moveaxis(total ** (1 / attrs["p"]), -1, 1)


class AveragePool(_WindowPool):
    name = "AveragePool"

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        geometry = self.compute_geometry(attrs, x)
        exceeds_padding = geometry.output != self.compute_geometry(attrs | {"ceil_mode": 0}, x).output
        if exceeds_padding and attrs["count_include_pad"] and max(geometry.dilations) > 1:
            raise UnsupportedOpError(
                "with dilations, ceil_mode and count_include_pad together, ONNX's own example and "
                "ONNX Runtime disagree on the divisor of the last windows"
            )
        return super().infer(attrs, x)

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        geometry = self.compute_geometry(attrs, x)
        total = reduce(np.add, geometry.iter_taps(geometry.pad_input(np.moveaxis(x, 1, -1), 0)))
        sizes, counted = x.shape[2:], geometry
        if attrs["count_include_pad"]:
            # Explicit padding is counted. The padding that ceil_mode adds is not.
            sizes = tuple(map(sum, zip(sizes, geometry.before, geometry.after, strict=True)))
            counted = geometry._replace(before=(0,) * len(sizes))
        count = reduce(np.add, counted.iter_taps(counted.pad_input(np.ones((1, *sizes, 1), x.dtype), 0)))
        return np.moveaxis(total / count, -1, 1)


class _GlobalPool(_FeatureMapOp):
    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        if x.rank < 3:
            raise Invalid(f"input {list(x.shape)} has no spatial dims")
        return [Operand((*x.shape[:2], *(1,) * (x.rank - 2)), x.dtype)]


class GlobalMaxPool(_GlobalPool):
    name = "GlobalMaxPool"
    timed_as = "ReduceMax"
    exact = True

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        return x.max(tuple(range(2, x.ndim)), keepdims=True)


class GlobalLpPool(_GlobalPool):
    name = "GlobalLpPool"
    timed_as = "LpNorm"
    passes = 7

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        return compute_lp_norm(x, attrs["p"], tuple(range(2, x.ndim)))


class GlobalAveragePool(_GlobalPool):
    name = "GlobalAveragePool"
    timed_as = "ReduceMean"

    def depth(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return prod(inputs[0].shape[2:])

    def partial(self, attrs: Attrs, start: int, stop: int, x: np.ndarray) -> np.ndarray:
        pixels = x.reshape(*x.shape[:2], -1)
        total = pixels[..., start:stop].sum(-1, np.float64) / pixels.shape[-1]
        return total.astype(x.dtype).reshape(*x.shape[:2], *(1,) * (x.ndim - 2))

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        return self.partial(attrs, 0, prod(x.shape[2:]), x)


def _get_spatial_values(values: object, layout: object) -> list[int]:
    """Return the depth, height and width entries of the per-axis attribute `values`."""
    sizes = list(values) if isinstance(values, list | tuple) else []
    if len(sizes) > 3:
        sizes = sizes[1:-1] if str(layout).endswith("C") or sizes[1] > 1 else sizes[2:]
    return [1, 1, 1, *sizes][-3:]


def _infer_window_size(call: KernelCall, size_ratio: float) -> float:
    """Return the size of a window that was not recorded. An argmax mask has an axis of that size."""
    for tensor in (call.inputs + call.outputs)[2:]:
        if tensor.dtype == "uint16" and len(tensor.shape) > 3:
            return tensor.shape[2]
    return size_ratio if size_ratio > 2 * DEFAULT_WINDOW_SIZE else DEFAULT_WINDOW_SIZE


def describe_pooling(call: KernelCall) -> Work:
    attrs, tensors = call.attrs, call.inputs[:2] + call.outputs[:1]
    feature_maps = tuple([tensor for tensor in tensors if len(tensor.shape) == len(tensors[0].shape)])
    main, pooled = find_largest(feature_maps), min(feature_maps, key=lambda tensor: tensor.size)
    kernel_shape = attrs.get("ksize") or attrs.get("kernel_shape") or attrs.get("window")
    window = _get_spatial_values(kernel_shape, attrs.get("data_format"))
    strides = _get_spatial_values(attrs.get("strides"), attrs.get("data_format"))
    if attrs.get("global_pooling"):
        window_size = main.size / pooled.size
    else:
        window_size = prod(window) if kernel_shape else _infer_window_size(call, main.size / pooled.size)
    # A window that is smaller than its stride skips whole lines.
    read_fraction = min(1, window[0] / strides[0]) * min(1, window[1] / strides[1]) if kernel_shape else 1
    is_unpadded = attrs.get("padding", attrs.get("padding_mode")) == "VALID"
    tap_count = window_size
    if call.op.name == "MaxPool" and kernel_shape and not attrs.get("global_pooling"):
        # The maximum is separable: first along each input line, and then across the lines.
        tap_count = min(window_size, window[0] * (window[2] * strides[1] + window[1]))
    return describe_streaming(
        call,
        main,
        pooled.size * tap_count,
        read=sum_bytes(call.inputs) * read_fraction,
        runs=pooled.size * tap_count / (get_line_length(pooled) * FRACTAL),
        run_bytes=FRACTAL * main.width,
        features=(
            *window,
            *strides,
            get_line_length(main),
            get_line_length(pooled),
            window_size,
            is_unpadded,
        ),
    )


register(MaxPool(), AveragePool(), GlobalMaxPool(), GlobalAveragePool(), LpPool(), GlobalLpPool())
register_work_classes(
    "pool", describe_pooling, MaxPool=2, MaxPool3D=2, AveragePool=2, AvgPool3D=2, AdaptiveAvgPool=1,
    MaxPoolWithArgmax=24, MaxPoolGrad=10, AvgPoolGrad=1,
)  # fmt: skip
