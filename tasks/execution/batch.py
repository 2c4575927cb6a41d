"""Runs one job of a batch. Its error becomes a finding of its result."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field, model_validator

from ...data.chips.profiles import load_chip
from ...data.errors import CodedError, ErrorCode
from ...data.options.job import Job
from ...data.results import FlowResult, Record, Result, RunResult, Verdict
from ...data.storage.store import Store
from .candidates import Driver
from .jobs import execute_job
from .jobs_file import JobEntry
from .request import StageRunner


class AnalysisSummary(Record):
    """What a batch shows and compares of a job whose command is not `run`."""

    headline: str
    latencies_us: dict[str, float]  # by label; --max_latency_increase applies to each
    output_directory: str


AnalysisExecutor = Callable[[Any, StageRunner, Store], tuple[Result, AnalysisSummary]]
"""Runs the job of a command that is not `run`."""


class JobResult(FlowResult):
    """`run` is None if the job ended without a plan. In JSON, `run` or `details` is merged into the job."""

    name: str
    model: str
    chip: str | None
    schedule: str
    input_shape: str | None
    card: str | None
    run: RunResult | None = Field(default=None, exclude=True)
    command: str = "run"
    analysis: AnalysisSummary | None = None
    details: dict[str, Any] = Field(default={}, exclude=True)  # the JSON of an analysis

    @model_validator(mode="before")
    @classmethod
    def _nest_run_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if "run_folder" in fields:
            return fields | {"run": fields}
        return {"details": fields} | fields if "analysis" in fields else fields

    def _adjust_json(self, fields: dict[str, Any]) -> dict[str, Any]:
        return (
            (self.run.to_dict() if self.run else self.details)
            | fields
            | {"status": self.status, "verdict": self.verdict.value}
        )

    @property
    def status(self) -> str:
        return "ok" if self.verdict is Verdict.PASSED else self.verdict.value

    @property
    def latency_us(self) -> float | None:
        return self.run.latency_us if self.run else None

    @property
    def has_latency(self) -> bool:
        return self.latency_us is not None or bool(self.analysis and self.analysis.latencies_us)

    @property
    def output_directory(self) -> str | None:
        return self.run.run_folder if self.run else self.analysis and self.analysis.output_directory


class BatchDriver(Driver):
    """The batch flow overrides `run_job` to make each job a Prefect task."""

    def run_job(self, name: str, execute: Callable[[], JobResult]) -> JobResult:
        return execute()


def _to_coded_error(error: Exception) -> CodedError:
    if isinstance(error, CodedError):
        return error
    if isinstance(error, MemoryError):
        return CodedError(ErrorCode.HOST_OUT_OF_MEMORY, "The machine ran out of memory. Use fewer --workers.")
    if isinstance(error, OSError):
        return CodedError(
            ErrorCode.WORKER_DIED if isinstance(error, ChildProcessError) else ErrorCode.FILE_ERROR,
            str(error),
        )
    traceback.print_exception(error)
    return CodedError(ErrorCode.INTERNAL_ERROR, f"Internal error: {error!r}")


def _execute_entry(
    entry: JobEntry,
    analyses: Mapping[str, AnalysisExecutor],
    runner: StageRunner,
    store: Store,
    flow_run_id: str | None,
) -> JobResult:
    job = entry.job
    result = JobResult(
        name=entry.name,
        model=str(job.model),
        chip=job.soc_version,
        schedule=getattr(job, "schedule", ""),
        input_shape=getattr(job, "input_shape", None),
        card=entry.card or None,
        flow_run_id=flow_run_id,
    )
    try:
        result = result.replace(chip=load_chip(job.soc_version).name)
        if type(job) is Job:
            outcome = execute_job(job, runner, store=store)
            fields = {"chip": outcome.chip, "schedule": outcome.schedule, "run": outcome}
        else:
            result = result.replace(command=entry.command)
            outcome, summary = analyses[entry.command](job, runner, store)
            fields = {"analysis": summary, "details": outcome.to_dict()}
    except Exception as error:
        return JobResult.from_error(_to_coded_error(error), **result.get_fields())
    return result.extend(outcome.findings, outcome.skipped, checks=outcome.checks, **fields)


def run_entry(
    entry: JobEntry,
    analyses: Mapping[str, AnalysisExecutor],
    driver: BatchDriver,
    runner: StageRunner,
    store: Store,
) -> JobResult:
    return driver.run_job(
        entry.name, lambda: _execute_entry(entry, analyses, runner, store, driver.flow_run_id)
    )
