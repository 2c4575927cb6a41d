"""Compares `npuflow llm` with published measurements: python benchmarks/llm_accuracy.py [--rows] [--fit]

The engine's overheads are fitted once without each publisher, and predict that publisher's rows. --fit writes
the fit on all rows to engine_fit.json. --rows prints every row. It uses the rows of quality A and B
that have no speculative decoding.
"""

import csv
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from npuflow.data.options.llm import LlmJob
from npuflow.data.storage.store import Store
from npuflow.tasks.analysis.serving.engine import (
    FIT_PATH,
    EngineFit,
    EngineOverheads,
    ErrorIntervals,
    load_engine_fit,
)
from npuflow.tasks.analysis.serving.inputs import LlmInputs
from npuflow.tasks.analysis.serving.point import DeploymentModel

DATA = Path(os.environ.get("NPUFLOW_REFERENCE_DATA", Path(__file__).parents[2] / "shared")) / "llm"
CHIP_NAMES = {"Ascend910Bx": "Ascend910B3", "A3": "Ascend910_9392", "": "Ascend910_9392"}
QUANTIZATIONS = {"w8a8": "w8a8", "w8a8sc": "w8a8", "w4a8": "w4a8", "w4a16": "w4a16"}
BUILT_IN_PROMPT_TOKENS = 48  # of the `step` rows that give no length: "about 35 words"
# Published orders of magnitude. The fit is regularized toward them.
PRIORS = {
    "step_us": 1000,
    "step_request_us": 20,
    "kernel_gap_us": 3,
    "expert_launch_us": 1000,
    "linear_attention_launch_us": 1000,
    "collective_launch_us": 300,
    "request_us": 10_000,
}
VERSION_VARIATION = 0.07  # between versions of one engine on one server
FIT_ROUNDS, REFIT_ROUNDS = 3, 2
PRIOR_WEIGHT, TTFT_WEIGHT, RESIDUAL_SCALE = 0.25, 0.5, 0.1


class Measurement(NamedTuple):
    publisher: str
    job: LlmJob  # with the flags of the engine that was measured
    default_job: LlmJob  # with the default engine, apart from --enforce_eager
    metric: str  # the key of the result that measures the time per token
    value: float
    ttft_ms: float
    label: str


