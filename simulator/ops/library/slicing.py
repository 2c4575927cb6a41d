"""Ops that join, split, slice, repeat or pad tensors."""

from math import prod
from operator import mul
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL_NZ, NC1HWC0, UNKNOWN, ceil_div, get_c0
from ..base import (
    Attrs,
    AxisMap,
    Formats,
    Invalid,
    Operand,
    Operands,
    broadcast_shapes,
    get_common_dtype,
    map_broadcast_axis,
    map_unchanged_axis,
    normalize_axes,
    normalize_axis,
    read_values,
    replace_axis,
    select_outputs,
)
from ..cost.describe import describe_movement
from ..kernel.workload import BUFFER_BLOCK_BYTES
from ..registry import register, register_work_classes
from ..work import KernelCall, Work, find_largest
from .movement import Movement, Selection, compare_trailing_axes
from .shape import read_dims

MAX_SHUFFLED_ROW_BYTES, SHUFFLE_PASSES = 64, 6  # a short row is loaded whole and rearranged in the buffer
MEMORY_LINE_BYTES = 256


def _has_static_extents(inputs: Operands) -> bool:
    """Return whether the shape of the first input and the values of all other inputs are known."""
    has_values = all(operand.data is not None for operand in inputs[1:] if operand)
    return has_values and UNKNOWN not in inputs[0].shape


class Concat(Movement):
    name = "Concat"
    preserves_mask = True
    only_moves = True
    inputs = ("xs*",)
    concatenates = True

    def infer(self, attrs: Attrs, *xs: Operand) -> list[Operand]:
        first_shape, axis = xs[0].shape, normalize_axis(attrs["axis"], xs[0].rank)
        other_dims = replace_axis(first_shape, axis)
        for shape in (operand.shape for operand in xs):
            if len(shape) != len(first_shape) or replace_axis(shape, axis) != other_dims:
                raise Invalid(f"shapes {list(first_shape)} and {list(shape)} cannot be joined on axis {axis}")
        total = sum(operand.shape[axis] for operand in xs)
        return [Operand(replace_axis(first_shape, axis, total), get_common_dtype(*xs))]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        on_channels = normalize_axis(attrs["axis"], output.rank) == 1
        has_blocked_input = any(operand.format == NC1HWC0 for operand in inputs)
        splits_block = on_channels and any(
            operand.shape[1] % get_c0(operand.dtype) for operand in inputs[:-1]
        )
        fits_one_block = (
            output.dtype == "float16" and on_channels and 0 < output.shape[1] <= get_c0(output.dtype)
        )
        if has_blocked_input and (not splits_block or fits_one_block):
            return Formats([NC1HWC0] * len(inputs), [NC1HWC0])
        return Formats()

    def compute(self, attrs: Attrs, *xs: np.ndarray) -> np.ndarray:
        return np.concatenate(xs, attrs["axis"])

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        concat_axis = normalize_axis(attrs["axis"], outputs[0].rank)
        return None if axis == concat_axis else AxisMap([axis] * len(inputs), [axis])


class Split(Movement):
    name = "Split"
    only_moves = True
    inputs = ("x", "split?")
    value_inputs = ("split",)
    optional_outputs = splits = True
    preserves_rank_and_dtype = True

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        return {**attrs, "num_outputs": outputs}

    def compute_split_sizes(self, attrs: Attrs, total: int, split: np.ndarray | None) -> list[int]:
        count = attrs["num_outputs"]
        if split is not None and split.size:
            sizes = split.tolist()
        else:
            part_size = ceil_div(total, count)
            sizes = [part_size] * (count - 1) + [total - part_size * (count - 1)]
        if len(sizes) != count or sum(sizes) != total or min(sizes) < 0:
            raise Invalid(f"{total} elements cannot be split as {sizes} into {count} outputs")
        return sizes

    def infer(self, attrs: Attrs, x: Operand, split: Operand | None = None) -> list[Operand]:
        axis = normalize_axis(attrs["axis"], x.rank)
        sizes = self.compute_split_sizes(attrs, x.shape[axis], split.value if split else None)
        return select_outputs(attrs, [Operand(replace_axis(x.shape, axis, size), x.dtype) for size in sizes])

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        """The parts keep a blocked format if they consist of whole blocks."""
        x = inputs[0]
        if x.format not in (NC1HWC0, FRACTAL_NZ) or not _has_static_extents(inputs):
            return Formats()
        axis, parts = normalize_axis(attrs["axis"], x.rank), self.infer(attrs, *inputs)
        if x.format == FRACTAL_NZ:
            keeps_blocks = axis < x.rank - 2
        else:
            sizes = self.compute_split_sizes(attrs, x.shape[axis], [*read_values(inputs[1:]), None][0])
            keeps_blocks = axis != 1 or not any(size % get_c0(x.dtype) for size in sizes)
        return Formats([x.format], [x.format] * len(parts)) if keeps_blocks else Formats()

    def compute(self, attrs: Attrs, x: np.ndarray, split: np.ndarray | None = None) -> Any:
        ends = np.cumsum(self.compute_split_sizes(attrs, x.shape[attrs["axis"]], split))
        return select_outputs(attrs, np.split(x, ends[:-1], attrs["axis"]))

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, [normalize_axis(attrs["axis"], inputs[0].rank)])


