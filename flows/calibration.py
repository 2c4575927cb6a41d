"""Calibration as a Prefect flow, with a task for each fit."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from ..tasks.analysis.calibrate.command import calibrate_tables
from .orchestration.states import finish_flow


def _run_as_task(name: str, function: Callable[[], Any]) -> Any:
    @task(name=name, cache_policy=NO_CACHE, persist_result=False)
    def run_step() -> Any:
        return function()

    return run_step()


@flow(name="npuflow calibrate", persist_result=False)
def calibrate_flow(
    tables: list[Path],
    output: Path | None = None,
    soc_version: str | None = None,
    overwrite: bool = False,
    run: Path | None = None,
    latency_ms: float | None = None,
) -> dict[str, Any]:
    """Fit the cost model to measured times, and report its error on held-out measurements."""
    result = calibrate_tables(
        tables, output, soc_version, overwrite, _run_as_task, run=run, latency_ms=latency_ms
    )
    create_table_artifact(
        [row.to_dict() for row in result.validation_errors],
        "npuflow-calibration-errors",
        "Error on held-out measurements",
    )
    return finish_flow(result.replace(flow_run_id=flow_run.id))
