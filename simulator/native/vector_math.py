"""Emits conversions and NumPy's ufuncs for one vector. A boolean is the float 0 or 1."""

from collections.abc import Callable, Sequence
from math import factorial, log

from .emitter import FLOAT, FLOATS, HALF, INT8, INT16, INTS, Value, make_vector_type

ELEMENT_TYPES = {"float32": FLOAT, "float16": INT16, "bfloat16": INT16, "bool": INT8}
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of a float32
_LN2_HIGH = 355 / 512  # has so few bits that its product with an exponent is exact
_EXP_SERIES = [1 / factorial(power) for power in range(7, -1, -1)]
_TANH_SERIES = [-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1]
_TANH_SERIES_LIMIT = 0.35


def widen_vector(stored: Value, dtype: str) -> Value:
    if dtype == "float16":
        return stored.convert("bitcast", make_vector_type(HALF)).convert("fpext", FLOATS)
    if dtype == "bfloat16":
        return (stored.convert("zext", INTS) << 16).convert("bitcast", FLOATS)
    return _convert_mask(stored.differs_from(0)) if dtype == "bool" else stored


def narrow_vector(x: Value, dtype: str) -> Value:
    """Round to the nearest even value."""
    if dtype == "float16":
        return x.convert("fptrunc", make_vector_type(HALF)).convert("bitcast", make_vector_type(INT16))
    if dtype == "bfloat16":
        bits = x.convert("bitcast", INTS)
        rounded = x.emitter.select(x.equals(x), bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        return (rounded >> 16).convert("trunc", make_vector_type(INT16))
    return x.differs_from(0.0).convert("zext", make_vector_type(INT8)) if dtype == "bool" else x


def _convert_mask(mask: Value) -> Value:
    return mask.emitter.select(mask, mask.emitter.make_constant(1.0, FLOATS), 0.0)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.emitter.make_constant(coefficients[0], FLOATS)
    for coefficient in coefficients[1:]:
        total = x.emitter.call_intrinsic("fma", total, x, float(coefficient))
    return total


def _compute_exp(x: Value) -> Value:
    """exp(x) = 2^n * exp(x - n ln 2). 2^n is applied as two factors, to reach subnormals and infinity."""
    emitter = x.emitter
    low, high = emitter.make_constant(-105.0, FLOATS), emitter.make_constant(89.0, FLOATS)
    x = emitter.select(low > x, low, x)
    x = emitter.select(high < x, high, x)
    biased = emitter.call_intrinsic("fma", x, 1 / log(2), _ROUNDING_BIAS)
    for part in (_LN2_HIGH, log(2) - _LN2_HIGH):
        x = emitter.call_intrinsic("fma", biased - _ROUNDING_BIAS, -part, x)
    exponent = biased.convert("bitcast", INTS)  # the shift below drops the bits of the bias
    result, half = _evaluate_polynomial(x, _EXP_SERIES), exponent >> 1
    for part in (half, exponent - half):
        result *= ((part + 127) << 23).convert("bitcast", FLOATS)
    return result


def _compute_tanh(x: Value) -> Value:
    emitter, magnitude = x.emitter, x.emitter.call_intrinsic("fabs", x)
    large = emitter.make_constant(-2.0, FLOATS) / (_compute_exp(magnitude + magnitude) + 1.0) + 1.0
    small = x * _evaluate_polynomial(x * x, _TANH_SERIES)
    return emitter.select(magnitude < _TANH_SERIES_LIMIT, small, emitter.call_intrinsic("copysign", large, x))


UFUNC_EMITTERS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "add": lambda a, b, _: a + b,
    "subtract": lambda a, b, _: a - b,
    "multiply": lambda a, b, _: a * b,
    "divide": lambda a, b, _: a / b,
    "maximum": lambda a, b, _: a.emitter.select(a.differs_from(a), a, a.emitter.select(a > b, a, b)),
    "minimum": lambda a, b, _: a.emitter.select(a.differs_from(a), a, a.emitter.select(a < b, a, b)),
    "less": lambda a, b, _: _convert_mask(a < b),
    "less_equal": lambda a, b, _: _convert_mask(a <= b),
    "equal": lambda a, b, _: _convert_mask(a.equals(b)),
    "negative": lambda a, *_: a * -1.0,
    "absolute": lambda a, *_: a.emitter.call_intrinsic("fabs", a),
    "sqrt": lambda a, *_: a.emitter.call_intrinsic("sqrt", a),
    "exp": lambda a, *_: _compute_exp(a),
    "tanh": lambda a, *_: _compute_tanh(a),
    "where": lambda condition, a, b: a.emitter.select(condition.differs_from(0.0), a, b),
}
