"""Inspects, verifies and times a vendor file, with the stages and the cache of `run`."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ...data.options.job import Job
from ...data.results import PlanResult, RunResult
from ...data.storage.store import Store
from ...data.tables.base import Tables
from ...data.tables.findings import Finding, Skipped
from ..report.summary import summarize_plan
from .jobs import compute_run, execute_job
from .runner import UnsavedRun, run_pipeline
from .stored_runs import RunOverview


class VendorRun:
    """Has the interface of `StoredRun`, for a vendor file in place of a run directory."""

    def __init__(self, path: Path, **options: Any) -> None:
        self.job = Job(model=path, **{name: value for name, value in options.items() if value is not None})

    @cached_property
    def _run(self) -> UnsavedRun:
        return compute_run(self.job, Store())

    @cached_property
    def tables(self) -> Tables:
        return self._run.tables

    def get_overview(self) -> RunOverview:
        return self._run.result.convert_to(RunOverview)

    def verify_plan(self) -> PlanResult:
        with (store := Store()).acquire_lease():
            pipeline = run_pipeline(self.job, store, until="verify")
            tables = pipeline.tables
            findings, skipped = tables.read_rows(Finding), tables.read_rows(Skipped)
            return summarize_plan(tables, self.job, pipeline.chip, findings, skipped)

    def simulate_plan(self) -> RunResult:
        return execute_job(self.job)
