"""`npuflow run` as a Prefect flow, with a task for each stage."""

from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from ..data.options.job import Job
from ..data.options.shapes import parse_gears
from ..data.results import RunResult
from ..data.storage.run_directory import REPORT
from ..data.storage.store import Store
from ..tasks.execution.jobs import execute_job, resolve_job
from ..tasks.execution.prefect_task import PrefectRunner
from ..tasks.execution.prefetch import STAGE_PROVIDER, StageProvider
from ..tasks.execution.runner import StageCallback, StageResult
from ..tasks.pipeline import list_stage_names
from ..tasks.report.text import (
    escape_markdown,
    format_markdown_checks,
    format_markdown_findings,
    format_markdown_table,
    format_size,
    format_throughput,
    format_time,
)
from .orchestration.artifacts import open_artifact_publisher
from .orchestration.states import finish_flow

ON_STAGE: ContextVar[StageCallback | None] = ContextVar("on_stage", default=None)
"""The caller's progress callback. It is not a flow parameter, because Prefect stores and displays those."""


def _format_run_name() -> str:
    job = Job.model_validate(flow_run.parameters["job"])
    name = job.model_name if job.model else job.rank_models[0].stem if job.rank_models else "example"
    return f"{name} on {job.soc_version}, {job.schedule}"


def _format_run_markdown(result: RunResult) -> str:
    figures = {"Latency": "none" if result.latency_us is None else format_time(result.latency_us)}
    figures["Throughput"] = format_throughput(result.throughput_per_s)
    figures |= {"Arena": format_size(result.memory_bytes), "Weights": format_size(result.weight_bytes)}
    figures |= {
        key.capitalize(): str(getattr(result, key)) for key in ("tasks", "streams", "events", "contexts")
    }
    slowest_rows = [
        {"Op": op.name, "Type": op.op, "Time": format_time(op.time_us), "Bound by": op.bound}
        for op in result.slowest_ops
    ]
    paragraphs = [
        f"# {result.verdict.capitalize()} on {escape_markdown(result.chip or 'no chip')}",
        f"The report is {escape_markdown(Path(result.run_folder, REPORT))}",
        format_markdown_table([figures | {"AI CPU ops": str(len(result.aicpu_ops))}]),
        format_markdown_findings(result.findings),
        *format_markdown_checks(result),
        *([f"## Slowest ops\n\n{format_markdown_table(slowest_rows)}"] if slowest_rows else []),
    ]
    return "\n\n".join(paragraphs)


@flow(name="npuflow run", flow_run_name=_format_run_name, persist_result=False)
def run_flow(job: Job) -> dict[str, Any]:
    """Compile a model, verify the plan, simulate it and write a run directory."""
    callback, job = ON_STAGE.get(), resolve_job(job, Store())
    gears, finished_counter = parse_gears(job), count(1)
    # An estimate: gears and ranks may share stages.
    stage_count = len(list_stage_names(job)) * (len(gears.all) if gears else job.rank_size or 1)
    provider = STAGE_PROVIDER.get() or StageProvider()
    with open_artifact_publisher([job.soc_version, job.schedule, job.model_name]) as publisher:

        def on_stage(result: StageResult) -> None:
            publisher.update_progress(min(next(finished_counter) / stage_count, 1))
            if callback:
                callback(result)

        runner = PrefectRunner(provider.compute_artifact, provider.find_cached_artifact)
        result = execute_job(job, runner, on_stage, run_group=runner.run_group)
        # The times of the stages in the child are their real ones.
        result = result.replace(flow_run_id=flow_run.id, stages=provider.read_outcome() or result.stages)
        publisher.update_progress(1)
        if provider.file_rows:
            publisher.publish_table(
                "stage-files", "Files and findings of the computed stages", provider.file_rows
            )
        publisher.publish_result(result, "run-summary", _format_run_markdown(result), result.run_folder)
    return finish_flow(result)
