"""An array that implements a part of NumPy's interface by adding passes to a program.

Elementwise functions build an expression, and changes of shape only change its views. An expression is
evaluated when a product, a reduction or a result needs it. Anything else raises an exception.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...data.tensors.formats import Shape
from .elementwise_pass import Sink, plan_elementwise_pass
from .expressions import Expression, load_view
from .product_pass import plan_product
from .program import UNCHECKED_RANGE, Program
from .records import FLOAT_DTYPES, LANES, UFUNCS, Access
from .views import UntraceableError, View, classify_access, merge_axes

_MAX_REDUCED_TERMS = 1 << 16  # each lane sums its terms in sequence, so longer sums would drift
_ALIASING_PITCH = 128
_MAX_UNROLLED_TERMS = 32
_MIN_BROADCAST_FACTOR = 4  # an operand that is repeated this often is evaluated before it is broadcast
_PREDICATES = ("less", "less_equal", "equal")
_COMPOSITE_UFUNCS: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "not_equal": lambda a, b: np.logical_not(np.equal(a, b)),
    "isnan": lambda x: np.not_equal(x, x),
    "logical_not": lambda x: np.equal(x, 0),
    "logical_and": lambda a, b: np.not_equal(np.where(a, b, 0.0), 0),
    "logical_or": lambda a, b: np.not_equal(np.where(a, 1.0, b), 0),
}


def _infer_shape(shape: Shape, function: Callable[[np.ndarray], np.ndarray]) -> Shape:
    """Return the shape that NumPy's `function` gives, which also validates its arguments."""
    return function(np.broadcast_to(np.False_, shape)).shape


