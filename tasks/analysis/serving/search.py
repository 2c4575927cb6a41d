"""`llm --search`: evaluates every split and quantization, and ranks those that meet the limits."""

from functools import partial

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.llm import LlmJob
from ....data.options.parallelism import Parallelism
from ...execution.candidates import CandidatePool, ProgressCallback
from ...partition.splits import list_splits
from ...report.text import format_count
from .evaluation import Evaluation, create_finding, iterate_load_findings
from .inputs import LlmInputs
from .results import (
    Deployment,
    RejectedDeployment,
    SearchResult,
    SweepPoint,
    list_exceeded_limits,
    rank_point,
    select_best_point,
)
from .text import format_deployment

_QUANTIZATIONS = ("w8a8",)
# These cost more accuracy, so they are tried only if nothing else fits.
_FALLBACK_QUANTIZATIONS = ("w4a8", "w4a16")


def list_search_splits(inputs: LlmInputs) -> list[Parallelism]:
    job = inputs.job
    assert job.device_count
    fixed_sizes = {name: size for name in Parallelism._fields if (size := getattr(job, name))}
    splits = [
        split
        for split in list_splits(inputs.config, job.device_count)
        if all(getattr(split, name) == size for name, size in fixed_sizes.items())
    ]
    if not splits:
        constraints = "".join(f" --{name} {size}".removesuffix(" True") for name, size in fixed_sizes.items())
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            f"The model has no valid split for --device_count {job.device_count}{constraints}. "
            "Use another device count, or remove the parallel sizes.",
        )
    # Replicas exchange the same tokens whether they hold whole experts or slices, and whole ones are faster.
    return [
        split
        for split in splits
        if split.enable_expert_parallel
        or split.data_parallel_size == 1
        or split._replace(enable_expert_parallel=True) not in splits
    ]


def _list_quantization_rounds(inputs: LlmInputs) -> list[tuple[str | None, ...]]:
    if inputs.job.quantization or inputs.config.quantization:
        return [(inputs.job.quantization,)]
    own_quantization = () if inputs.config.quantization_error else (None,)
    return [(*own_quantization, *_QUANTIZATIONS), _FALLBACK_QUANTIZATIONS]


def _reject_deployment(evaluation: Evaluation, job: LlmJob) -> RejectedDeployment:
    point = evaluation.points[0]
    reason = evaluation.explain_verdict() or " ".join(list_exceeded_limits(point, job))
    return point.convert_to(Deployment).convert_to(RejectedDeployment, reason=reason)


def _explain_failure(
    result: SearchResult, outcomes: list[tuple[LlmJob, Evaluation]], inputs: LlmInputs, pool: CandidatePool
) -> SearchResult:
    devices = format_count(result.device_count, "device")
    if result.points:
        lowest = [
            f"the lowest {name} is {min(latencies):,.1f} ms"
            for name in ("TTFT", "TPOT")
            if (
                latencies := list(
                    filter(None, (getattr(point, f"{name.lower()}_ms") for point in result.points))
                )
            )
        ]
        message = (
            f"No deployment on {devices} meets the limits: {' and '.join(lowest)}. "
            "Raise the limits, or --device_count."
        )
        return result.extend([create_finding(ErrorCode.LATENCY_LIMIT_EXCEEDED, "error", message)])
    job, evaluation = min(outcomes, key=lambda outcome: outcome[1].shortfall_bytes)
    smallest, advice = inputs.find_smallest_deployment(job, pool)
    closest = f"The closest is {format_deployment(evaluation.points[0])}. {evaluation.explain_verdict()}"
    finding = create_finding(
        ErrorCode.OUT_OF_MEMORY, "error", f"The model does not fit on {devices}. {closest} {advice}"
    )
    return result.extend([finding], shortfall_bytes=evaluation.shortfall_bytes, smallest_deployment=smallest)


def search_deployments(
    inputs: LlmInputs, pool: CandidatePool, on_progress: ProgressCallback | None
) -> SearchResult:
    outcomes: list[tuple[LlmJob, Evaluation]] = []
    for quantizations in _list_quantization_rounds(inputs):
        jobs = [
            inputs.job.apply_split(split).model_copy(update={"quantization": quantization})
            for split in list_search_splits(inputs)
            for quantization in quantizations
        ]
        evaluations = pool.evaluate_candidates(
            [partial(inputs.evaluate_job, job) for job in jobs], on_progress
        )
        outcomes += zip(jobs, evaluations, strict=True)
        if not all(evaluation.shortfall_bytes for evaluation in evaluations):
            break
    ranking, rejected, points, findings = [], [], [], []
    for job, evaluation in outcomes:
        if best := select_best_point(evaluation.points):
            ranking.append((inputs.add_commands(best, job), evaluation))
        else:
            rejected.append(_reject_deployment(evaluation, job))
        if not evaluation.shortfall_bytes:
            findings += evaluation.errors
        if not evaluation.errors:
            points += (
                point.convert_to(SweepPoint, deployment=format_deployment(point))
                for point in evaluation.points
            )
    ranking.sort(key=lambda entry: rank_point(entry[0]))
    if ranking:
        best, evaluation = ranking[0]
        findings += (*evaluation.findings, *iterate_load_findings(best))
        if best.pipeline_parallel_size > 1 and not inputs.job.pipeline_parallel_size:
            message = "--pipeline_parallel_size 1 excludes the candidates with pipeline parallelism."
            findings.append(create_finding(ErrorCode.DEPLOYMENT_UNMEASURED, "note", message))
        if best.quantization and not (inputs.job.quantization or inputs.config.quantization):
            message = (
                f"The best candidate needs a {best.quantization} checkpoint from ModelSlim, whose "
                "accuracy npuflow does not check. --quantization none excludes such candidates."
            )
            findings.append(create_finding(ErrorCode.NEEDS_QUANTIZED_CHECKPOINT, "note", message))
    result = (
        inputs.describe_result(is_timed=bool(points))
        .extend(findings)
        .convert_to(
            SearchResult,
            device_count=inputs.job.device_count,
            candidates=[point for point, _ in ranking],
            rejected=rejected,
            points=points,
        )
    )
    return result if ranking or result.errors else _explain_failure(result, outcomes, inputs, pool)
