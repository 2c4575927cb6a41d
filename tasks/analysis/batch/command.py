"""Runs the jobs of a jobs file, compares them with a baseline, and writes the batch directory."""

from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

from ....data.errors import ErrorCode
from ....data.options.batch import Batch
from ....data.results import COMPARISON_CHECK, ReportedFinding
from ....data.storage.names import UniqueNames, make_file_stem
from ...execution.batch import BatchDriver, JobResult, run_entry
from ...execution.candidates import start_parallel_pool
from ...execution.jobs_file import JobEntry, read_jobs
from ..serving.command import execute_llm_job
from ..tune.command import execute_tune_job
from .directory import begin_batch, finish_batch, open_batch, read_history_baseline
from .results import BatchComparison, BatchResult, compare_batches, label_findings, label_skipped
from .totals import FinishedJobs, check_cards, compare_chips

_ANALYSES = {"llm": execute_llm_job, "tune": execute_tune_job}
"""The commands other than `run` that a job can name. `jobs_file.py` has their options."""

JobCallback = Callable[[JobResult, int, int], None]
"""Receives each finished job, the number of finished jobs and the total number of jobs."""


def _assign_output_directories(
    entries: list[JobEntry], directory: Path, overwrite: bool
) -> Iterator[JobEntry]:
    stems = UniqueNames()
    for entry in entries:
        # Some filesystems ignore case.
        stem = make_file_stem(entry.name)
        stem += stems.reserve_name(stem.lower())[len(stem.lower()) :]
        changes = {
            "output": entry.job.output or directory / stem,
            "overwrite": entry.job.overwrite or overwrite,
        }
        yield entry._replace(job=entry.job.model_copy(update=changes))


def _summarize_batch(
    finished_jobs: FinishedJobs, baseline: BatchResult | None, batch: Batch, directory: Path
) -> BatchResult:
    jobs = tuple(job for _, job in finished_jobs)
    cards, card_result = check_cards(finished_jobs)
    comparison = (
        compare_batches(baseline.jobs, jobs, batch, bool(batch.baseline)) if baseline else BatchComparison()
    )
    failures = [
        finding
        for job in jobs
        for error in job.errors[:1]
        for finding in label_findings(
            job.name, [ReportedFinding(code=error.code, severity="error", message=error.message)]
        )
    ]
    # A job's own failure is reported once.
    regressions = [finding for finding in comparison.findings if finding.code != ErrorCode.NEW_ERROR]
    skipped = [entry for job in jobs for entry in label_skipped(job.name, job.missing_checks)]
    common_checks = [check for check in jobs[0].checks if all(check in job.checks for job in jobs)]
    if comparison.checks:
        common_checks.append(COMPARISON_CHECK)
    return BatchResult(
        jobs=jobs,
        chips=tuple(compare_chips(finished_jobs)),
        cards=tuple(cards),
        baseline=baseline and baseline.batch_folder,
        compared=comparison.jobs,
        batch_folder=str(directory),
        checks=(*common_checks, *card_result.checks),
        skipped=(*skipped, *comparison.skipped, *card_result.skipped),
        findings=(*failures, *regressions, *card_result.findings),
    )


def run_batch(jobs_file: Path, batch: Batch | None = None) -> dict[str, Any]:
    """Run a batch without Prefect, and return the object that `npuflow batch --json` prints."""
    return execute_batch(jobs_file, batch or Batch()).to_dict()


def execute_batch(
    jobs_file: Path, batch: Batch, on_job: JobCallback | None = None, driver: BatchDriver | None = None
) -> BatchResult:
    """Run a batch, without Prefect unless `driver` uses it. A failed job is reported in the result."""
    driver, entries = driver or BatchDriver(), read_jobs(jobs_file)
    job_names = [entry.name for entry in entries]
    if all(entry.job.overwrite for entry in entries):
        batch = batch.model_copy(update={"overwrite": True})
    baseline = open_batch(batch.baseline) if batch.baseline else None
    if batch.history and not baseline:
        baseline = read_history_baseline(batch.history, jobs_file.stem, set(job_names))
    with start_parallel_pool(batch, driver) as pool:
        directory = begin_batch(batch, jobs_file.stem, job_names)
        entries = list(_assign_output_directories(entries, directory, batch.overwrite))
        futures = [pool.submit_candidate(partial(run_entry, entry, _ANALYSES, driver)) for entry in entries]
        for finished_count, future in enumerate(as_completed(futures), 1):
            job_result = future.result()
            if on_job:
                on_job(job_result, finished_count, len(futures))
    finished_jobs = [(entry, future.result()) for entry, future in zip(entries, futures, strict=True)]
    result = _summarize_batch(finished_jobs, baseline, batch, directory).replace(
        flow_run_id=driver.flow_run_id
    )
    finish_batch(result, batch.overwrite)
    return result
