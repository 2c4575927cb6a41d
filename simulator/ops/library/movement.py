"""Ops that copy or reorder elements without changing them."""

from math import prod
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL, FRACTAL_NZ, FRACTAL_Z, Shape
from ..base import Attrs, AxisMap, Invalid, Op, Operand, Operands, map_unchanged_axis, normalize_axes
from ..cost.describe import describe_movement, get_nonscalar_shape
from ..kernel.workload import BUFFER_BLOCK_BYTES
from ..registry import register, register_work_classes
from ..work import KernelCall, Work, find_largest

FILTER_PASSES = 24  # to interleave a filter's taps with its channels
MIN_TRANSDATA_RUN = 64  # elements; TransData processes shorter rows in groups


class Movement(Op):
    exact = True

    def elements(self, attrs: Attrs, inputs: Operands, output: Operand) -> int:
        return output.storage_size


class Selection(Movement):
    """Reads no more of its first input than it writes."""

    only_moves = selects = True

    def bytes_read(self, inputs: Operands, output: Operand) -> list[int]:
        source_bytes, *other_bytes = super().bytes_read(inputs, output)
        return [min(source_bytes, output.nbytes), *other_bytes]


class Copy(Movement):
    only_moves = True

    def __init__(self, name: str, unit: Any, *, passes: float = 0, timed_as: str = "") -> None:
        self.name, self.unit, self.passes, self.timed_as = name, unit, passes, timed_as

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        return [Operand(x.shape, x.dtype)]

    def sliceable(self, attrs: Attrs, inputs: Operands, output: Operand) -> tuple[int, ...]:
        return (0,) if output.rank else ()

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        return x

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, ())


class TransData(Copy):
    """Loading and storing its operands converts the format."""

    converts_format = True
    preserves_mask = True


class Transpose(Movement):
    name = "Transpose"
    only_moves = True
    passes = 3
    permutes_axes = True
    preserves_mask = True

    def get_permutation(self, attrs: Attrs, rank: int) -> tuple[int, ...]:
        order = normalize_axes(attrs.get("perm", range(rank - 1, -1, -1)), rank)
        if len(order) != rank:
            raise Invalid(f"perm {list(order)} does not match rank {rank}")
        return order

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        return [Operand(tuple(x.shape[axis] for axis in self.get_permutation(attrs, x.rank)), x.dtype)]

    def is_view(self, attrs: Attrs, inputs: Operands, output: Operand) -> bool:
        moved = [axis for axis in self.get_permutation(attrs, output.rank) if inputs[0].shape[axis] != 1]
        return moved == sorted(moved)

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.get_permutation(attrs, x.ndim))

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return AxisMap([axis], [self.get_permutation(attrs, inputs[0].rank).index(axis)])


