"""`npuflow llm`: evaluates one deployment or searches for the best, and writes the output directory."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from ....data.errors import ErrorCode
from ....data.options.batch import WorkerOptions
from ....data.options.llm import LlmJob
from ....data.storage.store import Store
from ...execution.batch import AnalysisSummary
from ...execution.candidates import CandidatePool, Driver, ProgressCallback, SerialPool, start_parallel_pool
from ...execution.request import StageRequest, StageRunner
from .directory import write_output
from .evaluation import create_finding, iterate_load_findings
from .inputs import LlmInputs
from .results import LlmResult, Point, PointResult, SearchResult, list_exceeded_limits
from .search import search_deployments
from .text import format_headline


def _evaluate_point(
    inputs: LlmInputs, pool: CandidatePool, on_progress: ProgressCallback | None
) -> PointResult:
    job = inputs.job
    (evaluation,) = pool.evaluate_candidates([partial(inputs.evaluate_job, job)], on_progress)
    point, findings = inputs.add_commands(evaluation.points[0], job), list(evaluation.findings)
    result = inputs.describe_result(is_timed=not evaluation.errors).convert_to(
        PointResult, **point.get_fields()
    )
    if evaluation.shortfall_bytes:
        smallest, advice = inputs.find_smallest_deployment(job, pool)
        findings[0] = findings[0].replace(message=f"The model does not fit. {findings[0].message} {advice}")
        return result.extend(
            findings, shortfall_bytes=evaluation.shortfall_bytes, smallest_deployment=smallest
        )
    advice = "Reduce the load, or find a better deployment with --search."
    findings += (
        create_finding(ErrorCode.LATENCY_LIMIT_EXCEEDED, "error", f"{problem} {advice}")
        for problem in list_exceeded_limits(point, job)
    )
    return result.extend([*findings, *iterate_load_findings(point)])


def _compute_result(
    inputs: LlmInputs, pool: CandidatePool, on_progress: ProgressCallback | None = None
) -> LlmResult:
    compute_result = search_deployments if inputs.job.search else _evaluate_point
    return write_output(inputs.job, compute_result(inputs, pool, on_progress))


def _summarize_result(result: LlmResult) -> AnalysisSummary:
    """A search trades latency for throughput, so only the throughput of its best candidate is compared."""
    point = next(iter(result.candidates), None) if isinstance(result, SearchResult) else result
    headline, latencies_us = "", {}
    if isinstance(point, Point) and point.output_tokens_per_s:
        headline, latencies_us = (
            format_headline(point),
            {"Time per output token": 1e6 / point.output_tokens_per_s},
        )
        if point is result:
            latencies_ms = {"TTFT": point.ttft_ms, "TPOT": point.tpot_ms}
            latencies_us = {label: 1000 * time_ms for label, time_ms in latencies_ms.items() if time_ms}
    return AnalysisSummary(
        headline=headline, latencies_us=latencies_us, output_directory=result.output_directory
    )


def execute_llm_job(job: LlmJob, runner: StageRunner, store: Store) -> tuple[LlmResult, AnalysisSummary]:
    """Run `job` as one job of a batch."""
    result = _compute_result(LlmInputs(job), SerialPool(runner, store))
    return result, _summarize_result(result)


def execute_llm(
    inputs: LlmInputs,
    options: WorkerOptions,
    on_progress: ProgressCallback | None = None,
    driver: Driver | None = None,
) -> LlmResult:
    """Run without Prefect, unless `driver` uses it. One point is computed in this process."""
    driver = driver or Driver()
    if inputs.job.search or options.dask:
        pool_context = start_parallel_pool(options, driver)
    else:
        runner = driver.create_stage_runner(StageRequest.compute_artifact)
        pool_context = nullcontext(SerialPool(runner, Store(remote=options.store)))
    with pool_context as pool:
        return _compute_result(inputs, pool, on_progress).replace(flow_run_id=driver.flow_run_id)


def run_llm(job: LlmJob, options: WorkerOptions | None = None) -> dict[str, Any]:
    """Run `job` without Prefect, and return the object that `npuflow llm --json` prints."""
    return execute_llm(LlmInputs(job), options or WorkerOptions()).to_dict()
