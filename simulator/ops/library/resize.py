"""Resampling: Resize, one axis at a time, and GridSample."""

from functools import reduce
from itertools import product
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np

from ....data.tensors.formats import FRACTAL, NC1HWC0, Shape
from ..base import (
    Attrs,
    AxisMap,
    Formats,
    Invalid,
    Op,
    Operand,
    Operands,
    map_unchanged_axis,
    normalize_axes,
    read_values,
)
from ..cost.describe import describe_streaming
from ..registry import load_work_classes, register, register_work_classes
from ..work import KernelCall, Work, find_largest
from .windows import get_line_length

_MODE_ALIASES = {"bilinear": "linear", "bicubic": "cubic"}
_FILTER_RADIUS = {"linear": 1, "cubic": 2}
_ROUNDINGS = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROPPING = "tf_crop_and_resize"
_GRID_CUBIC_A = -0.75


def _parse_mode(attrs: Attrs) -> str:
    mode = _MODE_ALIASES.get(attrs["mode"]) or attrs["mode"]
    if mode not in ("nearest", *_FILTER_RADIUS):
        raise Invalid(f"mode {mode!r} is unknown")
    return mode


def _compute_filter_weights(mode: str, distance: np.ndarray, a: float) -> np.ndarray:
    """Return the weights of the triangle filter, or of Keys' cubic filter with parameter `a`."""
    d = np.abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0))


class _ResizedAxis(NamedTuple):
    position: int
    size: int
    length: int  # of the output
    scale: Any

    def compute_source_coordinates(self, rule: str, start: Any, end: Any, float_type: Any) -> np.ndarray:
        """Return the input coordinate of each output index, computed in `float_type`."""
        coordinates = np.arange(self.length, dtype=float_type)
        scale, last = float_type(self.scale), self.size - 1
        centered, interval_count = (coordinates + 0.5) / scale - 0.5, max(self.length - 1, 1)
        match rule:
            case "half_pixel":
                return centered
            case "pytorch_half_pixel":
                return centered if self.length > 1 else coordinates
            case "half_pixel_symmetric":
                return centered + self.size / 2 * (1 - self.length / (scale * self.size))
            case "asymmetric":
                return coordinates / scale
            case "tf_half_pixel_for_nn":
                return (coordinates + 0.5) / scale
            case "align_corners":
                return coordinates * last / interval_count
            case "tf_crop_and_resize":
                if self.length > 1:
                    return start * last + coordinates * (end - start) * last / interval_count
                return np.broadcast_to(start * last + (end - start) * last / 2, coordinates.shape)
        raise Invalid(f"coordinate_transformation_mode {rule!r} is unknown")


def _is_provided(values: np.ndarray | None) -> bool:
    return values is not None and values.size > 0


