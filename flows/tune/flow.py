"""`npuflow tune` as a Prefect flow, with a cached task for each stage of each candidate."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from ...data.options.batch import WorkerOptions
from ...data.options.tune import TuneJob
from ...tasks.analysis.tune import text
from ...tasks.analysis.tune.command import execute_tune
from ...tasks.analysis.tune.results import TuneResult
from ...tasks.report.text import (
    escape_markdown,
    format_markdown_checks,
    format_markdown_findings,
    format_markdown_table,
)
from ..orchestration.artifacts import open_artifact_publisher
from ..orchestration.driver import PrefectDriver, report_progress
from ..orchestration.states import finish_flow

_DEFAULT_OPTIONS = WorkerOptions()


def _get_model_name(job: TuneJob) -> str:
    return job.model_name if job.model else "example"


def _format_run_name() -> str:
    job = TuneJob.model_validate(flow_run.parameters["job"])
    return f"{_get_model_name(job)} for {job.objective}"


def _format_markdown(result: TuneResult) -> str:
    paragraphs = [f"# {result.verdict.capitalize()}. {escape_markdown(text.format_title(result))}"]
    for label, candidate in text.list_featured_candidates(result):
        lines = [(label, text.format_settings(candidate)), *text.iterate_candidate_lines(candidate)]
        lines += [("ATC", candidate.atc_command)] if candidate.atc_command else []
        paragraphs.append("\n".join(f"- **{name}** {escape_markdown(line)}" for name, line in lines))
    for title, candidates in text.list_groups(result):
        paragraphs += [f"## {title}", format_markdown_table(text.format_candidate_rows(result, candidates))]
    return "\n\n".join(
        [*paragraphs, format_markdown_findings(result.findings), *format_markdown_checks(result)]
    )


@flow(name="npuflow tune", flow_run_name=_format_run_name, persist_result=False)
def tune_flow(job: TuneJob, options: WorkerOptions = _DEFAULT_OPTIONS) -> dict[str, Any]:
    """Search for the ATC settings with the best latency, throughput or memory.

    Args:
        job: The model, the objective, the limits, and the flags that are fixed.
        options: The workers.
    """
    with open_artifact_publisher(["tune", _get_model_name(job)]) as publisher:

        def on_progress(finished_count: int, total_count: int) -> None:
            # The search may add another round.
            publisher.update_progress(finished_count / (total_count + 1))
            report_progress(finished_count, total_count)

        result = execute_tune(job, options, on_progress, PrefectDriver())
        publisher.update_progress(1)
        publisher.publish_result(result, "tune-summary", _format_markdown(result), result.output_directory)
    return finish_flow(result)
