"""Converts operands between their storage formats in device memory and the arrays that ops compute on."""

from collections.abc import Callable, Sequence

import numpy as np

from ...data.errors import DeviceFaultError, ErrorCode
from ...data.tensors.dtypes import to_numpy_dtype
from ...data.tensors.float16_cast import cast_array
from ...data.tensors.formats import pack_tensor, unpack_tensor
from ..ops.base import Invalid, InvalidDataError, Operand
from ..ops.kernel.definition import check_output_shape, get_compute_dtype, widen_array
from .operations import AccessMode, FloatException, NumericState

FP16_OVERFLOW = 65520.0  # the smallest magnitude that rounds to infinity
MIN_MASK_MAGNITUDE = 1e9  # a mask's value is at least this far below zero
_FP16_MAX = 65504.0
_FP16_NORMAL = 2.0**-14  # smaller values are subnormal and lose precision
_FP16_MAX_EXACT_INTEGER = 2048  # some larger integers cannot be represented
_SIGN_BIT, _NORMAL_BITS, _INFINITY_BITS = 0x8000, 0x0400, 0x7C00
_TOLERATED_LOSS = 0.05  # the vendor's threshold for the relative Euclidean distance


def load_operand(
    numerics: NumericState, address: int, operand: Operand, as_stored: bool = False
) -> np.ndarray:
    """Return the `operand` at `address` as a read-only array, so that no op can modify its input."""
    stored = numerics.memory.get_storage_view(address, operand, False).view()
    stored.flags.writeable = False
    dtype = operand.dtype if as_stored and operand.dtype == "float16" else get_compute_dtype(operand.dtype)
    return unpack_tensor(stored, operand.shape, operand.format, operand.groups, dtype)


def has_underflow(values: np.ndarray, largest: float) -> bool:
    """Return whether fp16 corrupts the entire tensor. `largest` is the largest magnitude in `values`."""
    if not 0 < largest < _FP16_NORMAL:
        return False
    exact = values.astype(np.float64)
    return bool(np.linalg.norm(exact - values.astype(np.float16)) > _TOLERATED_LOSS * np.linalg.norm(exact))


def _check_fp16_range(numerics: NumericState, values: np.ndarray, step: int) -> np.ndarray:
    largest = max(abs(float(values.min())), abs(float(values.max())))
    if largest < FP16_OVERFLOW:
        if has_underflow(values, largest):
            numerics.on_float_exception(FloatException.UNDERFLOW, step, values)
        elif (
            values.dtype.kind in "iu"
            and largest > _FP16_MAX_EXACT_INTEGER
            and (values.astype(np.float16) != values).any()
        ):
            numerics.on_float_exception(FloatException.ROUNDED_INTEGER, step, values)
        return values
    if largest < np.inf or (np.isfinite(values) & (np.abs(values) >= FP16_OVERFLOW)).any():
        numerics.on_float_exception(FloatException.OVERFLOW, step, values)
    else:
        numerics.on_float_exception(
            FloatException.NOT_A_NUMBER if np.isnan(largest) else FloatException.INFINITY, step, values
        )
    if not numerics.chip.saturates:
        return values
    return np.clip(np.nan_to_num(values) if np.isnan(largest) else values, -_FP16_MAX, _FP16_MAX)


def find_largest_bits(values: np.ndarray) -> int:
    """Return the bit pattern of the largest magnitude in the fp16 `values`. Integers compare faster."""
    positive, negative = int(values.view(np.int16).max()), int(values.view(np.uint16).max()) - _SIGN_BIT
    return max(positive, negative)


def narrow_values(numerics: NumericState, values: np.ndarray, dtype: str, step: int) -> np.ndarray:
    """Convert the `values` of kernel step `step` to `dtype`, with the chip's overflow behaviour."""
    result = cast_array(values, to_numpy_dtype(dtype))
    if (
        dtype == "float16"
        and values.size
        and not (values.dtype.kind == "f" and _NORMAL_BITS < find_largest_bits(result) < _INFINITY_BITS)
    ):
        checked = _check_fp16_range(numerics, widen_array(values), step)
        result = result if checked is values else cast_array(checked, result.dtype)
    if numerics.on_result:
        numerics.on_result(step, result)
    return result


def store_operand(
    numerics: NumericState, address: int, operand: Operand, values: np.ndarray, step: int
) -> None:
    result = narrow_values(numerics, check_output_shape(values, operand), operand.dtype, step)
    pack_tensor(
        result, numerics.memory.get_storage_view(address, operand, True), operand.format, operand.groups
    )


def apply_runtime_shape(bound: Operand, values: np.ndarray) -> Operand:
    """Return the output `bound`, which has its upper-bound shape, with the shape of `values` if they fit."""
    fits = values.ndim == bound.rank and values.size <= bound.size
    return bound._replace(shape=values.shape) if fits else bound


def check_no_overlap(addresses: Sequence[int], sizes: Sequence[int], modes: Sequence[AccessMode]) -> None:
    """Reject a write that overlaps another operand: cores work tile by tile, so it would corrupt data."""
    accesses = zip(addresses, sizes, modes, strict=True)
    spans = [(start, start + size, mode) for start, size, mode in accesses if size]
    for start, end, mode in spans:
        if mode != AccessMode.READ and sum(start < high and low < end for low, high, _ in spans) > 1:
            message = f"its write at {start:#x} overlaps another of its operands"
            raise DeviceFaultError(ErrorCode.OPERANDS_OVERLAP, message)


def run_kernel_checked(compute: Callable[[], None], inputs: Sequence[Operand]) -> None:
    try:
        with np.errstate(all="ignore"):
            compute()
    except InvalidDataError as error:
        raise DeviceFaultError(ErrorCode.BAD_DATA, str(error)) from error
    except (Invalid, ArithmeticError, LookupError, TypeError, ValueError) as error:
        if inputs and not inputs[0].size:
            message = f"it cannot process an empty input (input 0 has shape {list(inputs[0].shape)})"
            raise DeviceFaultError(ErrorCode.BAD_DATA, message) from error
        raise DeviceFaultError(ErrorCode.KERNEL_FAILED, f"its op failed on its operands: {error}") from error
