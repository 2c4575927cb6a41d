"""The typed results of `llm` and `llm --search`. A figure that is unknown is None."""

from collections.abc import Iterable
from typing import Literal

from ....data.options.llm import LlmJob
from ....data.results import FlowResult, Record

Interval = tuple[float, float]
"""The range that contains 80% of published measurements, relative to the prediction."""


class Percentiles(Record):
    p50: float
    p90: float
    p99: float


class MemoryParts(Record):
    """The memory of the rank that has the least room for the KV cache, in bytes."""

    visible_bytes: int
    budget_bytes: int  # visible_bytes * gpu_memory_utilization
    weight_bytes: int
    activation_bytes: int
    runtime_bytes: int
    communication_bytes: int
    graph_bytes: int
    kv_cache_bytes: int


class StepFigures(Record):
    """A step with the mean shape of its kind. Each of the two breakdowns adds up to `time_ms`."""

    kind: Literal["prefill", "decode"]  # a prefill step may also decode other requests
    count: int
    tokens: float
    requests: float
    time_ms: float
    bound: str  # "host" if the launches take longer than the kernels, or else the largest entry below
    time_by_bound_ms: dict[str, float]
    time_by_part_ms: dict[str, float]


class Deployment(Record):
    device_count: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool
    quantization: str | None
    flags: tuple[str, ...] = ()  # the arguments that reproduce the figures with `llm MODEL`
    vllm_command: str = ""
    vllm_environment: dict[str, str] = {}  # noqa: RUF012


class Point(Deployment):
    """A deployment under one load."""

    concurrency: int | None = None
    request_rate: float | None = None
    request_count: int = 0
    ttft_ms: float | None = None
    ttft_percentiles_ms: Percentiles | None = None
    ttft_interval_ms: Interval | None = None
    tpot_ms: float | None = None
    tpot_percentiles_ms: Percentiles | None = None
    tpot_interval_ms: Interval | None = None
    e2e_ms: float | None = None
    e2e_percentiles_ms: Percentiles | None = None
    e2e_interval_ms: Interval | None = None
    output_tokens_per_s: float | None = None
    output_tokens_per_s_interval: Interval | None = None
    output_tokens_per_s_per_device: float | None = None
    requests_per_s: float | None = None
    duration_s: float | None = None
    preemptions: int = 0
    kv_cache_tokens: int = 0  # of one replica
    peak_kv_cache_usage: float | None = None  # from 0 to 1
    weight_bytes: int = 0  # of the largest rank
    memory: MemoryParts | None = None
    steps: tuple[StepFigures, ...] = ()
    is_overloaded: bool = False  # requests arrive faster than they finish, so the queue keeps growing
    meets_limits: bool = False  # it fits in memory, and exceeds neither --max_ttft_ms nor --max_tpot_ms
    basis: str = ""


class LlmResult(FlowResult):
    """What a single point and a search have in common."""

    model: str = ""
    chip: str = ""
    input_tokens: float = 0  # the mean of the requests
    output_tokens: float = 0
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    shortfall_bytes: int | None = None  # on one rank, if the model does not fit
    smallest_deployment: Deployment | None = None  # that fits, if this one does not
    output_directory: str = ""


class PointResult(LlmResult, Point):
    """The result of `llm`."""


class SweepPoint(Record):
    """One simulated point of a search, for the plot of throughput against latency."""

    deployment: str  # a label, such as "TP4 DP2 w8a8"
    concurrency: int | None
    ttft_ms: float | None
    tpot_ms: float | None
    output_tokens_per_s: float | None
    meets_limits: bool


class RejectedDeployment(Deployment):
    reason: str


class SearchResult(LlmResult):
    """The result of `llm --search`."""

    device_count: int
    candidates: tuple[Point, ...]  # the best point of each deployment that meets the limits, best first
    rejected: tuple[RejectedDeployment, ...]
    points: tuple[SweepPoint, ...]


def describe_deployment(job: LlmJob, checkpoint_quantization: str | None) -> Deployment:
    quantization = checkpoint_quantization if job.quantization in (None, "none") else job.quantization
    return Deployment(
        device_count=job.parallelism.rank_count, quantization=quantization, **job.parallelism._asdict()
    )


def list_exceeded_limits(point: Point, job: LlmJob) -> list[str]:
    latencies = ("TTFT", point.ttft_ms, job.max_ttft_ms), ("TPOT", point.tpot_ms, job.max_tpot_ms)
    return [
        f"The mean {name} is {latency_ms:,.1f} ms, and --max_{name.lower()}_ms is {limit_ms:g}."
        for name, latency_ms, limit_ms in latencies
        if latency_ms and limit_ms and latency_ms > limit_ms
    ]


def rank_point(point: Point) -> float:
    """Lower is better. At a given arrival rate, every deployment that keeps up has the same throughput."""
    return (point.e2e_ms or 0) if point.request_rate else -(point.output_tokens_per_s or 0)


def select_best_point(points: Iterable[Point]) -> Point | None:
    return min((point for point in points if point.meets_limits), key=rank_point, default=None)
