"""The sliding-window geometry that convolution and pooling share."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ....data.tensors.formats import Shape, ceil_div
from ..base import Attrs, Invalid
from ..cost.describe import get_nonscalar_shape
from ..work import StoredTensor


class WindowGeometry(NamedTuple):
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    output: Shape

    def pad_input(self, channels_last: np.ndarray, fill: float) -> np.ndarray:
        """Return `channels_last`, padded with `fill` so that it contains every window."""
        sizes = list(channels_last.shape[1:-1])
        padded_sizes = [
            max((count - 1) * stride + (taps - 1) * dilation + 1, before + size)
            for count, stride, taps, dilation, before, size in zip(
                self.output, self.strides, self.kernel, self.dilations, self.before, sizes, strict=True
            )
        ]
        if padded_sizes == sizes:
            return channels_last
        margins = zip(self.before, sizes, padded_sizes, strict=True)
        widths = [(before, padded_size - before - size) for before, size, padded_size in margins]
        return np.pad(channels_last, [(0, 0), *widths, (0, 0)], constant_values=fill)

    def unfold_windows(self, padded: np.ndarray) -> np.ndarray:
        """Return a view of all windows, with the shape [batch, *output, *kernel, channels]."""
        spans = [
            (taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)
        ]
        windows = sliding_window_view(padded, spans, range(1, len(spans) + 1))  # pyright: ignore
        starts = (
            slice(0, count * stride, stride) for count, stride in zip(self.output, self.strides, strict=True)
        )
        taps = (slice(None, None, dilation) for dilation in self.dilations)
        return np.moveaxis(windows[:, *starts, :, *taps], len(spans) + 1, -1)

    def add_overlapping_windows(self, windows: np.ndarray, axis: int, size: int) -> np.ndarray:
        """Sum the windows of a transposed convolution into `size` elements along spatial `axis`.

        That axis of the channels-last `windows` runs over the taps of each window in turn.
        """
        taps, positions = np.arange(self.kernel[axis])[:, None], np.arange(size) + self.before[axis]
        sources, remainders = np.divmod(positions - taps * self.dilations[axis], self.strides[axis])
        is_term = (remainders == 0) & (sources >= 0) & (sources < self.output[axis])
        order = np.argsort(~is_term, 0, stable=True)[: max(1, is_term.sum(0).max())]
        indices = np.take_along_axis(np.where(is_term, sources * len(taps) + taps, 0), order, 0)
        masks = np.take_along_axis(is_term, order, 0).reshape(*order.shape, *(1,) * (windows.ndim - 2 - axis))
        terms = zip((windows.take(row, axis + 1) for row in indices), masks, strict=True)
        return reduce(np.add, (term if mask.all() else np.where(mask, term, 0) for term, mask in terms))

    def iter_taps(self, padded: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, for each position in the kernel, a view of that element of every window."""
        for position in product(*map(range, self.kernel)):
            starts = map(mul, position, self.dilations, strict=True)
            axes = zip(starts, self.output, self.strides, strict=True)
            yield padded[:, *(slice(start, start + count * stride, stride) for start, count, stride in axes)]


def _parse_window_attributes(attrs: Attrs, rank: int, kernel: Shape) -> tuple[Shape, Shape, Shape, str]:
    strides = tuple(attrs.get("strides") or (1,) * rank)
    dilations = tuple(attrs.get("dilations") or (1,) * rank)
    pads = tuple(attrs.get("pads") or (0,) * 2 * rank)
    mode = attrs.get("auto_pad", "NOTSET")
    if not rank or (len(kernel), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
        raise Invalid(f"kernel_shape, strides, dilations or pads does not match {rank} spatial dims")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Invalid("kernel_shape, strides and dilations must be positive, and pads not negative")
    if mode not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Invalid(f"auto_pad {mode!r} is unknown")
    return strides, dilations, (0,) * 2 * rank if mode == "VALID" else pads, mode


def compute_transposed_geometry(attrs: Attrs, sizes: Shape, kernel: Shape) -> tuple[WindowGeometry, Shape]:
    """Return the geometry with one output window per input element, and the output's spatial dims."""
    rank = len(sizes)
    strides, dilations, pads, mode = _parse_window_attributes(attrs, rank, kernel)
    output_padding = attrs.get("output_padding") or (0,) * rank
    output_shape = attrs.get("output_shape", ())[-rank:]
    if len(output_padding) != rank or len(output_shape) not in (0, rank) or min(output_padding) < 0:
        raise Invalid(f"output_padding or output_shape does not match {rank} spatial dims")
    geometry = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        full_size = (size - 1) * stride + (kernel[axis] - 1) * dilations[axis] + 1 + output_padding[axis]
        before, count = pads[axis], full_size - pads[axis] - pads[axis + rank]
        if output_shape or mode.startswith("SAME"):
            count = output_shape[axis] if output_shape else size * stride
            total = max(full_size - count, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        if count < 1 or not size:
            raise Invalid(
                f"axis {axis + 2} has input size {size} and output size {count}, expected at least 1"
            )
        geometry.append((before, max(full_size - before - count, 0), count))
    before, after, output = zip(*geometry, strict=True)
    return WindowGeometry(kernel, strides, dilations, before, after, sizes), output


def compute_window_geometry(attrs: Attrs, sizes: Shape, kernel: Shape) -> WindowGeometry:
    rank = len(sizes)
    strides, dilations, pads, mode = _parse_window_attributes(attrs, rank, kernel)
    geometry = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + rank]
        if mode.startswith("SAME"):
            total = max((ceil_div(size, stride) - 1) * stride + span - size, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        last_start = size + before + after - span
        count = (ceil_div(last_start, stride) if attrs.get("ceil_mode") else last_start // stride) + 1
        if attrs.get("ceil_mode") and (count - 1) * stride >= size + before:
            count -= 1  # a window may not start in the padding at the end
        if count < 1:
            raise Invalid(f"the window size {span} exceeds the padded input size {size + before + after}")
        geometry.append((before, after, count))
    return WindowGeometry(kernel, strides, dilations, *zip(*geometry, strict=True))


def get_line_length(tensor: StoredTensor) -> int:
    """Return the number of pixels along the innermost spatial axis of `tensor`."""
    return get_nonscalar_shape(tensor)[-2 if tensor.format.endswith("C0") and len(tensor.shape) > 2 else -1]