class Resize(Op):
    name = "Resize"
    timed_as = "ResizeNearestNeighbor"
    inputs = ("x", "roi?", "scales?", "sizes?")
    value_inputs = ("scales", "sizes")
    wide_inputs = ("roi",)
    passes = 8
    preserves_rank_and_dtype = True

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        if version < 11:
            return {"mode": _parse_mode(attrs), "coordinate_transformation_mode": "asymmetric"}
        if attrs["nearest_mode"] not in _ROUNDINGS:
            raise Invalid(f"nearest_mode {attrs['nearest_mode']!r} is unknown")
        return attrs | {"mode": _parse_mode(attrs)}

    def resolve_axes(self, attrs: Attrs, shape: Shape, scales: Any, sizes: Any) -> list[_ResizedAxis]:
        selected_axes = normalize_axes(attrs.get("axes", range(len(shape))), len(shape))
        targets = sizes if _is_provided(sizes) else scales
        if _is_provided(scales) == _is_provided(sizes) or targets.size != len(selected_axes):
            raise Invalid(f"exactly one of scales and sizes is required, with {len(selected_axes)} elements")
        if not (np.isfinite(targets) & (targets >= 0)).all():
            raise Invalid(f"scales or sizes {targets.tolist()} must be finite and not negative")
        dims = [shape[axis] for axis in selected_axes]
        entries = zip(selected_axes, dims, targets.ravel().tolist(), strict=True)
        if _is_provided(scales):
            # The product is taken in float32, so that 10 elements at a scale of 0.7 give 7.
            return [
                _ResizedAxis(axis, size, floor(np.float32(scale) * np.float32(size)), scale)
                for axis, size, scale in entries
            ]
        axes = [_ResizedAxis(axis, size, count, count / max(size, 1)) for axis, size, count in entries]
        if (policy := attrs.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
            return axes
        scale = (min if policy == "not_larger" else max)(axis.scale for axis in axes)
        return [axis._replace(length=floor(scale * axis.size + 0.5), scale=scale) for axis in axes]

    def infer(self, attrs: Attrs, x: Operand, roi: Any = None, *targets: Operand | None) -> list[Operand]:
        scales, sizes, *_ = *read_values(targets), None, None
        axes, rule = self.resolve_axes(attrs, x.shape, scales, sizes), attrs["coordinate_transformation_mode"]
        if rule == _CROPPING and not (roi and roi.size == 2 * len(axes)):
            raise Invalid(f"{_CROPPING} requires a roi with {2 * len(axes)} elements")
        _ResizedAxis(0, 1, 1, 1).compute_source_coordinates(rule, 0, 1, np.float32)  # rejects an unknown rule
        counts = {axis.position: axis.length for axis in axes}
        return [Operand(tuple(counts.get(axis, size) for axis, size in enumerate(x.shape)), x.dtype)]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        """The chips whose cube does not read ND resize images only in NC1HWC0."""
        x = inputs[0]
        requires_blocks = not cube_reads_nd and x.rank == 4 and x.dtype in ("float16", "float32")
        blocked = (x.format == NC1HWC0 or requires_blocks) and x.shape[:2] == output.shape[:2]
        return Formats((NC1HWC0,), (NC1HWC0,)) if blocked else Formats()

    def resize_axis(self, attrs: Attrs, x: np.ndarray, axis: _ResizedAxis, sources: np.ndarray) -> np.ndarray:
        mode, last = attrs["mode"], axis.size - 1
        if mode == "nearest":
            # Before opset 11 the rounding is unspecified. Runtimes round up when they downscale.
            rounding = attrs.get("nearest_mode") or ("ceil" if axis.scale < 1 else "floor")
            return x.take(np.clip(_ROUNDINGS[rounding](sources), 0, last).astype(np.intp), axis.position)
        filter_scale = min(axis.scale, 1) if attrs.get("antialias") else 1
        radius = ceil(_FILTER_RADIUS[mode] / filter_scale)
        indices = np.floor(sources) + np.arange(1 - radius, 1 + radius)[:, None]
        distances = (indices - sources) * filter_scale
        weights = _compute_filter_weights(mode, distances, attrs.get("cubic_coeff_a", 0))
        if attrs.get("exclude_outside"):
            weights *= (indices >= 0) & (indices <= last)
        weights = (weights / weights.sum(0)).astype(np.result_type(x.dtype, np.float32))
        weights = weights.reshape(*weights.shape, *(1,) * (x.ndim - 1 - axis.position))
        taps = zip(np.clip(indices, 0, last).astype(np.intp), weights, strict=True)
        return reduce(np.add, (x.take(tap, axis.position) * weight for tap, weight in taps))

    def compute(self, attrs: Attrs, x: Any, roi: Any = None, scales: Any = None, sizes: Any = None) -> Any:
        axes, rule = self.resolve_axes(attrs, x.shape, scales, sizes), attrs["coordinate_transformation_mode"]
        spans = roi.reshape(2, -1).T if rule == _CROPPING else [(0, 1)] * len(axes)
        # Runtimes find the nearest element in float32, which decides the ties.
        float_type = np.float32 if attrs["mode"] == "nearest" else np.float64
        result, outside = x, np.False_
        for axis, span in zip(axes, spans, strict=True):
            if axis.scale != 1 or rule == _CROPPING:
                sources = axis.compute_source_coordinates(rule, *span, float_type)
                result = self.resize_axis(attrs, result, axis, sources)
                beyond = (sources < 0) | (sources > axis.size - 1)
                outside = outside | beyond.reshape(-1, *(1,) * (x.ndim - 1 - axis.position))
        if rule == _CROPPING:
            result = np.where(outside, attrs["extrapolation_value"], result)
        if x.dtype.kind in "iu" and attrs["mode"] != "nearest":
            return np.clip(np.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return result

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        if port or attrs["coordinate_transformation_mode"] == _CROPPING:
            return None
        scales, sizes, *_ = *read_values(inputs[2:]), None, None
        axes = self.resolve_axes(attrs, inputs[0].shape, scales, sizes)
        resized = [entry.position for entry in axes if entry.scale != 1]
        return map_unchanged_axis(outputs, port, axis, resized)


def _reflect_coordinates(coordinates: np.ndarray, low: float, high: float) -> np.ndarray:
    span = high - low
    return high - np.abs((coordinates - low) % (2 * span) - span) if span else np.full_like(coordinates, low)


class GridSample(Op):
    name = "GridSample"
    inputs = ("x", "grid")
    passes = 16

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        if attrs["padding_mode"] not in ("zeros", "border", "reflection"):
            raise Invalid(f"padding_mode {attrs['padding_mode']!r} is unknown")
        return attrs | {"mode": _parse_mode(attrs)}

    def infer(self, attrs: Attrs, x: Operand, grid: Operand) -> list[Operand]:
        if x.rank < 3 or (grid.rank, grid.shape[:1], grid.shape[-1:]) != (x.rank, x.shape[:1], (x.rank - 2,)):
            raise Invalid(f"grid {list(grid.shape)} does not match input {list(x.shape)}")
        return [Operand((*x.shape[:2], *grid.shape[1:-1]), x.dtype)]

    def compute_taps(self, attrs: Attrs, grid: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the indices along one axis that each point of `grid` interpolates, and their weights."""
        mode, margin = attrs["mode"], 0 if attrs["align_corners"] else 0.5
        low, high = -margin, size - 1 + margin
        coordinates = ((grid + 1) * (high - low) - 2 * margin) / 2
        if mode == "nearest":
            taps = [(np.rint(coordinates), np.ones_like(coordinates))]
        else:
            radius = _FILTER_RADIUS[mode]
            indices = [np.floor(coordinates) + step for step in range(1 - radius, 1 + radius)]
            taps = [
                (index, _compute_filter_weights(mode, index - coordinates, _GRID_CUBIC_A))
                for index in indices
            ]
        if attrs["padding_mode"] == "zeros":
            taps = [(index, weight * ((index >= 0) & (index < size))) for index, weight in taps]
        elif attrs["padding_mode"] == "reflection":
            taps = [(_reflect_coordinates(index, low, high), weight) for index, weight in taps]
        return [
            (np.clip(np.nan_to_num(index), 0, size - 1).astype(np.intp), weight) for index, weight in taps
        ]

    def compute(self, attrs: Attrs, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
        by_axis = [
            self.compute_taps(attrs, grid[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])
        ]
        channels_last, batch = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2))
        total = 0
        for corner in product(*by_axis):
            indices, weights = zip(*corner, strict=True)
            total = total + channels_last[batch, *indices] * np.prod(weights, 0)[..., None]
        return np.moveaxis(np.asarray(total), -1, 1)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return None if axis else AxisMap([0, 0], [0])


def describe_resize(call: KernelCall) -> Work:
    main = find_largest(call.inputs[:1] + call.outputs[:1])
    if call.attrs.get("mode") in ("linear", "cubic"):
        call = call.with_class(load_work_classes()["ResizeBilinear"])
    run_length = get_line_length(main) * (FRACTAL if main.format == NC1HWC0 else 1)
    return describe_streaming(call, main, main.size, run_length)


register(Resize(), GridSample())
register_work_classes(
    "resize", describe_resize, ResizeNearestNeighbor=1, ResizeNearestNeighborGrad=2, ResizeBilinear=8,
    GridSample=GridSample.passes,
)  # fmt: skip
