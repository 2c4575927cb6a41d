"""The errors of held-out whole networks: by set of rows, by basis, in rank order, and anchored."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from npuflow.simulator.ops.cost.calibration import find_run_basis
from npuflow.tasks.analysis.calibrate.anchor import anchor_fit
from npuflow.tasks.analysis.calibrate.network_fit import (
    HeldOutNetwork,
    NetworkFitResult,
    predict_latencies_us,
)
from npuflow.tasks.analysis.calibrate.network_intervals import compare_held_out
from npuflow.tasks.analysis.calibrate.network_table import NetworkRow
from npuflow.tasks.analysis.predict.comparison import compute_error_statistics

CLEAR_RATIO = 1.1  # the measured times of a pair differ by more than their noise
# By decision: the fields that the rows of a pair share, and the field in which they differ.
RANKINGS: dict[str, tuple[Callable[[NetworkRow], Hashable], Callable[[NetworkRow], Hashable]]] = {
    "Two networks, same chip and batch": (lambda row: (row.chip, row.batch), lambda row: row.model),
    "Two batch sizes, by throughput": (lambda row: (row.model, row.chip), lambda row: row.batch),
    "Two chips, same network and batch": (lambda row: (row.model, row.batch), lambda row: row.chip),
}


def _list_set_names(entry: HeldOutNetwork) -> Iterator[str]:
    row = entry.sample.row
    if not row.is_exact:
        yield f"{row.source}, approximate graph"
        return
    yield from (
        row.source,
        f"{row.source}, {row.chip}",
        f"{row.source}, {'int8' if row.is_int8 else 'float16'}",
    )
    yield from (
        "All",
        f"Chip {row.chip}",
        f"Basis {find_run_basis(entry.time_by_basis)}",
        f"Family {row.family}",
    )


def print_errors(held_out: Sequence[HeldOutNetwork]) -> None:
    comparisons = defaultdict(list)
    for entry, comparison in zip(held_out, compare_held_out(held_out, {}), strict=True):
        for name in _list_set_names(entry):
            comparisons[name].append(comparison)
    print("| Whole networks | Rows | Median | Mean | Bias | In interval |\n|---|--:|--:|--:|--:|--:|")
    for name, members in sorted(comparisons.items()):
        error = compute_error_statistics(members)
        errors = f"{error.median_error:.1%} | {error.mean_error:.1%} | {error.bias:+.0%}"
        print(f"| {name} | {error.rows} | {errors} | {error.in_interval:.0%} |")


def print_rankings(held_out: Sequence[HeldOutNetwork]) -> None:
    print("| Decision | Pairs | In order | Pairs 10% apart | In order |\n|---|--:|--:|--:|--:|")
    entries = [entry for entry in held_out if entry.sample.row.is_exact]
    for name, (get_shared_key, get_varied_key) in RANKINGS.items():
        outcomes = []
        for first, second in combinations(entries, 2):
            rows = first.sample.row, second.sample.row
            if len(set(map(get_shared_key, rows))) == 1 and len(set(map(get_varied_key, rows))) == 2:
                batch_ratio = rows[1].batch / rows[0].batch
                measured = np.log(rows[0].measured_us / rows[1].measured_us * batch_ratio)
                predicted = np.log(first.predicted_us / second.predicted_us * batch_ratio)
                outcomes.append((measured * predicted > 0, abs(measured) > np.log(CLEAR_RATIO)))
        is_ordered, is_clear = np.array(outcomes).T
        clear_cells = f"{is_clear.sum():,} | {is_ordered[is_clear].mean():.0%}"
        print(f"| {name} | {len(outcomes):,} | {is_ordered.mean():.0%} | {clear_cells} |")


def _classify_target(anchor: NetworkRow, target: NetworkRow) -> str | None:
    if (
        target == anchor
        or not target.is_exact
        or (target.chip, target.family) != (anchor.chip, anchor.family)
    ):
        return None
    if target.publication != anchor.publication:
        return "Same family, another publication"
    return "Same model, other batch sizes" if target.model == anchor.model else "Other shapes and variants"


def print_anchored_errors(result: NetworkFitResult) -> None:
    """Each row anchors the fit without its family in turn. A target's error is the mean over its anchors."""
    errors: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for anchor, _, _ in result.held_out:
        targets = {
            index: name
            for index, entry in enumerate(result.held_out)
            if anchor.row.is_exact and (name := _classify_target(anchor.row, entry.sample.row))
        }
        if targets:
            fit = result.fits_without_family[anchor.row.family][anchor.fitted_family]
            kernel_us = anchor.row.measured_us - anchor.fixed_us
            fit = anchor_fit(fit, anchor.fitted_family, anchor.network, kernel_us)
            samples = [result.held_out[index].sample for index in targets]
            times_us = predict_latencies_us(samples, {anchor.fitted_family: fit})
            for (index, name), sample, time_us in zip(targets.items(), samples, times_us, strict=True):
                errors[name][index].append(abs(time_us / sample.row.measured_us - 1))
    print("| Predicted | Rows | Median | Mean | Anchored median | Anchored mean |\n|---|--:|--:|--:|--:|--:|")
    for name, errors_by_target in sorted(errors.items()):
        entries = [result.held_out[index] for index in errors_by_target]
        before = [abs(entry.predicted_us / entry.sample.row.measured_us - 1) for entry in entries]
        after = list(map(fmean, errors_by_target.values()))
        cells = " | ".join(f"{np.median(values):.1%} | {np.mean(values):.1%}" for values in (before, after))
        print(f"| {name} | {len(entries)} | {cells} |")