class DepthToSpace(Movement):
    name = "DepthToSpace"
    passes = 2

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        block = attrs["blocksize"]
        if x.rank != 4 or block < 1 or x.shape[1] % block**2:
            raise Invalid(f"{list(x.shape)} must be 4-D with channels divisible by blocksize {block} squared")
        batch, channels, height, width = x.shape
        return [Operand((batch, channels // block**2, height * block, width * block), x.dtype)]

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        block, (batch, _, height, width) = attrs["blocksize"], x.shape
        if attrs.get("mode") == "CRD":
            blocks = x.reshape(batch, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
        else:
            blocks = x.reshape(batch, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
        return blocks.reshape(batch, -1, height * block, width * block)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, (1, 2, 3))


class SpaceToDepth(Movement):
    name = "SpaceToDepth"
    timed_as = "DepthToSpace"
    passes = 2

    def infer(self, attrs: Attrs, x: Operand) -> list[Operand]:
        block = attrs["blocksize"]
        if x.rank != 4 or block < 1 or x.shape[2] % block or x.shape[3] % block:
            raise Invalid(f"{list(x.shape)} must be 4-D with height and width divisible by blocksize {block}")
        batch, channels, height, width = x.shape
        return [Operand((batch, channels * block**2, height // block, width // block), x.dtype)]

    def compute(self, attrs: Attrs, x: np.ndarray) -> np.ndarray:
        block = attrs["blocksize"]
        height, width = x.shape[2] // block, x.shape[3] // block
        order = (0, 1, 3, 5, 2, 4) if attrs.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
        blocks = x.reshape(*x.shape[:2], height, block, width, block)
        return blocks.transpose(order).reshape(len(x), -1, height, width)

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        return map_unchanged_axis(outputs, port, axis, (1, 2, 3))


def compare_trailing_axes(first: Shape, second: Shape) -> tuple[int, int]:
    """Return the size of the trailing axes that two shapes share, and the smaller dim of the next axis."""
    shared_size = 1
    for first_dim, second_dim in zip(reversed(first), reversed(second), strict=False):
        if first_dim != second_dim:
            return shared_size, min(first_dim, second_dim)
        shared_size *= first_dim
    return shared_size, 1


def describe_copy(call: KernelCall) -> Work:
    main = find_largest(call.inputs)
    if call.outputs and call.outputs[0].size < main.size:
        main = call.outputs[0]
    run_length = main.shape[-1] if call.op.name == "Triangle" and main.shape else 0
    return describe_movement(call, main, run_length, read=main.nbytes, written=main.nbytes)


def describe_transdata(call: KernelCall) -> Work:
    source, target = call.inputs[0], call.first_output
    is_packing = len(target.shape) > len(source.shape) or target.format == FRACTAL_Z
    plain, blocked = (source, target) if is_packing else (target, source)
    is_nz, is_z = blocked.format == FRACTAL_NZ, blocked.format.startswith(FRACTAL_Z)
    name, kind, passes = "TransData5HD", call.op.kind, call.op.passes
    # FRACTAL_NZ keeps the innermost axis. The other formats exchange it with the channel axis.
    if is_nz:
        name, kind, run_length = "TransDataNZ", "fractals", get_nonscalar_shape(plain)[-1]
    elif is_z:
        name, run_length = "TransDataZ", prod(plain.shape[1:])
        passes = FILTER_PASSES if prod(plain.shape[2:]) > 1 else passes
    else:
        run_length = prod(plain.shape[1:-1] if plain.format == "NHWC" else plain.shape[2:])
    if run_length * plain.width % BUFFER_BLOCK_BYTES:
        passes *= 2  # a second transposition aligns the rows
    if plain.width == 4 and (is_z or (blocked.shape[-1:] == (FRACTAL,) and not is_nz)):
        passes *= 2  # 16 channels of 32 bits fill two buffer blocks
    return describe_movement(
        call.with_variant(name=name, kind=kind, passes=passes),
        blocked,
        max(run_length, MIN_TRANSDATA_RUN),
        features=(is_packing, blocked.size / plain.size, get_nonscalar_shape(plain)[0], is_nz, is_z),
        padded=is_nz and blocked.size > plain.size and run_length >= MIN_TRANSDATA_RUN,
    )


def describe_transpose(call: KernelCall) -> Work:
    source, permutation = call.inputs[0], call.attrs.get("perm")
    source_dims = tuple([dim for dim in source.shape if dim > 1])
    target_dims = tuple([dim for dim in call.first_output.shape if dim > 1])
    if isinstance(permutation, list | tuple) and len(permutation) == len(source.shape):
        last_moved_axis = max([axis for axis, origin in enumerate(permutation) if origin != axis], default=-1)
        run_length = prod(source.shape[last_moved_axis + 1 :])
    elif source.format == FRACTAL_NZ:
        run_length = prod(source.shape[-3:])
    elif source_dims != target_dims or len(source_dims) < 2:
        run_length, _ = compare_trailing_axes(source_dims, target_dims)
    else:
        run_length = 1
    row_lengths = (1, *source_dims)[-1], (1, *target_dims)[-1]
    features = (run_length, *row_lengths, len(source_dims))
    # Rows that are shorter than a buffer block are transposed in the buffer, like single elements.
    if run_length * source.width >= BUFFER_BLOCK_BYTES:
        call = call.with_variant(name="TransposeRows", passes=0)
        return describe_movement(call, source, run_length, features=features)
    return describe_movement(call, source, max(FRACTAL, min(row_lengths)), features=features)


register(TransData("TransData", "vector", passes=3), Copy("MemcpyAsync", "copy", timed_as="TensorMove"))
register(Transpose(), DepthToSpace(), SpaceToDepth())
register_work_classes("copy", describe_copy, TensorMove=0)
register_work_classes("transdata", describe_transdata, TransData=2)
register_work_classes(
    "transpose", describe_transpose, Transpose=2, ConfusionTranspose=2, DepthToSpace=DepthToSpace.passes
)
