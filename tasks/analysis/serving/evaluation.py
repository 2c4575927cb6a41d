"""What a worker computes for one deployment: one load, or the loads of a search."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ....data.chips.profiles import Chip
from ....data.errors import ErrorCode
from ....data.limits import MAX_REQUESTS
from ....data.options.llm import LlmJob
from ....data.results import ReportedFinding, Result, Severity
from ....data.storage.store import Store
from ...ingest.frontends.huggingface.config import ModelConfig
from ...report.text import format_count, format_size
from .results import Deployment, Point, describe_deployment, select_best_point
from .workload import Workload

# The modules that compile are imported on a cache miss only.
if TYPE_CHECKING:
    from .point import DeploymentModel

_BISECTION_COUNT = 3


class Evaluation(Result):
    """The findings are those of the deployment, whatever its load."""

    points: tuple[Point, ...]  # one, without latencies, if the model does not fit
    shortfall_bytes: int = 0


class SmallestDeployment(Result):
    deployment: Deployment | None


def create_finding(code: ErrorCode, severity: Severity, message: str) -> ReportedFinding:
    return ReportedFinding(code=code, severity=severity, message=message)


def _describe_shortfall(model: DeploymentModel) -> str:
    parts, shortfall_bytes = model.memory.parts, model.memory.shortfall_bytes
    other_bytes = parts.activation_bytes + parts.runtime_bytes + parts.communication_bytes + parts.graph_bytes
    cache_bytes = parts.budget_bytes + shortfall_bytes - parts.weight_bytes - other_bytes
    return (
        f"A device lacks {format_size(shortfall_bytes)}: it needs {format_size(parts.weight_bytes)} of "
        f"weights, {format_size(cache_bytes)} of KV cache for one request of {model.request_tokens:,} tokens "
        f"and {format_size(other_bytes)} of other memory, and --gpu_memory_utilization "
        f"{model.job.gpu_memory_utilization:g} allows {format_size(parts.budget_bytes)}."
    )


def _iterate_findings(model: DeploymentModel) -> Iterator[ReportedFinding]:
    if model.memory.shortfall_bytes:
        yield create_finding(ErrorCode.OUT_OF_MEMORY, "error", _describe_shortfall(model))
    elif features := model.list_unmeasured_features():
        message = f"No measurement covers {' or '.join(features)}, so the error may exceed the intervals."
        yield create_finding(ErrorCode.DEPLOYMENT_UNMEASURED, "warning", message)
    yield from map(ReportedFinding.model_validate, model.compiler.errors)
    yield from (create_finding(ErrorCode.CONFIG_ASSUMED, "note", note) for note in model.compiler.model.notes)


def iterate_load_findings(point: Point) -> Iterator[ReportedFinding]:
    if point.is_overloaded:
        message = (
            f"--request_rate is {point.request_rate:g}, and the deployment completes "
            f"{point.requests_per_s:.3g} requests/s, so TTFT grows with --request_count. Lower the rate."
        )
        yield create_finding(ErrorCode.REQUEST_RATE_TOO_HIGH, "warning", message)
    if point.preemptions:
        message = (
            f"The KV cache of {point.kv_cache_tokens:,} tokens is too small for this load, which causes "
            f"{format_count(point.preemptions, 'preemption')}. Use more devices or fewer concurrent requests."
        )
        yield create_finding(ErrorCode.KV_CACHE_FULL, "warning", message)


def _sweep_concurrency(model: DeploymentModel) -> list[Point]:
    """Double the requests per replica until a limit is exceeded or the replica is full, and then bisect."""
    replica_count = model.job.parallelism.data_parallel_size
    limit = min(model.job.max_num_seqs, model.count_resident_requests(), MAX_REQUESTS // replica_count)
    if model.job.request_count or model.workload.is_table:
        limit = min(limit, -(-model.workload.count_requests(model.job) // replica_count))
    points: dict[int, Point] = {}

    def meets_limits(request_count: int) -> bool:
        points[request_count] = model.simulate_load(request_count * replica_count, describes_steps=False)
        return points[request_count].meets_limits

    low, high = 0, 1
    while meets_limits(high) and (low := high) < limit:
        high = min(2 * high, limit)
    for _ in range(_BISECTION_COUNT):
        if high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if meets_limits(middle) else (low, middle)
    if best := select_best_point(points.values()):
        assert best.concurrency
        points[best.concurrency // replica_count] = model.simulate_load(best.concurrency)
    return [points[request_count] for request_count in sorted(points)]


def evaluate_deployment(
    config: ModelConfig, job: LlmJob, workload: Workload, sweeps_concurrency: bool, chip: Chip, store: Store
) -> Evaluation:
    from .point import DeploymentModel

    model = DeploymentModel(config, job, workload, chip, store)
    # A plan with an error has no valid times.
    if model.memory.shortfall_bytes or (model.stages and model.compiler.errors):
        points = [model.describe_memory()]
    else:
        points = _sweep_concurrency(model) if sweeps_concurrency else [model.simulate_load()]
    return Evaluation(
        points=tuple(points),
        shortfall_bytes=model.memory.shortfall_bytes,
        findings=tuple(_iterate_findings(model)),
    )


def evaluate_smallest_deployment(
    config: ModelConfig, job: LlmJob, request_tokens: int, chip: Chip, store: Store
) -> SmallestDeployment:
    from .memory import find_smallest_deployment

    candidate = find_smallest_deployment(config, job, chip, store, request_tokens)
    return SmallestDeployment(deployment=candidate and describe_deployment(candidate, config.quantization))
