"""Casts between fp16 and float32 with CPU instructions. NumPy's casts are 20 times slower."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from ..process.jit import find_function_address

_LANES = 16
_MIN_ELEMENTS = 4096  # for fewer, the call costs more than it saves
_ELEMENTS_BEFORE_COMPILING = 1 << 23  # NumPy casts these in about the time that compiling takes
_CASTS = {
    (np.dtype("float16"), np.dtype("float32")): ("fpext", "half", "float"),
    (np.dtype("float32"), np.dtype("float16")): ("fptrunc", "float", "half"),
}
_LOOP_TEMPLATE = """
define void @{cast}(ptr %source, ptr %target, i64 %vectors) {{
start:
  br label %body
body:
  %index = phi i64 [0, %start], [%next, %body]
  %from = getelementptr <{lanes} x {old}>, ptr %source, i64 %index
  %to = getelementptr <{lanes} x {new}>, ptr %target, i64 %index
  %old = load <{lanes} x {old}>, ptr %from, align 1
  %new = {cast} <{lanes} x {old}> %old to <{lanes} x {new}>
  store <{lanes} x {new}> %new, ptr %to, align 1
  %next = add i64 %index, 1
  %more = icmp ult i64 %next, %vectors
  br i1 %more, label %body, label %end
end:
  ret void
}}
"""
_CastFunction = Callable[[int, int, int], None]
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_cast_element_count = 0


def _build_assembly() -> str:
    return "".join(
        _LOOP_TEMPLATE.format(cast=instruction, old=source_type, new=target_type, lanes=_LANES)
        for instruction, source_type, target_type in _CASTS.values()
    )


@cache
def _load_cast_function(cast: str) -> _CastFunction | None:
    address = find_function_address(_build_assembly, cast)
    return _SIGNATURE(address) if address else None


def sort_axes_by_stride(values: np.ndarray) -> list[int]:
    """Return the axes of `values` in memory order."""
    return sorted(range(values.ndim), key=lambda axis: -values.strides[axis])


def cast_array(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the same result as `values.astype(dtype, copy=False)`."""
    global _cast_element_count
    cast = _CASTS.get((values.dtype, dtype)) if values.size >= _MIN_ELEMENTS else None
    _cast_element_count += values.size if cast else 0
    cast_function = (
        _load_cast_function(cast[0]) if cast and _cast_element_count >= _ELEMENTS_BEFORE_COMPILING else None
    )
    if not cast_function:
        return values.astype(dtype, copy=False)
    # With its axes in memory order, a transposed array needs no copy.
    order = sort_axes_by_stride(values)
    source = np.ascontiguousarray(values.transpose(order))
    target, (vector_count, remainder) = np.empty(source.shape, dtype), divmod(source.size, _LANES)
    cast_function(source.ctypes.data, target.ctypes.data, vector_count)
    if remainder:
        target.flat[-remainder:] = source.flat[-remainder:]
    return target.transpose([order.index(axis) for axis in range(values.ndim)])