class Slice(Selection):
    name = "Slice"
    preserves_mask = True
    inputs = ("x", "starts", "ends", "axes?", "steps?")
    value_inputs = ("starts", "ends", "axes", "steps")

    def build_slices(
        self, shape: tuple[int, ...], starts: Any, ends: Any, axes: Any = None, steps: Any = None
    ) -> Any:
        selected_axes = normalize_axes(range(starts.size) if axes is None else axes, len(shape))
        strides = [1] * starts.size if steps is None else steps.ravel().tolist()
        if 0 in strides or not len(selected_axes) == len(strides) == starts.size == ends.size:
            raise Invalid("starts, ends, axes and steps must have the same length, and no step may be 0")
        slices = [slice(None)] * len(shape)
        for axis, start, end, step in zip(
            selected_axes, starts.ravel().tolist(), ends.ravel().tolist(), strides, strict=True
        ):
            # ONNX clamps a backward start to the first element, where Python would select nothing.
            slices[axis] = slice(max(start, -shape[axis]), end, step)
        return tuple(slices)

    def infer(self, attrs: Attrs, x: Operand, *bounds: Operand | None) -> list[Operand]:
        slices = self.build_slices(x.shape, *read_values(bounds))
        shape = tuple(len(range(size)[part]) for size, part in zip(x.shape, slices, strict=True))
        return [Operand(shape, x.dtype)]

    def is_view(self, attrs: Attrs, inputs: Operands, output: Operand) -> bool:
        if inputs[0].shape != output.shape or not _has_static_extents(inputs):
            return False
        return all((part.step or 1) > 0 for part in self.build_slices(output.shape, *read_values(inputs[1:])))

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        """The result keeps NC1HWC0 if its channels are whole, consecutive blocks of the input."""
        x = inputs[0]
        if x.format != NC1HWC0 or not _has_static_extents(inputs):
            return Formats()
        channels = range(x.shape[1])[self.build_slices(x.shape, *read_values(inputs[1:]))[1]]
        c0 = get_c0(x.dtype)
        ends_at_block = channels.stop == x.shape[1] or not channels.stop % c0
        keeps_blocks = channels.step == 1 and not channels.start % c0 and ends_at_block
        return Formats([NC1HWC0], [NC1HWC0]) if keeps_blocks else Formats()

    def compute(self, attrs: Attrs, x: np.ndarray, *bounds: Any) -> np.ndarray:
        return x[self.build_slices(x.shape, *bounds)]

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        indices = range(inputs[0].shape[axis])
        slices = self.build_slices(inputs[0].shape, *read_values(inputs[1:]))
        return AxisMap([axis], [axis]) if indices[slices[axis]] == indices else None


class Expand(Movement):
    name = "Expand"
    preserves_mask = True
    inputs = ("x", "shape")
    value_inputs = ("shape",)

    def infer(self, attrs: Attrs, x: Operand, shape: Operand) -> list[Operand]:
        return [Operand(broadcast_shapes(x.shape, read_dims(shape)), x.dtype)]

    def is_view(self, attrs: Attrs, inputs: Operands, output: Operand) -> bool:
        return inputs[0].size == output.size

    def compute(self, attrs: Attrs, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, broadcast_shapes(x.shape, tuple(shape.ravel().tolist())))

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_broadcast_axis(inputs[:1], outputs, axis - inputs[0].rank)


