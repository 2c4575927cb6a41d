"""Tensors in memory as one table of offsets per axis, which describes strided and blocked layouts alike."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from ...data.tensors.formats import (
    FRACTAL_NZ,
    FRACTAL_Z,
    NC1HWC0,
    NC1HWC0_C04,
    ND,
    NHWC,
    Shape,
    compute_storage_shape,
)
from .records import LANES, Access

MAX_ELEMENTS = 1 << 30  # of one buffer, because offsets are int32
_MAX_TABLE_LENGTH = 1 << 22
_CACHED_TABLES = 256


class UntraceableError(Exception):
    """The routines cannot express this computation, so NumPy must run it."""


class Axis(NamedTuple):
    """The element offset of each index. The first offset is 0."""

    size: int
    stride: int
    table: bytes = b""  # int32; only if the offsets are not multiples of `stride`

    def list_offsets(self) -> np.ndarray:
        if self.size > _MAX_TABLE_LENGTH:
            raise UntraceableError(f"an axis has {self.size:,} elements")
        return np.frombuffer(self.table, np.int32) if self.table else np.arange(self.size) * self.stride


UNIT_AXIS = Axis(1, 0)


def create_axis(offsets: np.ndarray) -> Axis:
    offsets = offsets - offsets[0]
    stride = int(offsets[1]) if len(offsets) > 1 else 0
    if (np.diff(offsets) == stride).all():
        return Axis(len(offsets), stride)
    return Axis(len(offsets), 0, offsets.astype(np.int32).tobytes())


@lru_cache(_CACHED_TABLES)
def create_blocked_axis(size: int, block_size: int, block_stride: int) -> Axis:
    blocks, lanes = np.divmod(Axis(size, 1).list_offsets(), block_size)
    return create_axis(blocks * block_stride + lanes)


@lru_cache(_CACHED_TABLES)
def merge_axes(axes: tuple[Axis, ...]) -> Axis:
    """Return the axis that runs over all indices of `axes`, with the last one innermost."""
    merged = UNIT_AXIS
    for axis in axes:
        size = merged.size * axis.size
        if 1 in (merged.size, axis.size):
            merged = axis if axis.size > 1 else merged
        elif not (merged.table or axis.table) and merged.stride == axis.size * axis.stride:
            merged = Axis(size, axis.stride)
        elif size > _MAX_TABLE_LENGTH:
            raise UntraceableError(f"an axis has {size:,} elements")
        else:
            merged = create_axis(np.add.outer(merged.list_offsets(), axis.list_offsets()).ravel())
    return merged


def _split_axis(axis: Axis, sizes: Shape) -> list[Axis] | None:
    if len(sizes) == 1:
        return [axis]
    if not axis.table:
        return [Axis(size, axis.stride * prod(sizes[index + 1 :])) for index, size in enumerate(sizes)]
    offsets = axis.list_offsets()
    parts = [create_axis(offsets[:: prod(sizes[index + 1 :])][:size]) for index, size in enumerate(sizes)]
    return parts if merge_axes(tuple(parts)) == axis else None


@lru_cache(_CACHED_TABLES)
def classify_access(axis: Axis) -> Access:
    """Return where the lanes of a vector along `axis` are."""
    if axis.table:
        steps = np.diff(axis.list_offsets())
        steps[LANES - 1 :: LANES] = 1
        return Access.CONTIGUOUS if (steps == 1).all() else Access.INDEXED
    if axis.size == 1 or axis.stride == 1:
        return Access.CONTIGUOUS
    return Access.INDEXED if axis.stride else Access.BROADCAST


@lru_cache(_CACHED_TABLES)
def create_table(axis: Axis, length: int = 0) -> np.ndarray:
    """Return the offsets as int32, extended to `length` with copies of the last one."""
    offsets = axis.list_offsets()
    table = np.full(max(length, axis.size), offsets[-1], np.int32)
    table[: axis.size] = offsets
    return table


def create_dense_axes(shape: Shape, element_stride: int = 1) -> tuple[Axis, ...]:
    return tuple(
        Axis(size, element_stride * prod(shape[index + 1 :])) if size > 1 else UNIT_AXIS
        for index, size in enumerate(shape)
    )


def create_storage_axes(shape: Shape, dtype: str, format: str, groups: int) -> tuple[Axis, ...] | None:
    """Return the axes of a stored tensor, or None if an offset in `format` is not a sum over the axes."""
    if format in (ND, NHWC) or not shape:
        return create_dense_axes(shape)
    storage = compute_storage_shape(shape, dtype, format, groups)
    c0 = storage[-1]
    if format in (NC1HWC0, NC1HWC0_C04):
        channels = create_blocked_axis(shape[1], c0, prod(storage[2:]))
        return *create_dense_axes(shape[:1], prod(storage[1:])), channels, *create_dense_axes(shape[2:], c0)
    if format == FRACTAL_NZ and len(shape) > 1:
        batch_axes = create_dense_axes(shape[:-2], prod(storage[-4:]))
        return *batch_axes, Axis(shape[-2], c0), create_blocked_axis(shape[-1], c0, prod(storage[-3:]))
    if format == FRACTAL_Z and len(shape) == 2:
        return create_blocked_axis(shape[0], c0, prod(storage[1:])), Axis(shape[1], c0)
    if format == FRACTAL_Z and groups == 1 and len(shape) > 2:
        tap_stride = prod(storage[1:])
        channels = create_blocked_axis(shape[1], c0, prod(shape[2:]) * tap_stride)
        return Axis(shape[0], c0), channels, *create_dense_axes(shape[2:], tap_stride)
    return None


class View(NamedTuple):
    slot: int  # the index of its base address
    offset: int  # in elements
    dtype: str
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    def transpose_axes(self, order: Iterable[int]) -> View:
        return self._replace(axes=tuple(self.axes[index] for index in order))

    def broadcast_to(self, shape: Shape) -> View:
        axes = zip((UNIT_AXIS,) * (len(shape) - len(self.axes)) + self.axes, shape, strict=True)
        return self._replace(axes=tuple(axis if axis.size == size else Axis(size, 0) for axis, size in axes))

    def select_indices(self, position: int, indices: slice | np.ndarray) -> View:
        offsets = self.axes[position].list_offsets()[indices]
        if not len(offsets):
            raise UntraceableError("a slice is empty")
        axes = (*self.axes[:position], create_axis(offsets), *self.axes[position + 1 :])
        return self._replace(offset=self.offset + int(offsets[0]), axes=axes)

    def reshape_axes(self, shape: Sequence[int]) -> View | None:
        """Return None if the elements must be copied to get `shape`."""
        old_axes, new_axes = [axis for axis in self.axes if axis.size > 1], []
        sizes = [size for size in shape if size > 1]
        while sizes:
            merged, parts = [old_axes.pop(0)], [sizes.pop(0)]
            while (count := prod(axis.size for axis in merged)) != prod(parts):
                if count < prod(parts):
                    merged.append(old_axes.pop(0))
                else:
                    parts.append(sizes.pop(0))
            if (axes := _split_axis(merge_axes(tuple(merged)), tuple(parts))) is None:
                return None
            new_axes += axes
        return self._replace(axes=tuple(new_axes.pop(0) if size > 1 else UNIT_AXIS for size in shape))
