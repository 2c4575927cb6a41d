"""`npuflow batch`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ...data.options.batch import Batch
from ...data.storage.run_directory import REPORT
from ...tasks.analysis.batch.command import execute_batch
from ...tasks.analysis.batch.directory import RESULTS_FILE, SUMMARY_FILE
from ...tasks.analysis.batch.results import BatchResult
from ...tasks.analysis.batch.text import format_batch_tables, format_headline
from ...tasks.execution.batch import JobResult
from ...tasks.execution.jobs_file import read_jobs
from .app import Json
from .flow_call import call_flow
from .formatting import (
    console,
    error_console,
    print_findings,
    print_line,
    print_rows,
    render_result,
    to_plain_text,
)

JobsFile = Annotated[Path, Parameter(name="JOBS", help="A TOML file of job tables.")]
Options = Annotated[Batch, Parameter(name="*")]
DEFAULT_OPTIONS = Batch()


def _print_progress(job: JobResult, finished_count: int, job_count: int) -> None:
    error_console.print(
        to_plain_text(f"[{finished_count}/{job_count}] {job.status:6} {job.name}"), soft_wrap=True
    )


def _print_batch(result: BatchResult) -> None:
    for title, rows in format_batch_tables(result):
        console.print(to_plain_text(title, "bold"))
        print_rows(rows)
    console.print(to_plain_text(format_headline(result), "bold"))
    print_findings(result.findings)
    console.print()
    print_line("Results", f"{result.batch_folder}, with {REPORT}, {RESULTS_FILE} and {SUMMARY_FILE}")
    if result.baseline:
        print_line("Baseline", result.baseline)
    if result.flow_run_id:
        print_line("Prefect UI", f"npuflow ui {result.flow_run_id}")


def handle_command(
    jobs: JobsFile, /, *, options: Options = DEFAULT_OPTIONS, direct: bool = False, json: Json = False
) -> int:
    """Run many jobs in parallel, and compare them across chips and with a baseline.

    Parameters
    ----------
    direct
        Run without Prefect.
    """

    def start_flow() -> None:
        from ..batch.flow import ON_JOB, batch_flow

        ON_JOB.set(_print_progress)
        batch_flow(jobs.absolute(), options)

    # Validate the file before the server is started.
    read_jobs(jobs)
    result = execute_batch(jobs, options, _print_progress) if direct else call_flow(start_flow, BatchResult)
    return render_result(result, json, _print_batch)