class Tile(Movement):
    name = "Tile"
    preserves_mask = True
    timed_as = "Expand"
    inputs = ("x", "repeats")
    value_inputs = ("repeats",)

    def infer(self, attrs: Attrs, x: Operand, repeats: Operand) -> list[Operand]:
        if repeats.size != x.rank:
            raise Invalid(f"repeats has {repeats.size} elements, but the input has rank {x.rank}")
        return [Operand(tuple(map(mul, x.shape, read_dims(repeats), strict=True)), x.dtype)]

    def compute(self, attrs: Attrs, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.tile(x, repeats)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, np.flatnonzero(inputs[1].value != 1))


class Pad(Movement):
    name = "Pad"
    inputs = ("x", "pads", "value?", "axes?")
    value_inputs = ("pads", "axes")
    passes = 2
    preserves_rank_and_dtype = True

    def compute_pad_widths(self, rank: int, pads: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
        selected_axes = normalize_axes(range(rank) if axes is None else axes, rank)
        if pads.size != 2 * len(selected_axes):
            raise Invalid(f"pads has {pads.size} elements, expected {2 * len(selected_axes)}")
        pad_widths = np.zeros((rank, 2), np.int64)
        pad_widths[list(selected_axes)] = pads.reshape(2, -1).T
        return pad_widths

    def infer(
        self, attrs: Attrs, x: Operand, pads: Operand, value: Any = None, axes: Any = None
    ) -> list[Operand]:
        if attrs["mode"] not in ("constant", "reflect", "edge", "wrap"):
            raise Invalid(f"mode {attrs['mode']!r} is unknown")
        pad_widths = self.compute_pad_widths(x.rank, pads.value, axes.value if axes else None)
        # Only constant mode can pad an axis after negative pads have removed all of it.
        checked_widths = pad_widths if attrs["mode"] == "constant" else np.minimum(pad_widths, 0)
        if (checked_widths.sum(1) + x.shape < 0).any():
            raise Invalid(f"the negative pads exceed the input shape {list(x.shape)}")
        return [Operand(tuple((pad_widths.sum(1) + x.shape).tolist()), x.dtype)]

    def compute(
        self, attrs: Attrs, x: np.ndarray, pads: np.ndarray, value: Any = None, axes: Any = None
    ) -> Any:
        pad_widths = self.compute_pad_widths(x.ndim, pads, axes)
        added, removed = np.maximum(pad_widths, 0), np.maximum(-pad_widths, 0).tolist()
        kept = tuple(slice(low, -high or None) for low, high in removed)
        if not x.ndim:
            return x
        if attrs["mode"] != "constant":
            return np.pad(x[kept], added, attrs["mode"])
        return np.pad(x, added, constant_values=value.item() if value is not None and value.size else 0)[kept]

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        x, pads, _, axes, *_ = *inputs, None, None
        pad_widths = self.compute_pad_widths(x.rank, pads.value, axes.value if axes else None)
        return map_unchanged_axis(outputs, port, axis, np.flatnonzero(pad_widths.any(1)))


def describe_slicing(call: KernelCall) -> Work:
    source, target, name = call.inputs[0], call.first_output, call.op.name
    run_length = prod(compare_trailing_axes(source.shape, target.shape))
    larger = find_largest((source, target))
    part_count, run_bytes = larger.size / min(source.size, target.size), run_length * source.width
    is_short = run_bytes < BUFFER_BLOCK_BYTES
    if name != "Expand" and is_short and run_bytes < run_bytes * part_count <= MAX_SHUFFLED_ROW_BYTES:
        return describe_movement(call.with_variant(passes=SHUFFLE_PASSES), larger, features=(part_count, 1))
    if name == "Slice":
        # Memory is read in whole lines, so a narrow slice also reads the gaps between its segments.
        read = min(source.nbytes, target.nbytes * max(1, MEMORY_LINE_BYTES / run_bytes))
        return describe_movement(call, target, run_length, read=read, features=(source.size / target.size, 1))
    if name == "Expand" and run_length == 1:
        run_length = target.size // source.size
    elif name == "Pad" and is_short:
        run_length *= max(1, target.size // source.size)
    elif name == "Concat" and run_length == source.size:
        call = call.with_variant(name="ConcatWhole")  # each input is contiguous in the output
    operand_count = len(call.inputs) + len(call.outputs)
    features = (part_count, operand_count, name == "Pad", name == "Split", name == "Expand")
    return describe_movement(call, source if name == "Split" else target, run_length, features=features)


register(Concat(), Split(), Slice(), Expand(), Tile(), Pad())
register_work_classes(
    "slice", describe_slicing, Slice=0, Split=0, Concat=0, Pad=0, Expand=0, RepeatInterleave=0, Reverse=0
)