def read_rows(name: str) -> list[dict[str, str]]:
    with (DATA / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def create_job(row: dict[str, str]) -> LlmJob:
    """Return the job with the flags that the row states. No other flag is set."""
    concurrency = int(row["concurrency"]) if row["concurrency"] else None
    flags = {
        "output_tokens": row["output_tokens"],
        "request_rate": row["request_rate"],
        "request_count": row["request_count"] or concurrency,
        "tensor_parallel_size": row["tp"],
        "data_parallel_size": row["dp"],
        "max_num_batched_tokens": row["max_batched_tokens"],
        "quantization": QUANTIZATIONS.get(row["weight_dtype"]),
        **dict(re.findall(r"(gpu_memory_utilization|max_num_seqs) (\d+(?:\.\d+)?)", row["notes"])),
    }
    return LlmJob(
        model=DATA / "configs" / f"{row['model']}.json",
        soc_version=CHIP_NAMES.get(row["chip"], row["chip"]),
        input_tokens=int(row["input_tokens"] or BUILT_IN_PROMPT_TOKENS),
        concurrency=concurrency,
        enable_expert_parallel=int(row["ep"] or 1) > 1,
        enforce_eager=row["graph_mode"] == "eager",
        **{name: value for name, value in flags.items() if value},
    )


def describe_engine(row: dict[str, str]) -> dict[str, object]:
    """Return the flags of the row's engine. A default mode that is noted as host-bound is piecewise."""
    if row["graph_mode"] == "xlite_full":  # a C++ runtime launches every kernel
        return {"launch_overhead_us": 0}
    if row["graph_mode"].endswith("decode_only"):
        return {"cudagraph_mode": "full_decode_only"}
    if row["graph_mode"] == "engine default" and re.search(r"(Host-bound \(|Looks host-bound)", row["notes"]):
        return {"cudagraph_mode": "piecewise"}
    return {}


def read_measurements() -> list[Measurement]:
    measurements = []
    for row in read_rows("serving.csv"):
        if row["quality"] != "C" and row["speculative"] == "none":
            metric = next(key for key in ("tpot_ms", "output_tokens_per_s", "e2e_ms") if row[key])
            label = " ".join(
                row[key]
                for key in ("model", "chip", "device_count", "graph_mode", "input_tokens", "output_tokens")
            )
            label += f" {row['concurrency'] or row['request_rate'] + '/s'}"
            job = create_job(row)
            ttft_ms = float(row["ttft_ms"] or "nan")
            measurements.append(
                Measurement(
                    row["publisher"],
                    job.model_copy(update=describe_engine(row)),
                    job,
                    metric,
                    float(row[metric]),
                    ttft_ms,
                    label,
                )
            )
    return measurements


@cache
def build_model(job: LlmJob) -> DeploymentModel:
    inputs = LlmInputs(job)
    return DeploymentModel(inputs.config, job, inputs.workload, inputs.chip, Store())


def compute_ratios(measurements: Sequence[Measurement], values: Sequence[float]) -> np.ndarray:
    """Return measured time / predicted time for each row: per token, and to the first token."""
    overheads = EngineOverheads(**dict(zip(PRIORS, map(float, values), strict=True)))
    jobs = dict.fromkeys(measurement.job for measurement in measurements)
    points = {job: build_model(job).simulate_load(overheads=overheads, describes_steps=False) for job in jobs}
    ratios = []
    for _, job, _, metric, value, ttft_ms, _ in measurements:
        ratio = value / getattr(points[job], metric)
        ratios.append(
            (1 / ratio if metric == "output_tokens_per_s" else ratio, ttft_ms / points[job].ttft_ms)
        )
    return np.array(ratios)


def compute_weights(measurements: Sequence[Measurement]) -> np.ndarray:
    """The rows of a publisher share one host, so together they weigh as the square root of their number."""
    row_counts = Counter(measurement.publisher for measurement in measurements)
    return np.array([row_counts[measurement.publisher] ** -0.5 for measurement in measurements])


class Linearization(NamedTuple):
    """Predicted time / measured time of each row. It is close to linear in the overheads."""

    values: np.ndarray
    times: np.ndarray
    slopes: np.ndarray

    def select_rows(self, mask: np.ndarray) -> Linearization:
        return Linearization(self.values, self.times[mask], self.slopes[mask])


def linearize_times(measurements: Sequence[Measurement], values: np.ndarray) -> Linearization:
    times, changes = 1 / compute_ratios(measurements, values), 0.2 * np.maximum(values, list(PRIORS.values()))
    slopes = [1 / compute_ratios(measurements, values + change) - times for change in np.diag(changes)]
    return Linearization(values, times, np.stack(slopes, -1) / changes)


def minimize_loss(measurements: Sequence[Measurement], model: Linearization) -> np.ndarray:
    """Return the overheads that minimize a Cauchy loss of the logarithmic errors, from the priors."""
    priors = np.array(list(PRIORS.values()), float)
    weights = np.outer(compute_weights(measurements), [1, TTFT_WEIGHT])

    def compute_loss(log_factors: np.ndarray) -> float:
        times = model.times + model.slopes @ (priors * np.exp(log_factors) - model.values)
        errors = np.nan_to_num(np.log(np.maximum(times, 0.1 * model.times))) / RESIDUAL_SCALE
        return np.sum(weights * np.log1p(errors**2)) + PRIOR_WEIGHT * np.sum(log_factors**2)

    return priors * np.exp(minimize(compute_loss, np.zeros(len(priors))).x)


def fit_overheads(measurements: Sequence[Measurement], model: Linearization, round_count: int) -> np.ndarray:
    for _ in range(round_count - 1):
        model = linearize_times(measurements, minimize_loss(measurements, model))
    return minimize_loss(measurements, model)


def compute_both_ratios(measurements: Sequence[Measurement], values: np.ndarray) -> np.ndarray:
    """Return the two ratios of each row with the default engine, and then those with the measured engine."""
    default_measurements = [entry._replace(job=entry.default_job) for entry in measurements]
    return np.hstack([compute_ratios(entries, values) for entries in (default_measurements, measurements)])


def compute_left_out_ratios(measurements: Sequence[Measurement], values: np.ndarray) -> np.ndarray:
    """`values` is only the point of the first linearization."""
    model, ratios = linearize_times(measurements, values), np.empty((len(measurements), 4))
    for publisher in dict.fromkeys(measurement.publisher for measurement in measurements):
        is_left_out = np.array([measurement.publisher == publisher for measurement in measurements])
        training = list(compress(measurements, ~is_left_out))
        fitted_values = fit_overheads(training, model.select_rows(~is_left_out), REFIT_ROUNDS)
        ratios[is_left_out] = compute_both_ratios(list(compress(measurements, is_left_out)), fitted_values)
        print(f"Without {publisher:18}", format_overheads(fitted_values))
    return ratios


def format_overheads(values: np.ndarray) -> str:
    return ", ".join(f"{name} {value:,.1f}" for name, value in zip(PRIORS, values, strict=True))


def compute_interval(ratios: np.ndarray, measurements: Sequence[Measurement]) -> tuple[float, float]:
    """Return the 10th and 90th percentiles. The interval is never narrower than VERSION_VARIATION."""
    is_known, weights = ~np.isnan(ratios), compute_weights(measurements)
    low, high = np.quantile(ratios[is_known], [0.1, 0.9], weights=weights[is_known], method="inverted_cdf")
    return round(min(float(low), 1 - VERSION_VARIATION), 3), round(max(float(high), 1 + VERSION_VARIATION), 3)


def format_errors(ratios: np.ndarray) -> str:
    """Return the median error of each column, and its number of rows."""
    errors = [abs(1 / column[~np.isnan(column)] - 1) for column in ratios.T]
    return "".join(
        f"{np.median(column):11.1%} ({len(column):2})" if len(column) else " " * 16 for column in errors
    )


def report_errors(
    measurements: Sequence[Measurement], ratios: np.ndarray, fitted_ratios: np.ndarray
) -> ErrorIntervals:
    """Print the errors of a group of rows. Return its intervals, which are those of the default engine."""
    publishers = np.array([measurement.publisher for measurement in measurements])
    is_covered = np.full((len(ratios), 2), np.nan)
    for publisher in dict.fromkeys(publishers):
        is_own = publishers == publisher
        print(f"  {publisher:18}{format_errors(ratios[is_own])}")
        for column in range(2):
            low, high = compute_interval(ratios[~is_own, column], list(compress(measurements, ~is_own)))
            own = ratios[is_own, column]
            is_covered[is_own, column] = np.where(np.isnan(own), np.nan, (low <= own) & (own <= high))
    print(f"  {'All, left out':18}{format_errors(ratios)}")
    print(f"  {'All, in the fit':18}{format_errors(fitted_ratios)}")
    intervals = [compute_interval(ratios[:, column], measurements) for column in range(2)]
    for name, interval, column in zip(("per token", "TTFT"), intervals, is_covered.T, strict=True):
        print(f"  Interval {name}: {interval}. That of the other publishers covers {np.nanmean(column):.0%}")
    return ErrorIntervals(token_time=intervals[0], ttft=intervals[1])


def validate_serving(fit: EngineFit) -> EngineFit:
    measurements, priors = read_measurements(), np.array(list(PRIORS.values()), float)
    values = fit_overheads(measurements, linearize_times(measurements, priors), FIT_ROUNDS)
    print(f"{'All publishers':26}", format_overheads(values))
    ratios, fitted_ratios = (
        compute_left_out_ratios(measurements, values),
        compute_both_ratios(measurements, values),
    )
    print(
        "Columns: time per token and TTFT with the default engine, and then with the measured engine's flags"
    )
    if "--rows" in sys.argv:
        print("Measured time / predicted time, with the publisher left out")
        for measurement, row in zip(measurements, ratios, strict=True):
            print(f"  {measurement.label:70}", *(f"{ratio:5.2f}" for ratio in row))
    is_single = np.array([measurement.job.parallelism.rank_count == 1 for measurement in measurements])
    intervals = {}
    for name, mask in (("one_device", is_single), ("several_devices", ~is_single)):
        print(f"Median error on {name.replace('_', ' ')} (rows)")
        intervals[name] = report_errors(list(compress(measurements, mask)), ratios[mask], fitted_ratios[mask])
    return fit.replace(overheads=dict(zip(PRIORS, values.round(1).tolist(), strict=True)), **intervals)


def validate_capacity(fit: EngineFit) -> EngineFit:
    """Print the errors of the shipped values. Return `fit` with the medians of the logged values."""
    capacity_errors, weight_errors, runtime_sizes, graph_ratios = defaultdict(list), [], [], []
    for row in read_rows("kv_capacity.csv"):
        flags = {
            "gpu_memory_utilization": row["memory_utilization"],
            "max_num_batched_tokens": row["max_batched_tokens"],
        }
        job = LlmJob(
            model=DATA / "configs" / f"{row['model']}.json",
            soc_version=CHIP_NAMES.get(row["chip"], row["chip"]),
            tensor_parallel_size=int(row["tp"]),
            **{name: value for name, value in flags.items() if value},
        )
        model = build_model(job)
        parts, config = model.memory.parts, model.compiler.model.config
        weight_errors.append(abs(parts.weight_bytes / 2**30 / float(row["weights_gib"]) - 1))
        if row["kv_tokens"]:
            token_count = model.describe_memory().kv_cache_tokens
            capacity_errors[row["model"]].append(abs(token_count / int(row["kv_tokens"]) - 1))
        if row["graph_gib"] and not row["notes"]:
            graph_bytes, cache_bytes = (float(row[key]) * 2**30 for key in ("graph_gib", "kv_gib"))
            graph_ratios.append(graph_bytes / (config.layer_count * config.hidden_size))
            runtime_sizes.append(
                parts.budget_bytes - parts.weight_bytes - parts.activation_bytes - graph_bytes - cache_bytes
            )
    print("KV cache capacity: median and largest error")
    for name, errors in (
        *capacity_errors.items(),
        ("All", [*chain(*capacity_errors.values())]),
        ("Weights", weight_errors),
    ):
        print(f"  {name:28} {np.median(errors):5.1%} {max(errors):5.1%} ({len(errors)} rows)")
    return fit.replace(
        runtime_bytes=round(np.median(runtime_sizes)), graph_bytes_per_unit=round(np.median(graph_ratios))
    )


def main() -> None:
    if not DATA.is_dir():
        print("Skipped: llm/ is not in NPUFLOW_REFERENCE_DATA.")
        return
    with Store().acquire_lease():
        fit = validate_serving(validate_capacity(load_engine_fit()))
    if "--fit" in sys.argv:
        FIT_PATH.write_text(fit.model_dump_json(indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