class TracedArray(NDArrayOperatorsMixin):
    """Its dtype is float32 or bool. If `is_shared`, NumPy would share its memory, so it is read-only."""

    def __init__(
        self, program: Program, expression: Expression, is_bool: bool = False, is_shared: bool = False
    ) -> None:
        self.program, self.expression, self.is_shared = program, expression, is_shared
        self.dtype, self.shape = np.dtype(bool if is_bool else np.float32), expression.shape
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise UntraceableError("a branch depends on the data")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise UntraceableError("a function needs the data")

    def _wrap_view(self, view: View) -> TracedArray:
        return TracedArray(self.program, load_view(view), self.dtype == bool)

    def _convert_operand(self, value: Any) -> TracedArray:
        if isinstance(value, TracedArray):
            return value
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" or not array.size:
            raise UntraceableError(f"an operand has dtype {array.dtype} and shape {list(array.shape)}")
        if array.size == 1:
            return TracedArray(
                self.program, Expression(array.shape, scalar=array.item()), array.dtype == bool
            )
        return TracedArray(self.program, load_view(self.program.add_literal(array)), array.dtype == bool)

    def store_into(self, view: View, range_index: int = UNCHECKED_RANGE) -> None:
        self.program.passes.append(
            plan_elementwise_pass(self.program, self.expression, Sink(view, range_index))
        )

    def evaluate_view(self, dtypes: Sequence[str] = ("float32",)) -> View:
        """Return a view of the values in one of `dtypes`, which include float32."""
        view = self.expression.view
        if not view or view.dtype not in dtypes:
            self.store_into(view := self.program.allocate_buffer(self.shape))
            self.expression.replace_with_view(view)
        return view

    def round_to(self, dtype: str) -> TracedArray:
        if dtype in ("float32", "bool"):
            return TracedArray(self.program, self.expression, dtype == "bool")
        rounded = Expression(
            self.shape, ("round", dtype), (self.expression,), range_index=self.program.add_range()
        )
        return TracedArray(self.program, rounded)

    def _apply_elementwise(self, name: str, *values: Any) -> TracedArray:
        operands = list(map(self._convert_operand, values))
        if name not in _PREDICATES and all(operand.dtype == bool for operand in operands[name == "where" :]):
            raise UntraceableError(f"the result of {name} is not a float")
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        for operand in operands:
            if operand.expression.operation and operand.size * _MIN_BROADCAST_FACTOR <= prod(shape):
                operand.evaluate_view()
        expression = Expression(shape, (name,), tuple(operand.expression for operand in operands))
        return TracedArray(self.program, expression, name in _PREDICATES)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        name = ufunc.__name__
        if method != "__call__" or options:
            raise UntraceableError(f"{name}.{method} has the options {list(options)}")
        if name == "matmul":
            result = _multiply_matrices(*map(self._convert_operand, inputs))
        elif name in UFUNCS:
            result = self._apply_elementwise(name, *inputs)
        else:
            result = _COMPOSITE_UFUNCS[name](*inputs)
        if out is None:
            return result
        [target] = out
        is_writable = isinstance(target, TracedArray) and not target.is_shared
        if not is_writable or (target.shape, target.dtype) != (result.shape, result.dtype):
            raise UntraceableError(f"{name} writes to shared memory")
        target.expression = result.expression
        return target

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, options: Any
    ) -> Any:
        if function is np.where:
            return self._apply_elementwise("where", *arguments)
        return _FUNCTIONS[function](*arguments, **options)

    def _transform_views(self, shape: Shape, transform: Callable[[View], View | None]) -> TracedArray:
        if not prod(shape):
            raise UntraceableError(f"a view has shape {list(shape)}")
        if not (expression := self.expression.transform_views(shape, transform)):
            expression = self.copy().expression.transform_views(shape, transform)
            assert expression
        self.is_shared = True
        return TracedArray(self.program, expression, self.dtype == bool, is_shared=True)

    def copy(self) -> TracedArray:
        self.store_into(view := self.program.allocate_buffer(self.shape))
        return self._wrap_view(view)

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        if np.dtype(dtype) != np.float32:
            raise UntraceableError(f"an array is converted to {dtype}")
        self.is_shared |= not copy
        return TracedArray(self.program, self.expression, is_shared=not copy)

    def reshape(self, *sizes: Any) -> TracedArray:
        shape = _infer_shape(self.shape, lambda array: array.reshape(*sizes))
        return self._transform_views(shape, lambda view: view.reshape_axes(shape))

    def transpose(self, *axes: Any) -> TracedArray:
        order = _infer_shape(tuple(range(1, self.ndim + 1)), lambda array: array.transpose(*axes))
        shape = tuple(self.shape[position - 1] for position in order)
        return self._transform_views(
            shape, lambda view: view.transpose_axes(position - 1 for position in order)
        )

    def _reorder_axes(self, function: Callable[[np.ndarray], np.ndarray]) -> TracedArray:
        """Apply the permutation of NumPy's `function`, which is observed on axes of distinct sizes."""
        return self.transpose([size - 1 for size in _infer_shape(tuple(range(1, self.ndim + 1)), function)])

    def swapaxes(self, first: int, second: int) -> TracedArray:
        return self._reorder_axes(lambda array: array.swapaxes(first, second))

    @property
    def T(self) -> TracedArray:  # noqa: N802 (NumPy's name)
        return self.transpose()

    def _select_indices(self, position: int, indices: slice | np.ndarray) -> TracedArray:
        size = len(np.arange(self.shape[position])[indices])
        shape = (*self.shape[:position], size, *self.shape[position + 1 :])
        return self._transform_views(shape, lambda view: view.select_indices(position, indices))

    def take(self, indices: np.ndarray, axis: int) -> TracedArray:
        position = normalize_axis_index(axis, self.ndim)
        shape = (*self.shape[:position], *indices.shape, *self.shape[position + 1 :])
        return self._select_indices(position, indices.ravel()).reshape(shape)

    def __getitem__(self, key: Any) -> TracedArray:
        parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
        if not all(part is ... or type(part) in (int, slice) for part in parts):
            raise UntraceableError("an index is an array")
        shape, result, position = _infer_shape(self.shape, lambda array: array[key]), self, 0
        for part in parts:
            if part is ...:
                position += self.ndim - len(parts)
            elif part != slice(None):
                result = result._select_indices(
                    position, part if isinstance(part, slice) else np.array([part])
                )
            position += 1
        return result.reshape(shape)

    def scan_steps(
        self, compute_step: Callable[..., Any], state: Sequence[Any], *others: Any
    ) -> list[TracedArray]:
        """Trace one step of a loop over the first axis, and repeat its passes. See `recurrent.scan_steps`."""
        program, step_count = self.program, len(self)
        histories = [program.allocate_buffer((step_count + 1, *part.shape)) for part in state]
        for part, history in zip(state, histories, strict=True):
            self._convert_operand(part).store_into(history.select_indices(0, slice(1)))
        sequences = [self._convert_operand(array).evaluate_view() for array in (self, *others)]
        cursors = {program.add_slot(): view for view in (*sequences, *histories)}
        current = [View(slot, 0, view.dtype, view.axes[1:]) for slot, view in cursors.items()]
        arrays = [TracedArray(program, load_view(view), is_shared=True) for view in current]
        first_pass, count = len(program.passes), len(sequences)
        next_state = compute_step(arrays[count:], *arrays[:count])
        for part, view in reversed([*zip(next_state, current[count:], strict=True)]):
            part.store_into(target := view._replace(offset=prod(view.shape)))
            part.expression.replace_with_view(target)  # earlier parts are computed from later ones
        program.repeat_passes(first_pass, step_count, cursors)
        return [TracedArray(program, load_view(history)) for history in histories]

    def _reduce_axes(self, name: str, axis: Any, keepdims: bool) -> TracedArray:
        axes = sorted(normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim))
        kept = [position for position in range(self.ndim) if position not in axes]
        sizes = [1 if position in axes else size for position, size in enumerate(self.shape)]
        if self.dtype == bool:
            raise UntraceableError("booleans are reduced")
        is_shared = self.is_shared
        if axes == [self.ndim - 1]:
            rows = self
        else:
            rows = self.transpose(*kept, *axes).reshape(*(sizes[position] for position in kept), -1)
        result = _reduce_rows(rows, name).reshape(
            sizes if keepdims else [sizes[position] for position in kept]
        )
        self.is_shared, result.is_shared = is_shared, False
        return result

    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TracedArray:
        """The routines sum in float32 for every float `dtype`, in partial sums that limit the error."""
        return self._reduce_axes("add", axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> TracedArray:
        return self._reduce_axes("maximum", axis, keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> TracedArray:
        total = self.sum(axis, keepdims=keepdims)
        return total / (self.size // total.size)


def _reduce_rows(rows: TracedArray, name: str) -> TracedArray:
    """Return the reduction of the last axis, in any shape."""
    program, expression, term_count = rows.program, rows.expression, rows.shape[-1]
    if term_count > _MAX_REDUCED_TERMS:
        raise UntraceableError(f"a reduction has {term_count:,} terms")
    view = expression.view
    if view and rows.size > term_count and classify_access(view.axes[-1]) == Access.INDEXED:
        if name == "add" and view.dtype in FLOAT_DTYPES:
            matrices = rows.reshape([size for size in rows.shape if size > 1]).swapaxes(-1, -2)
            return np.ones((1, term_count), np.float32) @ matrices  # pyright: ignore[reportReturnType]
        if term_count <= _MAX_UNROLLED_TERMS:
            return reduce(getattr(np, name), (rows[..., term] for term in range(term_count))).copy()
    sinks = [Sink(program.allocate_buffer((*rows.shape[:-1], 1)), reduction=name)]
    # The terms of a softmax are needed again, and are cheaper to load than to compute.
    keeps_terms = expression.operation == ("exp",)
    sinks += [Sink(program.allocate_buffer(rows.shape))] if keeps_terms else []
    program.passes.append(plan_elementwise_pass(program, expression, *sinks))
    if keeps_terms:
        expression.replace_with_view(sinks[1].view)
    return rows._wrap_view(sinks[0].view)


def _multiply_matrices(left: TracedArray, right: TracedArray) -> TracedArray:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2] or left.dtype == bool:
        raise UntraceableError(f"shapes {list(left.shape)} and {list(right.shape)} are not float matrices")
    return left._wrap_view(
        plan_product(left.program, left.evaluate_view(), right.evaluate_view(FLOAT_DTYPES))
    )


def _sum_depthwise(subscripts: str, windows: TracedArray, weights: Any) -> TracedArray:
    """Trace the one form of `einsum` that sums each channel's window."""
    weights = windows._convert_operand(weights)
    view, count = windows.evaluate_view(), weights.ndim
    is_depthwise = re.fullmatch(r"\.\.\.(\w+)(\w),\1\2->\.\.\.\2", subscripts)
    if (
        not is_depthwise
        or view.shape[-count:] != weights.shape
        or classify_access(view.axes[-1]) != Access.CONTIGUOUS
    ):
        raise UntraceableError(f"einsum has the subscripts {subscripts}")
    left = view._replace(axes=(merge_axes(view.axes[:-count]), merge_axes(view.axes[-count:-1])))
    right = weights.reshape(-1, weights.shape[-1]).evaluate_view(FLOAT_DTYPES)
    sums = windows._wrap_view(plan_product(windows.program, left, right, view.axes[-1]))
    return sums.reshape(*windows.shape[:-count], -1)


def _slide_windows(x: TracedArray, window_shape: Shape, axis: Sequence[int]) -> TracedArray:
    """Overlapping windows share one float32 copy of `x`."""
    x.is_shared = True
    view = x.expression.view if prod(window_shape) == 1 else None
    if not view:
        view = x.evaluate_view()
        view = x.copy().evaluate_view() if any(view.axes[position].table for position in axis) else view
    for position, size in zip(axis, window_shape, strict=True):
        window = view.select_indices(position, slice(size)).axes[position]
        view = view.select_indices(position, slice(max(0, x.shape[position] - size + 1)))
        view = view._replace(axes=(*view.axes, window))
    return TracedArray(x.program, load_view(view), x.dtype == bool, is_shared=True)


def _pad_array(x: TracedArray, pad_width: Any, *, constant_values: float = 0) -> TracedArray:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    # Rows whose distance is a large power of two would compete for the same cache lines.
    pitch = shape[-1] if shape[-1] % _ALIASING_PITCH else shape[-1] + LANES
    padded = interior = x.program.allocate_buffer((*shape[:-1], pitch)).select_indices(
        x.ndim - 1, slice(shape[-1])
    )
    for position, (before, after) in enumerate(widths):
        if before or after:
            border = interior.select_indices(
                position, np.r_[:before, shape[position] - after : shape[position]]
            )
            x._convert_operand(constant_values).store_into(border)
            interior = interior.select_indices(position, slice(before, shape[position] - after))
    x.store_into(interior)
    return x._wrap_view(padded)


class _Concatenation(TracedArray):
    """Its parts are written straight to their target. Any other use evaluates it into a buffer."""

    def __init__(self, arrays: Sequence[Any], axis: int = 0) -> None:
        first = next(array for array in arrays if isinstance(array, TracedArray))
        self._axis = position = normalize_axis_index(axis, first.ndim)
        self._parts = [(part := first._convert_operand(array)).astype(np.float32) for array in arrays]
        other_sizes = {(*part.shape[:position], *part.shape[position + 1 :]) for part in self._parts}
        if len(other_sizes) > 1 or first.dtype == bool or part.dtype == bool:
            raise UntraceableError("the parts are not floats of matching shapes")
        self._bounds = [0, *accumulate(part.shape[position] for part in self._parts)]
        self.shape = (*first.shape[:position], self._bounds[-1], *first.shape[position + 1 :])
        self.program, self.dtype, self.ndim, self.size = (
            first.program,
            first.dtype,
            first.ndim,
            prod(self.shape),
        )
        self.is_shared = True

    @cached_property
    def expression(self) -> Expression:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.copy().expression

    def store_into(self, view: View, range_index: int = UNCHECKED_RANGE) -> None:
        for part, bounds in zip(self._parts, pairwise(self._bounds), strict=True):
            part.store_into(view.select_indices(self._axis, slice(*bounds)), range_index)


def _stack_arrays(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    position = normalize_axis_index(axis, arrays[0].ndim + 1)
    return _Concatenation([array[*[slice(None)] * position, None] for array in arrays], position)


def _split_array(x: TracedArray, sections: Any, axis: int = 0) -> list[TracedArray]:
    position = normalize_axis_index(axis, x.ndim)
    return [
        x._select_indices(position, indices) for indices in np.split(np.arange(x.shape[position]), sections)
    ]


def _broadcast_array(x: TracedArray, shape: Shape) -> TracedArray:
    shape = _infer_shape(x.shape, lambda array: np.broadcast_to(array, shape))
    return x._transform_views(shape, lambda view: view.broadcast_to(shape))


def _keep_array(x: Any) -> Any:
    """The layout of a traced array cannot be observed."""
    return x


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.asarray: _keep_array,
    np.ascontiguousarray: _keep_array,
    np.broadcast_to: _broadcast_array,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.concatenate: _Concatenation,
    np.einsum: _sum_depthwise,
    np.hsplit: lambda x, sections: _split_array(x, sections, min(1, x.ndim - 1)),
    np.lib.stride_tricks.sliding_window_view: _slide_windows,
    np.moveaxis: lambda x, source, target: x._reorder_axes(lambda array: np.moveaxis(array, source, target)),
    np.pad: _pad_array,
    np.split: _split_array,
    np.stack: _stack_arrays,
}
