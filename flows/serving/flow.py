"""`npuflow llm` as a Prefect flow, with a cached task for each deployment."""

from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from ...data.options.batch import WorkerOptions
from ...data.options.llm import LlmJob
from ...tasks.analysis.serving.command import execute_llm
from ...tasks.analysis.serving.inputs import LlmInputs
from ...tasks.analysis.serving.results import LlmResult, SearchResult
from ...tasks.analysis.serving.text import format_point_rows, format_title, list_result_lines
from ...tasks.report.text import escape_markdown, format_markdown_checks, format_markdown_findings
from ..orchestration.artifacts import open_artifact_publisher
from ..orchestration.driver import PrefectDriver, report_progress
from ..orchestration.states import finish_flow

_DEFAULT_OPTIONS = WorkerOptions()


def _format_run_name() -> str:
    job = LlmJob.model_validate(flow_run.parameters["job"])
    return f"{job.model_name} on {job.device_count or job.parallelism.rank_count} x {job.soc_version}"


def _format_markdown(result: LlmResult) -> str:
    paragraphs = [
        f"# {result.verdict.capitalize()} on {escape_markdown(format_title(result))}",
        "\n".join(f"- **{label}** {escape_markdown(text)}" for label, text in list_result_lines(result)),
        format_markdown_findings(result.findings),
        *format_markdown_checks(result),
    ]
    return "\n\n".join(paragraphs)


@flow(name="npuflow llm", flow_run_name=_format_run_name, persist_result=False)
def llm_flow(job: LlmJob, options: WorkerOptions = _DEFAULT_OPTIONS) -> dict[str, Any]:
    """Predict the latency, throughput and memory of a language model's deployment, or search for the best.

    Args:
        job: The model, the workload, the deployment and the latency limits.
        options: The workers of a search.
    """
    inputs = LlmInputs(job)
    with open_artifact_publisher(["llm", inputs.chip.name, job.model_name]) as publisher:

        def on_progress(finished_count: int, total_count: int) -> None:
            publisher.update_progress(finished_count / total_count)
            report_progress(finished_count, total_count)

        result = execute_llm(inputs, options, on_progress, PrefectDriver())
        if isinstance(result, SearchResult) and result.candidates:
            publisher.publish_table(
                "llm-candidates", "Candidates, best first", format_point_rows(result.candidates)
            )
        publisher.publish_result(result, "llm-summary", _format_markdown(result), result.output_directory)
    return finish_flow(result)
