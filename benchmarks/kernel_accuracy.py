"""Prints kernel errors for docs/accuracy.md: python benchmarks/kernel_accuracy.py

1. `npuflow predict` on each 310B capture, with a profile that is fitted without its publisher.
2. The formula's error when its terms and the strength of its prior are selected by nested cross-validation.
3. The error that remains if the bias of each op in each held-out network is removed.
"""

import sys
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from captures import CAPTURES, write_capture_tables
from predict import MEASUREMENTS

from npuflow.data.chips.fit import ADDED_TERMS, PROFILE_VERSION, Fit, Profile
from npuflow.tasks.analysis.calibrate.coefficients import Factors, fit_factors, predict_formula_us
from npuflow.tasks.analysis.calibrate.samples import Sample, build_kernel_samples
from npuflow.tasks.analysis.predict.command import predict_table
from npuflow.tasks.analysis.predict.dialects import read_kernel_table

# The scale of the prior's deviations, and whether the added terms are used. The first one is shipped.
CANDIDATES = tuple(product((1, 0.6, 1.6), (True, False)))
PRIOR_WITHOUT_TERMS: Factors = {"all": dict.fromkeys(ADDED_TERMS, 1e-6)}


def print_capture_errors(samples: list[Sample], directory: Path) -> None:
    print("| Capture | Rows | Median | Mean | Sum |\n|---|--:|--:|--:|--:|")
    for name, (chip, source) in CAPTURES.items():
        factors = fit_factors([sample for sample in samples if sample.source != source], {})
        profile, capture = directory / f"{name}.json", MEASUREMENTS / "raw" / name
        fit = Fit(factors=factors)
        profile.write_text(Profile(format_version=PROFILE_VERSION, chip=chip, fit=fit).model_dump_json())
        result = predict_table(capture, soc_version=str(profile))
        assert result.error and result.predicted_us and result.priced_rows == result.rows
        sum_error = result.predicted_us / sum(read_kernel_table(capture).measured_us) - 1
        print(
            f"| {name} | {result.rows} | {result.error.median_error:.1%} | {result.error.mean_error:.1%} "
            f"| {sum_error:+.1%} |"
        )


def print_nested_errors(samples: list[Sample], family: str) -> None:
    """The sweeps have scopes of their own, so they are omitted to save time."""
    samples = [sample for sample in samples if sample.family == family and sample.timing != "event"]
    groups = defaultdict(list)
    for sample in samples:
        if sample.group == sample.source and sample.series == family:
            groups[sample.group].append(sample)

    @cache
    def fit_without(excluded: frozenset[str], prior_scale: float, has_terms: bool) -> Factors:
        training = [sample for sample in samples if sample.group not in excluded]
        return fit_factors(training, {} if has_terms else PRIOR_WITHOUT_TERMS, prior_scale)

    def compute_ratios(group: str, outer_group: str, candidate: tuple[float, bool]) -> np.ndarray:
        factors = fit_without(frozenset((group, outer_group)), *candidate)
        return predict_formula_us(groups[group], factors) / [sample.measured_us for sample in groups[group]]

    def select_candidate(outer_group: str) -> tuple[float, bool]:
        def compute_inner_error(candidate: tuple[float, bool]) -> float:
            ratios = [
                compute_ratios(group, outer_group, candidate) for group in groups if group != outer_group
            ]
            return float(np.abs(np.log(np.concatenate(ratios))).mean())

        return min(CANDIDATES, key=compute_inner_error)

    fixed = np.concatenate([compute_ratios(group, group, CANDIDATES[0]) for group in groups])
    nested = np.concatenate([compute_ratios(group, group, select_candidate(group)) for group in groups])
    ratios_by_op = defaultdict(list)
    for sample, ratio in zip((sample for group in groups.values() for sample in group), fixed, strict=True):
        ratios_by_op[sample.group, sample.kernels[0].work.op.name].append(ratio)
    unbiased = np.concatenate([ratios / np.median(ratios) for ratios in ratios_by_op.values()])
    medians = [f"{np.median(np.abs(ratios - 1)):.1%}" for ratios in (fixed, nested, unbiased)]
    print(f"| {family} | {' | '.join(medians)} |", flush=True)


def main(directory: Path) -> None:
    samples = [
        sample
        for path in (MEASUREMENTS / "kernels.parquet", *write_capture_tables(directory))
        for sample in build_kernel_samples(read_kernel_table(path), None)
    ]
    print_capture_errors([sample for sample in samples if sample.family == "310B"], directory)
    print("\n| Median error | Shipped terms and priors | Nested selection | Without each op's bias |")
    print("|---|--:|--:|--:|")
    for family in ("310B", "910", "A2"):
        print_nested_errors(samples, family)


if __name__ == "__main__":
    if not (MEASUREMENTS / "kernels.parquet").exists():
        sys.exit("measurements/kernels.parquet is not in NPUFLOW_REFERENCE_DATA.")
    with TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory))
