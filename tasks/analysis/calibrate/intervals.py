"""Computes the 80% prediction intervals from the errors on held-out samples."""

from collections import defaultdict

import numpy as np

from ....simulator.ops.cost.calibration import list_interval_scopes
from .samples import Sample, compute_sample_weights

MIN_SAMPLE_COUNT = 25
COVERAGE_PERCENT = 80


def list_sample_scopes(sample: Sample, predicted_us: float) -> tuple[str, ...]:
    return list_interval_scopes(sample.kernels[0].work.op, sample.timing, predicted_us)


def to_interval_factors(log_error: float) -> tuple[float, float]:
    factor = max(1.01, float(np.exp(log_error)))
    return float(f"{1 / factor:.3g}"), round(factor, 3)


def compute_intervals(samples: list[Sample], predicted: np.ndarray) -> dict[str, tuple[float, float]]:
    """Return the lower and upper factor for each scope.

    The intervals are symmetric in the logarithm, because the fit on all groups removes a held-out bias.
    """
    indices_by_scope, weights = defaultdict(list), np.array(compute_sample_weights(samples))
    for index, (sample, time_us) in enumerate(zip(samples, predicted.tolist(), strict=True)):
        for scope in list_sample_scopes(sample, time_us):
            indices_by_scope[scope].append(index)
    errors, intervals = np.abs(np.log(np.array([sample.measured_us for sample in samples]) / predicted)), {}
    for scope, rows in sorted(indices_by_scope.items()):
        error = np.percentile(errors[rows], COVERAGE_PERCENT, method="inverted_cdf", weights=weights[rows])
        if len(rows) >= MIN_SAMPLE_COUNT and len({samples[index].group for index in rows}) > 1:
            intervals[scope] = to_interval_factors(float(error))
    return intervals
