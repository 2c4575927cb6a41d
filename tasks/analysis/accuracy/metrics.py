"""The vendor's error metrics for a tensor and its reference, and their limits."""

from collections.abc import Iterator
from math import log
from typing import NamedTuple

import numpy as np

from ....data.tensors.float16_cast import sort_axes_by_stride
from ....simulator.device.operands import MIN_MASK_MAGNITUDE
from ....simulator.ops.kernel.definition import widen_array
from .regions import MAX_DISTANCE, convert_to_float64, find_mismatch_failure, find_region_failure

MIN_COSINE, MAX_DIVERGENCE = 0.99, 0.005
_EXACT_DTYPES = ("bool", "int32", "int64", "uint32", "uint64")  # narrower integers hold quantized values
_CHUNK_SIZE = 8192
_EPSILON = float(np.finfo(np.float32).eps)
_MASK_THRESHOLD = -30000.0  # a mask at the minimum of float16 stays below this after a score is added


class Metrics(NamedTuple):
    """A metric that is undefined for the pair is NaN. `failure` is empty if the tensor passes."""

    failure: str = ""
    cosine: float = np.nan
    distance: float = np.nan  # relative Euclidean
    divergence: float = np.nan  # Kullback-Leibler
    max_error: float = np.nan
    mean_error: float = np.nan
    rms_error: float = np.nan
    mean_relative_error: float = np.nan
    summed_relative_error: float = np.nan
    moments: tuple[float, ...] = ()  # the mean and standard deviation, then those of the reference
    masked_count: int = 0
    fails_in_region: bool = False  # the whole tensor is within the limits, and a region of it is not

    def get_severity(self) -> tuple[bool, float]:
        """Return a sort key that is largest for the worst result."""
        if np.isnan(self.distance):
            return bool(self.failure), np.inf if self.failure else 0
        return bool(self.failure), self.distance


def _check_limits(cosine: float, distance: float, divergence: float) -> str:
    if not distance < MAX_DISTANCE:
        return f"relative Euclidean distance {distance:.3g}, above {MAX_DISTANCE}"
    if cosine <= MIN_COSINE:
        return f"cosine similarity {cosine:.4f}, below {MIN_COSINE}"
    return f"KL divergence {divergence:.3g}, above {MAX_DIVERGENCE}" if divergence >= MAX_DIVERGENCE else ""


