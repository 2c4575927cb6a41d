"""Reports each fit's error on its held-out samples, by chip and kind of op or network."""

from collections.abc import Iterator

import numpy as np

from ....data.chips.fit import Fit
from ....data.results import Record
from ....simulator.ops.cost.calibration import Calibration
from ..predict.comparison import ErrorStatistics, TimeComparison, compute_error_statistics, group_by_label
from .fitting import FitResult
from .intervals import compute_intervals, list_sample_scopes
from .network_fit import HeldOutNetwork
from .network_intervals import Intervals, compare_held_out
from .samples import Sample


class _GroupLabel(Record):
    set: str
    part: str  # "all" for the whole set


class HeldOutStatistics(ErrorStatistics, _GroupLabel):
    """The error over one part of a set of held-out samples."""


def _get_report_labels(sample: Sample) -> tuple[str, str]:
    """Return the names of the sample's set and of its part of that set."""
    kind = sample.kernels[0].work.op.kind
    return f"{sample.series}, {'collectives' if kind == 'collective' else f'{sample.timing} timing'}", kind


def _build_comparisons(samples: list[Sample], times: np.ndarray, fit: Fit) -> Iterator[TimeComparison]:
    """Each group's intervals are computed from the errors of the other groups."""
    own_intervals = compute_intervals(samples, times)
    inherited = {scope: interval for scope, interval in fit.spreads.items() if scope not in own_intervals}
    for group in sorted({sample.group for sample in samples}):
        other_indices = [index for index, sample in enumerate(samples) if sample.group != group]
        intervals = compute_intervals([samples[index] for index in other_indices], times[other_indices])
        calibration = Calibration(Fit(spreads=inherited | intervals))
        for sample, time_us in zip(samples, times.tolist(), strict=True):
            if sample.group == group:
                low, high = calibration.get_interval_factors(
                    list_sample_scopes(sample, time_us), "calibrated"
                )
                set_name, part = _get_report_labels(sample)
                for name in ("", part):
                    yield TimeComparison(
                        f"{set_name}\n{name}", sample.measured_us, time_us, time_us * low, time_us * high
                    )


def compute_validation_errors(
    fits: list[FitResult], networks: list[HeldOutNetwork], network_intervals: Intervals
) -> tuple[HeldOutStatistics, ...]:
    """`network_intervals` apply if `networks` are too few to have their own."""
    comparisons = []
    for result in fits:
        comparisons += _build_comparisons(result.samples, result.held_out_us, result.fit)
    for entry, comparison in zip(networks, compare_held_out(networks, network_intervals), strict=True):
        set_name = f"{entry.sample.chip_name}, whole networks"
        comparisons += [comparison._replace(label=f"{set_name}\n{part}") for part in ("", comparison.label)]
    rows = []
    for label, members in sorted(group_by_label(comparisons).items()):
        set_name, _, part = label.partition("\n")
        rows.append(
            compute_error_statistics(members).convert_to(HeldOutStatistics, set=set_name, part=part or "all")
        )
    return tuple(rows)
