"""A batch as one Prefect flow: a task for each job, and within it a task for each stage."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.transactions import CommitMode, transaction

from ...data.options.batch import Batch
from ...data.results import Verdict
from ...tasks.analysis.batch.command import JobCallback, execute_batch
from ...tasks.analysis.batch.text import format_batch_markdown, format_job_rows
from ...tasks.execution.batch import BatchDriver, JobResult
from ..orchestration.artifacts import open_artifact_publisher
from ..orchestration.driver import PrefectDriver
from ..orchestration.states import create_failed_state, finish_flow

ON_JOB: ContextVar[JobCallback | None] = ContextVar("on_job", default=None)
"""The caller's progress callback."""
_DEFAULTS = Batch()


@task(name="job", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def _run_job_task(name: str, execute: Callable[[], JobResult]) -> None:
    # By default Prefect commits the stages' cache records when the job ends, too late for concurrent jobs.
    with transaction(commit_mode=CommitMode.EAGER):
        result = execute()
    if result.verdict is not Verdict.PASSED:
        return create_failed_state(result)
    get_run_logger().info("The results of %s are in %s.", name, result.output_directory)
    return None


class _PrefectDriver(PrefectDriver, BatchDriver):
    def run_job(self, name: str, execute: Callable[[], JobResult]) -> JobResult:
        # The task does not return the result, because Prefect would traverse it in search of futures.
        results: list[JobResult] = []
        state = _run_job_task(name, lambda: results.append(execute()) or results[0], return_state=True)
        if not results:
            state.result()
        return results[0]


def _report_progress(job_result: JobResult, finished_count: int, job_count: int) -> None:
    # Dask pickles the flow function with every global that it names, and a ContextVar cannot be pickled.
    if callback := ON_JOB.get():
        callback(job_result, finished_count, job_count)


@contextmanager
def _filter_stage_logs() -> Iterator[None]:
    """Drop the INFO records of successful stages, which would hide those of the jobs and load the server."""
    logger, flow_run_id = logging.getLogger("prefect.task_runs"), str(flow_run.id)

    def should_log_record(record: logging.LogRecord) -> bool:
        fields = vars(record)
        return (
            record.levelno > logging.INFO
            or fields.get("task_name") == "job"
            or fields.get("flow_run_id") != flow_run_id
        )

    logger.addFilter(should_log_record)
    try:
        yield
    finally:
        logger.removeFilter(should_log_record)


def _format_run_name() -> str:
    return f"batch {Path(flow_run.parameters['jobs_file']).stem}"


@flow(name="npuflow batch", flow_run_name=_format_run_name, persist_result=False)
def batch_flow(jobs_file: Path, batch: Batch = _DEFAULTS) -> dict[str, Any]:
    """Run every job of a jobs file, and compare the results with a baseline.

    Args:
        jobs_file: A TOML file of [[job]] tables. It is read again for each run.
        batch: The output directory, the workers and the budgets.
    """
    with open_artifact_publisher(["batch"]) as publisher, _filter_stage_logs():

        def on_job(job_result: JobResult, finished_count: int, job_count: int) -> None:
            publisher.update_progress(finished_count / job_count)
            _report_progress(job_result, finished_count, job_count)

        result = execute_batch(jobs_file, batch, on_job, _PrefectDriver())
        publisher.publish_table("batch-jobs", "Jobs", format_job_rows(result))
        publisher.publish_result(result, "batch-summary", format_batch_markdown(result), result.batch_folder)
    return finish_flow(result)
