"""Prints the tables of docs/accuracy.md: python benchmarks/accuracy.py [OUTPUT_DIRECTORY]

Calibrates on the reference measurements, and prints the errors on held-out data and the difference from the
shipped fits. If OUTPUT_DIRECTORY is data/chips, the shipped fits are replaced.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from captures import write_capture_tables
from network_errors import print_anchored_errors, print_rankings
from network_errors import print_errors as print_network_errors
from predict import MEASUREMENTS

from npuflow.data.chips.fit import parse_fit
from npuflow.data.chips.profiles import list_chip_names, load_chip
from npuflow.tasks.analysis.calibrate.coefficients import predict_formula_us
from npuflow.tasks.analysis.calibrate.command import calibrate_tables
from npuflow.tasks.analysis.calibrate.fitting import FitResult, fit_samples
from npuflow.tasks.analysis.calibrate.network_fit import NetworkFitResult, predict_latencies_us
from npuflow.tasks.analysis.calibrate.samples import build_kernel_samples
from npuflow.tasks.analysis.predict.dialects import KernelTable, read_kernel_table

KERNELS = MEASUREMENTS / "kernels.parquet"
NETWORK_TABLES = (MEASUREMENTS / "models.csv", MEASUREMENTS / "networks.csv")
ERROR_ROW_TEMPLATE = (
    "| {set} | {part} | {rows:,} | {median_error:.1%} | {mean_error:.1%} | {bias:+.0%} | {in_interval:.0%} |"
)


def print_errors(label: str, ratios: np.ndarray) -> None:
    errors = np.abs(ratios - 1)
    print(f"{label}: {len(errors):,} rows, median {np.median(errors):.1%}, mean {errors.mean():.1%}")


def print_ratios(label: str, fit_result: FitResult, ratios: np.ndarray, series: str) -> None:
    kinds = np.array([sample.kernels[0].work.op.kind for sample in fit_result.samples])
    is_task = np.array(
        [sample.timing == "task" and sample.series == series for sample in fit_result.samples]
    ) & (kinds != "collective")
    print_errors(f"{series} tasks, {label}", ratios[is_task])
    print_errors(f"{series} convolutions, {label}", ratios[is_task & np.char.startswith(kinds, "conv")])


def print_errors_per_profile(series: str) -> None:
    """Print the errors with one profile held out. Other profiles of its network stay in the fit."""
    kernels, samples = read_kernel_table(KERNELS), []
    families = kernels.table["chip_family"].to_pylist()
    rows = zip(kernels.records, kernels.measured_us, kernels.sources, families, strict=True)
    for index, (record, measured_us, source, family) in enumerate(rows):
        if family == series:
            row = KernelTable(kernels.table.slice(index, 1), [record], [measured_us], [source])
            for sample in build_kernel_samples(row, None):
                samples.append(
                    sample._replace(source=source, group=source) if sample.group == sample.source else sample
                )
    fit_result = fit_samples(samples, {})
    print_ratios(
        "one profile held out",
        fit_result,
        fit_result.held_out_us / [sample.measured_us for sample in samples],
        series,
    )


def main(output_directory: Path, scratch_directory: Path) -> None:
    kernel_results: list[FitResult] = []
    network_results: list[NetworkFitResult] = []

    def run_step(_name: str, compute: Callable[[], Any]) -> Any:
        result = compute()
        if isinstance(result, FitResult):
            kernel_results.append(result)
        elif isinstance(result, NetworkFitResult):
            network_results.append(result)
        return result

    shipped_fits = {chip.fitted_family: parse_fit(chip.fit) for chip in map(load_chip, list_chip_names())}
    tables = [KERNELS, *write_capture_tables(scratch_directory), *NETWORK_TABLES]
    summary = calibrate_tables(tables, output_directory, overwrite=True, step=run_step).to_dict()
    print(f"The fit took {time.process_time():.0f} s of CPU time.")
    print("| Set | Part | Rows | Median | Mean | Bias | In interval |\n|---|---|--:|--:|--:|--:|--:|")
    for row in summary["errors"]:
        print(ERROR_ROW_TEMPLATE.format_map(row))
    (network_result,) = network_results
    print(f"Selected prior widths: {network_result.widths}")
    print_network_errors(network_result.held_out)
    print_rankings(network_result.held_out)
    print_anchored_errors(network_result)
    networks = [entry.sample for entry in network_result.held_out]
    ratios = predict_latencies_us(networks, network_result.fits) / predict_latencies_us(
        networks, shipped_fits
    )
    print(f"Whole networks: the new and shipped fits differ by at most {np.abs(ratios - 1).max():.2%}")
    for fit_result in kernel_results:
        samples, family = fit_result.samples, fit_result.samples[0].family
        ratios = predict_formula_us(samples, fit_result.fit.factors) / predict_formula_us(
            samples, shipped_fits[family].factors
        )
        print(f"{family}: the new and shipped fits differ by at most {np.abs(ratios - 1).max():.2%}")
        if family in ("A2", "910"):
            ratios = fit_result.held_out_us / [sample.measured_us for sample in samples]
            print_ratios("whole network held out", fit_result, ratios, family)
            print_errors_per_profile(family)


if __name__ == "__main__":
    if not KERNELS.exists():
        sys.exit("measurements/kernels.parquet is not in NPUFLOW_REFERENCE_DATA.")
    with TemporaryDirectory() as directory:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(directory, "fits"), Path(directory))
