"""Compares a finished run with float32 and builds the accuracy section of its result."""

from pathlib import Path
from typing import NamedTuple

from ....data.errors import ErrorCode
from ....data.options.job import Job
from ....data.results import ACCURACY_CHECK, AccuracyFigures, KeepDtypeFigures, OutputMetrics, RunResult
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ....data.tables.base import Tables
from ....data.tables.findings import Finding, Skipped
from ....data.tables.graph import Binding
from ...execution.candidates import ProgressCallback
from ...simulate.dynamic_aipp import read_plan_inputs
from .analyzer import FLOAT32_OPTIONS, AccuracyAnalyzer, Evaluation
from .findings import build_comparison_finding, build_fallback_finding, generate_skipped_comparisons
from .keep_dtype_search import KeepDtypeSearch
from .quantization import build_quantization_finding
from .table import format_layer_row, format_metrics, write_csv

LAYER_TABLE_FILE = "result_layers.csv"


class AccuracyResult(NamedTuple):
    findings: list[Finding]
    skipped: list[Skipped]  # has a row for the check "accuracy" exactly if a comparison could not be made
    section: AccuracyFigures | None  # the summary's `accuracy` key; None if nothing was compared
    files: dict[str, Path]  # in the scratch directory, by relative path in the run directory


def _format_outputs(
    evaluation: Evaluation, output_names: list[str], sample_names: list[str]
) -> tuple[OutputMetrics, ...]:
    """Return one row per output, with the metrics of that output's worst sample."""
    rows = []
    for index, name in enumerate(output_names):
        worst = max(evaluation.samples, key=lambda sample: sample.outputs[index].get_severity())
        metrics = format_metrics(worst.outputs[index])
        rows.append(metrics.convert_to(OutputMetrics, name=name, sample=sample_names[worst.sample_index]))
    return tuple(rows)


def analyze_accuracy(
    job: Job,
    executed_job: Job,
    tables: Tables,
    run_result: RunResult,
    scratch_directory: Path,
    max_trials: int,
    on_progress: ProgressCallback | None = None,
) -> AccuracyResult:
    """Compare `job` with float32.

    `tables` and `run_result` belong to `executed_job`, which has no gears, and which is in float32 if
    the run in the precision of `job` stopped. `max_trials` limits the reruns that minimize the list.
    """
    error_codes = {finding.code for finding in run_result.errors}
    if not run_result.outputs and error_codes - {ErrorCode.HANG}:
        return AccuracyResult(
            [], [Skipped(ACCURACY_CHECK, "The run did not complete. Fix its errors.")], None, {}
        )
    bindings = tables.read_rows(Binding)
    output_names = [binding.name for binding in bindings if binding.direction == "output"]
    samples, _ = read_plan_inputs(tables, executed_job)
    assert samples
    requested_job = executed_job.model_copy(update={flag: getattr(job, flag) for flag in FLOAT32_OPTIONS})
    analyzer = AccuracyAnalyzer(requested_job, tables, samples, scratch_directory)
    baseline = analyzer.evaluate_keep_dtype(job.keep_dtype, compare_layers=True)
    result = (
        None
        if baseline.passed
        else KeepDtypeSearch(analyzer, baseline, max_trials, on_progress).find_keep_dtype()
    )

    rows = [
        format_layer_row(layer, layer.key.node in baseline.overflowed_layers) for layer in baseline.layers
    ]
    files = {LAYER_TABLE_FILE: scratch_directory / LAYER_TABLE_FILE}
    write_csv(files[LAYER_TABLE_FILE], rows)
    finding = build_comparison_finding(analyzer, output_names, baseline, result)
    findings = [finding] if finding else []
    skipped = list(generate_skipped_comparisons(analyzer, output_names))
    if analyzer.quantization_rows:
        findings.append(build_quantization_finding(analyzer.quantization_rows))
    remedy = None
    if result:
        files[KEEP_DTYPE_FILE] = result.path
        remedy = KeepDtypeFigures(
            nodes=tuple(result.lines),
            outputs=_format_outputs(result.evaluation, output_names, samples.names),
            reruns=result.rerun_count,
            latency_us=result.evaluation.latency_us,
            aicpu_nodes=tuple(result.fallback_nodes),
        )
        if result.fallback_nodes:
            findings.append(build_fallback_finding(baseline, result))
    section = AccuracyFigures(
        precision=job.precision_mode_v2,
        passed=baseline.passed and not skipped,
        sample_count=len(samples.names),
        failed_samples=tuple(
            samples.names[sample.sample_index] for sample in baseline.samples if not sample.passed
        ),
        worst_sample=samples.names[baseline.worst_sample.sample_index],
        latency_us=baseline.latency_us,
        outputs=_format_outputs(baseline, output_names, samples.names),
        first_bad_node=finding.nodes[0] if finding and finding.nodes else None,
        layers=tuple(rows),
        cure=remedy,
        quantization=tuple(analyzer.quantization_rows),
    )
    if requested_job != executed_job:
        reason = "It did not complete, so the run directory has the plan, figures and outputs of float32."
        skipped.append(Skipped(f"the run under {job.precision_mode_v2}", reason))
    return AccuracyResult(findings, skipped, section, files)
