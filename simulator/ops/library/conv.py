"""Convolution as the cube computes it: a matrix product over unfolded windows."""

from math import prod
from operator import mul
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from ....data.tensors.formats import (
    FRACTAL,
    FRACTAL_Z,
    FRACTAL_Z_C04,
    NC1HWC0,
    NC1HWC0_C04,
    NHWC,
    SMALL_C0,
    ceil_div,
    count_merged_groups,
    get_c0,
    round_up,
)
from ..base import SMALL_CHANNEL_ATTRIBUTE, Attrs, Formats, Invalid, Op, Operand, Operands, get_common_dtype
from ..cost.describe import describe_product
from ..registry import register, register_work_classes
from ..work import (
    KernelCall,
    Product,
    StoredTensor,
    Work,
    count_vector_cycles,
    find_largest,
    make_stored_tensor,
)
from .matmul import (
    add_integer_sums,
    check_byte_operands,
    count_exact_terms,
    matches_padded_dim,
    subtract_zero_point,
)
from .windows import compute_transposed_geometry, compute_window_geometry

MIN_IMAGE_PIXELS = 96 * 96  # a feature map this large with one channel block is the network's input
STATISTICS_PASSES = 7  # widening, squaring and two sums, all in float32


class Conv(Op):
    name = "Conv"
    inputs = ("x", "filter", "bias?")
    unit = "cube"
    preserves_rank_and_dtype = supports_strided_output = True
    is_convolution = True
    affine_target = "filter"

    def infer(self, attrs: Attrs, x: Operand, filter: Operand, bias: Operand | None = None) -> list[Operand]:
        groups = attrs["group"]
        if x.rank < 3 or x.rank != filter.rank or groups < 1 or x.shape[1] != filter.shape[1] * groups:
            raise Invalid(
                f"input {list(x.shape)} does not match filter {list(filter.shape)} with group={groups}"
            )
        if filter.shape[0] % groups or (bias and bias.shape != filter.shape[:1]):
            raise Invalid(f"the filter count {filter.shape[0]} does not match group={groups} or the bias")
        output = compute_window_geometry(attrs, x.shape[2:], filter.shape[2:]).output
        return [Operand((x.shape[0], filter.shape[0], *output), get_common_dtype(x, filter, bias))]

    def formats(self, attrs: Attrs, inputs: Operands, output: Operand, cube_reads_nd: bool) -> Formats:
        if attrs.get(SMALL_CHANNEL_ATTRIBUTE):
            return Formats((NC1HWC0_C04, FRACTAL_Z_C04), (NC1HWC0,))
        return Formats((NC1HWC0, FRACTAL_Z), (NC1HWC0,), attrs["group"])

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return (0,)

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        x, filter, *_ = inputs
        groups, taps = attrs["group"], prod(filter.shape[2:])
        merged = count_merged_groups(filter.shape, groups, filter.dtype)
        c0 = SMALL_C0 if attrs.get(SMALL_CHANNEL_ATTRIBUTE) else get_c0(x.dtype)
        pixels = output.shape[0] * prod(output.shape[2:])
        return Product(
            batch=ceil_div(groups, merged),
            m=pixels,
            n=merged * filter.shape[0] // groups,
            k=round_up(merged * filter.shape[1], c0) * taps,
            expansion=max(1.0, pixels * taps / max(1, x.shape[0] * prod(x.shape[2:]))),
        )

    def compute(
        self, attrs: Attrs, x: np.ndarray, filter: np.ndarray, bias: np.ndarray | None = None
    ) -> np.ndarray:
        geometry = compute_window_geometry(attrs, x.shape[2:], filter.shape[2:])
        groups, (filters, channels) = attrs["group"], filter.shape[:2]
        padded = geometry.pad_input(np.moveaxis(x, 1, -1), attrs.get("offset_x", 0))
        windows, shape = geometry.unfold_windows(padded), (len(x), *geometry.output)
        if channels == 1 and filters == groups:
            taps = ascii_uppercase[: len(geometry.kernel)]
            weights = np.moveaxis(filter[:, 0], 0, -1)
            result = np.einsum(
                f"...{taps}c,{taps}c->...c", windows, np.ascontiguousarray(weights, like=weights)
            )
        else:
            depth = prod(geometry.kernel) * channels
            left = np.moveaxis(windows.reshape(*windows.shape[:-1], groups, channels), -2, 0)
            right = np.moveaxis(filter, 1, -1).reshape(groups, filters // groups, depth).swapaxes(1, 2)
            result = (
                (left.reshape(groups, prod(shape), depth) @ right).swapaxes(0, 1).reshape(*shape, filters)
            )
        return np.moveaxis(result if bias is None else result + bias, -1, 1)


class ConvTranspose(Conv):
    """A matrix product gives each input pixel's window, and the windows are added where they overlap."""

    name = "ConvTranspose"
    timed_as = "Conv2DBackpropInput"
    is_convolution = False
    supports_strided_output = False
    affine_target = ""

    def infer(self, attrs: Attrs, x: Operand, filter: Operand, bias: Operand | None = None) -> list[Operand]:
        groups = attrs["group"]
        is_compatible = x.rank == filter.rank > 2 and x.shape[1] == filter.shape[0]
        if not is_compatible or groups < 1 or x.shape[1] % groups:
            raise Invalid(
                f"input {list(x.shape)} does not match filter {list(filter.shape)} with group={groups}"
            )
        channels = filter.shape[1] * groups
        if bias and bias.shape != (channels,):
            raise Invalid(f"bias {list(bias.shape)} does not match the {channels} output channels")
        sizes = compute_transposed_geometry(attrs, x.shape[2:], filter.shape[2:])[1]
        return [Operand((x.shape[0], channels, *sizes), get_common_dtype(x, filter, bias))]

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        x, filter, *_ = inputs
        groups = attrs["group"]
        merged = count_merged_groups(filter.shape, groups, filter.dtype)
        return Product(
            batch=ceil_div(groups, merged),
            m=x.shape[0] * prod(x.shape[2:]),
            n=round_up(merged * filter.shape[1], get_c0(x.dtype)) * prod(filter.shape[2:]),
            k=merged * filter.shape[0] // groups,
        )

    def compute(self, attrs: Attrs, x: np.ndarray, filter: np.ndarray, bias: Any = None) -> np.ndarray:
        geometry, sizes = compute_transposed_geometry(attrs, x.shape[2:], filter.shape[2:])
        groups, rank, depth = attrs["group"], len(sizes), len(filter) // attrs["group"]
        left = np.moveaxis(x, 1, -1).reshape(len(x) * prod(x.shape[2:]), groups, depth).swapaxes(0, 1)
        right = np.moveaxis(filter, 1, -1).reshape(groups, depth, prod(filter.shape[1:]))
        windows = (left @ right).reshape(groups, len(x), *x.shape[2:], *geometry.kernel, filter.shape[1])
        # The axes become the batch, the input and the kernel position of each spatial axis, and the channels.
        pairs = (position for axis in range(rank) for position in (2 + axis, 2 + rank + axis))
        shape = (len(x), *map(mul, x.shape[2:], geometry.kernel, strict=True), groups * filter.shape[1])
        result = windows.transpose(1, *pairs, 0, 2 + 2 * rank).reshape(shape)
        for axis, size in enumerate(sizes):
            result = geometry.add_overlapping_windows(result, axis, size)
        return np.moveaxis(result if bias is None else result + bias, -1, 1)


class _IntegerConv(Op):
    """Adds 8-bit operands, their zero points and int32 sums to the convolution class that follows it."""

    inputs = ("x", "filter", "x_zero_point?", "filter_zero_point?", "bias?")
    preserves_rank_and_dtype = False
    affine_target = ""
    output_channel_axis = 0  # of the filter; the other one of its first two axes is summed

    def infer(self, attrs: Attrs, x: Operand, filter: Operand, *_: Any, **__: Any) -> list[Operand]:
        check_byte_operands(x, filter)
        return super().infer(attrs, x._replace(dtype="int32"), filter._replace(dtype="int32"))

    def compute(self, attrs: Attrs, *inputs: Any, **_: Any) -> np.ndarray:
        x, filter, x_zero, filter_zero, bias, *__ = *inputs, None, None, None
        axis, groups, convolve = self.output_channel_axis, attrs["group"], super().compute

        def sum_channels(channels: slice, dtype: type) -> np.ndarray:
            weights = filter[channels] if axis else filter[:, channels]
            return convolve(
                attrs,
                subtract_zero_point(x[:, channels], x_zero, 0, dtype),
                subtract_zero_point(weights, filter_zero, filter.ndim - 1 - axis, dtype),
            )

        size = count_exact_terms((x, x_zero), (filter, filter_zero)) // prod(filter.shape[2:])
        if x.shape[1] <= size * groups:
            parts = [sum_channels(slice(None), np.float32)]
        elif groups == 1 and size:
            parts = [
                sum_channels(slice(start, start + size), np.float32) for start in range(0, x.shape[1], size)
            ]
        else:
            parts = [sum_channels(slice(None), np.float64)]
        return add_integer_sums(parts, None if bias is None else bias.reshape(-1, *(1,) * (x.ndim - 2)))

    def describe_work(self, call: KernelCall) -> Work:
        """No int8 convolution has been measured, so the float16 coefficients are extrapolated."""
        return super().describe_work(call.with_variant(known=False))


class ConvInteger(_IntegerConv, Conv):
    name = "ConvInteger"
    timed_as = "Conv"


class ConvTransposeInteger(_IntegerConv, ConvTranspose):
    name = "ConvTransposeInteger"
    output_channel_axis = 1


class _FeatureMap(NamedTuple):
    images: int
    channels: int  # with padding
    pixels: int  # per image
    line: int  # pixels along the innermost spatial axis


def _parse_feature_map(tensor: StoredTensor) -> _FeatureMap:
    shape, format = tensor.shape, tensor.format
    if len(shape) < 3:
        raise Invalid(f"{list(shape)} is not the shape of a feature map")
    if format == "NDC1HWC0":
        channels = shape[2] * shape[-1]
    elif format.startswith("NC1HWC0"):
        channels = shape[1] * shape[-1]
    else:
        channels = shape[-1] if format.endswith("HWC") else shape[1]
    line = shape[-2] if format.endswith(("C0", "C04", "HWC")) else shape[-1]
    block = shape[-1] if "C0" in format else FRACTAL
    return _FeatureMap(shape[0], round_up(channels, block), tensor.size // (shape[0] * channels), line)


def _infer_filter_matrix(filter: StoredTensor, x: _FeatureMap, y: _FeatureMap) -> tuple[int, int, int]:
    """Return the number of independent matrices in `filter`, and their N and K. It maps `x` to `y`."""
    shape = filter.shape
    if filter.format.startswith(FRACTAL_Z) and len(shape) == 4:
        n = min(shape[1] * shape[2], round_up(y.channels, FRACTAL))
        matrix_count = max(1, round(y.channels / n))
        return matrix_count, n, max(1, filter.size // (n * matrix_count))
    if filter.format.startswith("C1HWNC"):
        return shape[0], FRACTAL, prod(shape[1:3]) * FRACTAL
    if len(shape) < 3:
        raise Invalid(f"{list(shape)} is not the shape of a filter")
    if filter.format == "HWCN":
        group_channels, taps = shape[-2], prod(shape[:-2])
    elif filter.format.endswith("HWC"):
        group_channels, taps = shape[-1], prod(shape[1:-1])
    elif len(shape) == 3 and x.line < x.pixels:
        group_channels, taps = 1, prod(shape[1:])
    else:
        group_channels, taps = shape[1], prod(shape[2:])
    padded_channels = round_up(group_channels, FRACTAL)
    matrix_count = max(1, x.channels // padded_channels)
    return matrix_count, ceil_div(y.channels, matrix_count), padded_channels * taps


def _extract_features(product: Product, x: _FeatureMap, y: _FeatureMap, taps: float) -> tuple[float, ...]:
    return x.images, x.channels, y.channels, y.pixels, taps, x.pixels / y.pixels, product.batch, y.line


def _add_window_loads(work: Work, x: _FeatureMap, y: _FeatureMap, taps: float) -> Work:
    """Each channel block of each image is one transfer. A window of several taps is unfolded by im2col."""
    burst_count = x.images * (x.channels + y.channels) / FRACTAL
    return work._replace(bursts=burst_count, window_stride=max(1, x.line / y.line) if taps > 1 else 0)


def _split_by_image(work: Work, product: Product, image_count: int) -> Work:
    """A fused step restarts for each channel block of each image."""
    run_count = work.op.fused_passes * image_count * product.batch * product.n / FRACTAL
    return work._replace(pixels=product.m // image_count, runs=run_count, run_bytes=2 * FRACTAL)


def _infer_aipp_result(source: StoredTensor, filter: StoredTensor) -> StoredTensor:
    """Return the feature map that AIPP writes to L1 for the raw image `source`."""
    is_small = filter.format == FRACTAL_Z_C04
    sides = source.shape[1:-1] if source.format == NHWC else source.shape[2:]
    shape = (source.shape[0], 1, *sides, SMALL_C0 if is_small else get_c0(filter.dtype))
    return make_stored_tensor(shape, filter.dtype, NC1HWC0_C04 if is_small else NC1HWC0)


def describe_conv(call: KernelCall) -> Work:
    """Profilers record no strides or groups, so these rules infer them from the shapes."""
    if len(call.inputs) < 2:
        raise Invalid("a convolution requires an input and a filter")
    source, filter, *others = call.inputs
    if source.dtype == "uint8" and source.format in (NHWC, "NCHW") and filter.format.startswith(FRACTAL_Z):
        image = _infer_aipp_result(source, filter)
        return describe_conv(call._replace(inputs=(image, filter, *others))).with_aipp(source, image)
    x = _parse_feature_map(source)
    if call.outputs:
        y = _parse_feature_map(find_largest(call.outputs))
    else:
        stride = prod(call.attrs.get("strides") or call.attrs.get("stride") or (1,))
        y = x._replace(channels=round_up(filter.shape[0], FRACTAL), pixels=ceil_div(x.pixels, stride))
    matrix_count, n, k = _infer_filter_matrix(filter, x, y)
    taps = max(1, k * matrix_count / x.channels)
    product = Product(matrix_count, y.images * y.pixels, n, k, max(1, taps * y.pixels / x.pixels))
    if matrix_count == x.pixels == y.pixels == 1:
        # ATC replaces a convolution of one pixel, so the images share fractals.
        call = call.with_variant(name="FullyConnection", kind="matmul")
        return describe_product(call, source, product, filter.nbytes, features=product.dims)
    if matrix_count > 1:
        call = call.with_variant(name="GroupedConv", kind="depthwise")
    elif len(call.outputs) == 3:
        call = call.with_variant(name="ConvWithStatistics", fused_passes=STATISTICS_PASSES)
    elif x.channels <= FRACTAL and taps > 1 and x.pixels >= MIN_IMAGE_PIXELS:
        call = call.with_variant(name="ImageConv")
    work = describe_product(call, source, product, filter.nbytes, _extract_features(product, x, y, taps))
    return _split_by_image(_add_window_loads(work, x, y, taps), product, x.images)


def describe_input_gradient(call: KernelCall) -> Work:
    """A convolution over the gradient, which is dilated with zeros if the stride is above 1."""
    tensors = [tensor for tensor in call.inputs if len(tensor.shape) > 2]
    if len(tensors) < 2 or not call.outputs:
        raise Invalid("the kernel requires a gradient, a filter and an output")
    gradient, filter, *_ = tensors
    if gradient.format.startswith(FRACTAL_Z) or gradient.shape[0] != call.outputs[0].shape[0]:
        gradient, filter = filter, gradient
    x, y = _parse_feature_map(find_largest(call.outputs)), _parse_feature_map(gradient)
    matrix_count, n, k = _infer_filter_matrix(filter, x, y)
    taps = max(1, round(k * matrix_count / x.channels))
    pixels = x.pixels if taps > 1 else y.pixels
    product = Product(matrix_count, x.images * pixels, ceil_div(x.channels, matrix_count), n * taps, taps)
    work = describe_product(call, gradient, product, filter.nbytes, _extract_features(product, x, y, taps))
    if x.pixels > 2 * y.pixels:
        cycles = work.vector + count_vector_cycles(1, x.images * x.pixels * y.channels, gradient.width)
        work = work._replace(op=call.op._replace(name="StridedConvBackpropInput"), vector=cycles)
    return _split_by_image(_add_window_loads(work, x, y, taps), product, x.images)


def describe_filter_gradient(call: KernelCall) -> Work:
    tensors = [tensor for tensor in call.inputs if len(tensor.shape) > 2][:2]
    filter_size = tuple(call.attrs.get("filter_size") or ()) if not call.outputs else ()
    if len(tensors) < 2 or not (call.outputs or filter_size):
        raise Invalid("the kernel requires an input, a gradient and the filter's shape")
    filter = call.outputs[-1] if call.outputs else make_stored_tensor(filter_size, tensors[0].dtype)
    x, y = map(_parse_feature_map, tensors)
    filter_count = prod(filter.shape[1:3]) if filter.format.startswith(FRACTAL_Z) else filter.shape[0]
    if x.pixels < y.pixels or (x.pixels == y.pixels and matches_padded_dim(x.channels, filter_count)):
        x, y = y, x
    matrix_count, n, k = _infer_filter_matrix(filter, x, y)
    taps = max(1, k * matrix_count / x.channels)
    product = Product(matrix_count, k, n, y.images * y.pixels, max(1, taps * y.pixels / x.pixels))
    work = describe_product(call, tensors[0], product, 0, _extract_features(product, x, y, taps))
    return _add_window_loads(work, x, y, taps)


register(Conv(), ConvInteger(), ConvTranspose(), ConvTransposeInteger())
register_work_classes("conv", describe_conv, Conv=1)
register_work_classes("conv_input_grad", describe_input_gradient, Conv2DBackpropInput=1)
register_work_classes("conv_filter_grad", describe_filter_gradient, Conv2DBackpropFilter=1, FusedDbnDw=1)
