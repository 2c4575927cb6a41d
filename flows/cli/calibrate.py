"""`npuflow calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ...tasks.report.text import format_time
from .app import Json
from .flow_call import call_flow
from .formatting import print_findings, print_line, render_result
from .predict import print_error_table

if TYPE_CHECKING:
    from ...tasks.analysis.calibrate.command import CalibrationResult


def _print_calibration(result: CalibrationResult) -> None:
    if result.validation_errors:
        print_error_table(
            "Held out of the fit", [(row.set, row) for row in result.validation_errors if row.part == "all"]
        )
    if anchor := result.anchor:
        times = (
            f"{format_time(anchor.measured_us)} measured, {format_time(anchor.predicted_us)} predicted before"
        )
        print_line("Anchor", f"{anchor.run}: {times}")
    print_findings(result.findings)
    print_line("Output", result.output)
    if result.chip:
        print_line("Use it", f"as the --soc_version of run and predict, in place of {result.chip}")


def handle_command(
    tables: Annotated[list[Path] | None, Parameter(name="TABLE")] = None,
    /,
    *,
    run: Path | None = None,
    latency_ms: float | None = None,
    output: Path | None = None,
    overwrite: bool = False,
    soc_version: str | None = None,
    direct: bool = False,
    json: Json = False,
) -> int:
    """Fit the cost model to measured times.

    Parameters
    ----------
    tables
        Profiler exports or tables of kernels, as `predict` takes them, and tables of whole-model latencies.
    run
        The run directory of the model that you measured. The profile then reproduces that measurement.
    latency_ms
        The measured time of one batch of --run: ais_bench's mean NPU_compute_time. Default: from the TABLE.
    output
        The profile to write. Default: npuflow-profile.json. For tables of several chips, a directory.
    overwrite
        Replace existing files that have different content.
    soc_version
        The chip that was measured, or a profile to start from. Default: each row's own chip.
    direct
        Run without Prefect.
    """
    from ...tasks.analysis.calibrate.command import CalibrationResult, calibrate_tables

    def start_flow() -> None:
        from ..calibration import calibrate_flow

        calibrate_flow(tables or [], output, soc_version, overwrite, run, latency_ms)

    result = (
        calibrate_tables(tables or [], output, soc_version, overwrite, run=run, latency_ms=latency_ms)
        if direct
        else call_flow(start_flow, CalibrationResult)
    )
    return render_result(result, json, _print_calibration)
