"""Computes the 80% prediction interval of a run from the errors on held-out networks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf, log

import numpy as np

from ....data.chips.fit import Fit
from ....simulator.ops.cost.calibration import (
    NETWORK_SCOPE,
    Calibration,
    compute_interval_exponent,
    list_network_scopes,
)
from ..predict.comparison import TimeComparison
from .intervals import COVERAGE_PERCENT, MIN_SAMPLE_COUNT, to_interval_factors
from .network_fit import HeldOutNetwork

Intervals = Mapping[str, tuple[float, float]]
MIN_FAMILY_COUNT = 5  # of architectures; the rows of one family share most of their error


def compute_network_intervals(held_out: Sequence[HeldOutNetwork]) -> Intervals:
    """Return the factors for a run whose kernels are all calibrated. Approximate graphs are not used."""
    entries_by_scope = defaultdict(list)
    for entry in held_out:
        for scope in list_network_scopes(entry.sample.fitted_family) if entry.sample.row.is_exact else ():
            entries_by_scope[scope].append(entry)
    intervals = {}
    for scope, entries in sorted(entries_by_scope.items()):
        errors = [
            abs(log(entry.predicted_us / entry.sample.row.measured_us))
            / compute_interval_exponent(entry.time_by_basis)
            for entry in entries
        ]
        factors = to_interval_factors(float(np.percentile(errors, COVERAGE_PERCENT, method="inverted_cdf")))
        family_count = len({entry.sample.row.family for entry in entries})
        has_enough_samples = len(entries) >= MIN_SAMPLE_COUNT and family_count >= MIN_FAMILY_COUNT
        # A chip with few networks may widen the interval of all chips, but not narrow it.
        if has_enough_samples or factors[1] > intervals.get(NETWORK_SCOPE, (0, inf))[1]:
            intervals[scope] = factors
    return intervals


def compare_held_out(held_out: Sequence[HeldOutNetwork], inherited: Intervals) -> Iterator[TimeComparison]:
    """Yield the comparison of each entry. Its interval comes from the other families, or from `inherited`."""
    calibrations = {}
    for family in {entry.sample.row.family for entry in held_out}:
        intervals = compute_network_intervals(
            [entry for entry in held_out if entry.sample.row.family != family]
        )
        calibrations[family] = Calibration(Fit(spreads={**inherited, **intervals}))
    for sample, time_us, time_by_basis in held_out:
        low, high = calibrations[sample.row.family].get_run_factors(sample.fitted_family, time_by_basis)
        yield TimeComparison(sample.row.model, sample.row.measured_us, time_us, time_us * low, time_us * high)
