"""`npuflow accuracy`."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, validators

from ...data.results import AccuracyFigures, LayerMetrics, OutputMetrics, QuantizationFigures
from ...data.storage.store import Store
from ...tasks.analysis.accuracy.command import DEFAULT_TRIAL_COUNT, AccuracyRunResult, check_accuracy
from ...tasks.report.text import format_count, format_time
from .app import Json
from .formatting import (
    console,
    create_table,
    print_findings,
    print_line,
    render_result,
    to_plain_text,
)
from .job_flags import DEFAULTS, Direct, Flags, Model, with_model
from .progress import show_progress

_MAX_ROWS = 8
_METRIC_COLUMNS = {
    "Cosine": ("cosine", ".6f"),
    "Distance": ("distance", ".3g"),
    "KL": ("divergence", ".3g"),
    "Max error": ("max_error", ".3g"),
}


def _print_rows(title: str, rows: Sequence[OutputMetrics | LayerMetrics]) -> None:
    table = create_table(title, *_METRIC_COLUMNS, "")
    table.columns[0].overflow = "fold"
    for row in rows[:_MAX_ROWS]:
        cells = (
            "-" if (value := getattr(row, field)) is None else format(value, spec)
            for field, spec in _METRIC_COLUMNS.values()
        )
        verdict = to_plain_text("fail", "bold red") if row.failure else to_plain_text("pass", "green")
        has_result = row.failure or row.max_error is not None
        table.add_row(to_plain_text(row.name), *cells, verdict if has_result else "-")
    if len(rows) > _MAX_ROWS:
        table.add_row(f"and {len(rows) - _MAX_ROWS:,} more")
    console.print(table)


def _print_quantization(rows: Sequence[QuantizationFigures]) -> None:
    table = create_table("Largest quantization errors", "Tensor", "Distance", "Saturated")
    table.columns[0].overflow = "fold"
    for row in rows[:_MAX_ROWS]:
        table.add_row(
            to_plain_text(row.name), row.kind, f"{row.distance:.3g}", f"{row.saturated_fraction:.2%}"
        )
    console.print(table)


def _print_comparison(result: AccuracyRunResult, section: AccuracyFigures) -> None:
    failed_layers = [row for row in section.layers if row.failure]
    layers = f"{len(failed_layers):,} of {format_count(len(section.layers), 'layer')} fail"
    console.print(to_plain_text(f"{result.chip}, {section.precision} against float32: {layers}", "bold"))
    if result.inputs != "given":
        console.print(f"The input data was generated ({result.inputs}), so it may hide an overflow.")
    if section.sample_count > 1:
        samples = f"{len(section.failed_samples):,} of {section.sample_count:,} samples fail."
        console.print(
            to_plain_text(f"{samples} The layers are those of the worst, {section.worst_sample!r}.")
        )
    _print_rows("Output", sorted(section.outputs, key=lambda row: not row.failure))
    if failed_layers:
        _print_rows("First layers that fail", failed_layers)
    if section.quantization:
        _print_quantization(section.quantization)
    if keep_dtype_result := section.cure:
        _print_rows(
            f"With {format_count(len(keep_dtype_result.nodes), 'node')} kept", keep_dtype_result.outputs
        )


def _format_latencies(section: AccuracyFigures) -> str:
    baseline = "unknown" if section.latency_us is None else format_time(section.latency_us)
    if (keep_dtype_result := section.cure) and keep_dtype_result.latency_us is not None:
        return f"{baseline} without the list, {format_time(keep_dtype_result.latency_us)} with it"
    return baseline


def _print_accuracy(result: AccuracyRunResult) -> None:
    if result.accuracy:
        _print_comparison(result, result.accuracy)
    print_findings(result.findings)
    console.print()
    print_line("Directory", result.run_folder)
    if result.layer_table:
        print_line("All layers", result.layer_table)
    if result.keep_dtype:
        print_line("Remedy", f"--keep_dtype={result.keep_dtype}")
    if result.accuracy:
        print_line("Latency", _format_latencies(result.accuracy))


def handle_command(
    model: Model = None,
    /,
    *,
    job: Flags = DEFAULTS,
    trials: Annotated[int, Parameter(validator=validators.Number(gte=0))] = DEFAULT_TRIAL_COUNT,
    direct: Direct = True,
    json: Json = False,
) -> int:
    """Compare every layer with float32, and find a --keep_dtype file for outputs that fail.

    Parameters
    ----------
    model
        An ONNX model. Default: the bundled example, with its inputs.
    trials
        The maximum number of reruns that shorten the --keep_dtype list.
    """
    with (
        show_progress("Comparing with float32") as update_bar,
        Store().acquire_lease(),
    ):
        result = check_accuracy(with_model(job, model), trials, update_bar)
    return render_result(result, json, _print_accuracy)