def _iterate_chunks(actual: np.ndarray, expected: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield float64 copies that fit in the CPU's cache."""
    for start in range(0, actual.size, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        yield actual[chunk].astype(np.float64), expected[chunk].astype(np.float64)


def _compute_metrics(actual: np.ndarray, expected: np.ndarray) -> Metrics:
    """The arrays are flat and finite. For the divergence, each is scaled to [0, 1] and then to a sum of 1."""
    count, sums, max_error = actual.size, np.zeros(11), 0.0
    ranges = [(float(values.min()), float(values.max())) for values in (actual, expected)]
    means = [float(values.mean(dtype=np.float64)) for values in (actual, expected)]
    for pair in _iterate_chunks(actual, expected):
        errors, magnitudes = np.abs(pair[0] - pair[1]), np.abs(pair[1])
        magnitudes[magnitudes <= _EPSILON] = np.inf
        deviations = [values - mean for values, mean in zip(pair, means, strict=True)]
        weights = [
            np.maximum((values - low) / (high - low or 1), _EPSILON)
            for values, (low, high) in zip(pair, ranges, strict=True)
        ]
        max_error = max(max_error, float(errors.max()))
        sums += [
            *(values @ values for values in (*pair, errors, *deviations)),
            *(values.sum() for values in (*weights, errors, errors / magnitudes)),
            pair[0] @ pair[1],
            weights[0] @ np.log(weights[0] / weights[1]),
        ]
    actual_norm, expected_norm, error_norm, *deviation_norms = np.sqrt(sums[:5]).tolist()
    actual_weight, expected_weight, error_sum, relative_error_sum, product, log_ratio_sum = sums[5:].tolist()
    cosine = product / actual_norm / expected_norm if actual_norm and expected_norm else np.nan
    distance = error_norm / expected_norm if expected_norm else np.inf if error_norm else 0.0
    divergence = max(0.0, log_ratio_sum / actual_weight - log(actual_weight / expected_weight))
    # KL normalizes a tensor to its own range, so for a nearly constant tensor it measures only rounding.
    low, high = ranges[1]
    varies = high - low > MAX_DISTANCE * max(high, -low)
    return Metrics(
        _check_limits(cosine, distance, divergence if varies else 0),
        cosine,
        distance,
        divergence,
        max_error,
        error_sum / count,
        error_norm / count**0.5,
        relative_error_sum / count,
        relative_error_sum,
        (means[0], deviation_norms[0] / count**0.5, means[1], deviation_norms[1] / count**0.5),
    )


def _flatten_values(tensor: np.ndarray, order: list[int]) -> np.ndarray:
    values = widen_array(tensor).transpose(order)
    return (values if values.dtype == np.float32 else convert_to_float64(values)).ravel()


def _find_masked(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (expected <= -MIN_MASK_MAGNITUDE) & (actual <= _MASK_THRESHOLD)


def compare_tensors(actual: np.ndarray, expected: np.ndarray, skip_masked: bool = False) -> Metrics:
    """Compare whole tensors. With `skip_masked`, values that represent -Inf in both count as equal."""
    if actual.shape != expected.shape:
        return Metrics(f"shape {list(actual.shape)} instead of {list(expected.shape)}")
    order = sort_axes_by_stride(expected)
    actual, expected = _flatten_values(actual, order), _flatten_values(expected, order)
    if actual.size and all(
        -MIN_MASK_MAGNITUDE < values.min() <= values.max() < np.inf for values in (actual, expected)
    ):
        return _compute_metrics(actual, expected)
    value_count, is_masked = actual.size, _find_masked(actual, expected) & skip_masked
    is_skipped = (
        is_masked | (np.isnan(actual) & np.isnan(expected)) | (np.isinf(expected) & (actual == expected))
    )
    if is_skipped.any():
        actual, expected = actual[~is_skipped], expected[~is_skipped]
    if non_finite_count := np.count_nonzero(~(np.isfinite(actual) & np.isfinite(expected))):
        return Metrics(f"Inf or NaN on one side only, in {non_finite_count:,} of {value_count:,} values")
    metrics = _compute_metrics(actual, expected) if actual.size else Metrics()
    return metrics._replace(masked_count=int(is_masked.sum()))


def _add_region_failure(metrics: Metrics, failure: str) -> Metrics:
    return metrics._replace(failure=failure, fails_in_region=bool(failure))


def compare_layer(actual: np.ndarray, expected: np.ndarray, check_regions: bool, is_batched: bool) -> Metrics:
    """Compare an intermediate tensor, in which attention masks count as equal."""
    metrics = compare_tensors(actual, expected, skip_masked=True)
    if metrics.failure or not check_regions:
        return metrics
    if metrics.masked_count:
        is_masked = _find_masked(actual.astype(np.float64), expected.astype(np.float64))
        actual, expected = np.where(is_masked, 0, actual), np.where(is_masked, 0, expected)
    return _add_region_failure(metrics, find_region_failure(actual, expected, is_batched))


def compare_output(actual: np.ndarray, expected: np.ndarray, is_batched: bool = False) -> Metrics:
    """Compare a model output as a whole and by region. Indices and booleans are compared for equality."""
    metrics = compare_tensors(actual, expected)
    if actual.shape != expected.shape:
        return metrics
    if expected.dtype.name in _EXACT_DTYPES:
        return metrics._replace(failure=find_mismatch_failure(actual, expected, is_batched))
    if metrics.failure:
        return metrics
    return _add_region_failure(metrics, find_region_failure(actual, expected, is_batched))
