"""Evaluates one deployment: its memory, and its latency and throughput under a load."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import prod
from statistics import fmean, quantiles
from typing import Any

from ....data.chips.profiles import Chip
from ....data.limits import MAX_PROMPT_CHUNKS, check_limit
from ....data.options.llm import LlmJob
from ....data.storage.store import Store
from ...ingest.frontends.huggingface.config import ModelConfig
from ...ingest.frontends.huggingface.step import Block
from .engine import EngineOverheads, StepTimer, load_engine_fit
from .memory import plan_memory, shard_model
from .results import Interval, Percentiles, Point, StepFigures, describe_deployment, list_exceeded_limits
from .scheduler import BLOCK_TOKENS, Request, SchedulerLimits, count_blocks
from .simulation import Layout, StepTotals, simulate_requests
from .step_plans import StepCompiler
from .step_times import KernelTime, StageTimes
from .workload import Workload

_MEASURED_FAMILIES = ("A2", "A3")
_MIN_OVERLOAD_REQUESTS = 20
_OVERLOAD_WAIT_FRACTION = 0.05  # of the arrival period; a shorter wait may be a random burst


def _summarize_latencies(name: str, latencies_us: Sequence[float], ratios: Interval) -> dict[str, Any]:
    if not latencies_us:
        return {}
    latencies_ms = [latency_us / 1000 for latency_us in latencies_us]
    mean_ms, percentiles = fmean(latencies_ms), quantiles(latencies_ms, n=100, method="inclusive")
    return {
        f"{name}_ms": mean_ms,
        f"{name}_percentiles_ms": Percentiles(p50=percentiles[49], p90=percentiles[89], p99=percentiles[98]),
        f"{name}_interval_ms": (mean_ms * ratios[0], mean_ms * ratios[1]),
    }


def _summarize_requests(requests: Sequence[Request], job: LlmJob) -> dict[str, Any]:
    fit, device_count = load_engine_fit(), job.parallelism.rank_count
    intervals = fit.one_device if device_count == 1 else fit.several_devices
    ttft_us = [request.first_token_us - request.arrival_us for request in requests]
    e2e_us = [request.finish_us - request.arrival_us for request in requests]
    tpot_us = [
        (request.finish_us - request.first_token_us) / (request.output_tokens - 1)
        for request in requests
        if request.output_tokens > 1
    ]
    ttft_share = sum(ttft_us) / sum(e2e_us)
    low, high = (
        ttft_share * ttft_ratio + (1 - ttft_share) * token_ratio
        for ttft_ratio, token_ratio in zip(intervals.ttft, intervals.token_time, strict=True)
    )
    duration_s = max(request.finish_us for request in requests) / 1e6
    token_count = sum(request.output_tokens for request in requests)
    tokens_per_s = token_count / duration_s
    shortest_s, longest_s = (duration_s * ratio for ratio in intervals.token_time)
    if job.request_rate:  # no deployment finishes before the last request arrives
        shortest_s = max(shortest_s, requests[-1].arrival_us / 1e6)
    return {
        **_summarize_latencies("ttft", ttft_us, intervals.ttft),
        **_summarize_latencies("tpot", tpot_us, intervals.token_time),
        **_summarize_latencies("e2e", e2e_us, (low, high)),
        "output_tokens_per_s": tokens_per_s,
        "output_tokens_per_s_interval": (token_count / longest_s, token_count / shortest_s),
        "output_tokens_per_s_per_device": tokens_per_s / device_count,
        "requests_per_s": len(requests) / duration_s,
        "duration_s": duration_s,
    }


def _detect_overload(requests: Sequence[Request]) -> bool:
    """If a queue grows linearly, the last quarter of the requests waits 3.5 times the first half's time."""
    waits_us, count = [request.first_token_us - request.arrival_us for request in requests], len(requests)
    if count < _MIN_OVERLOAD_REQUESTS:
        return False
    late_wait_us = fmean(waits_us[-count // 4 :])
    return late_wait_us > max(
        2 * fmean(waits_us[: count // 2]), _OVERLOAD_WAIT_FRACTION * requests[-1].arrival_us
    )


def _classify_part(block: Block, kernel: KernelTime) -> str:
    if kernel.is_collective:
        return "communication"
    if not block.layer:
        return "embedding_and_head"
    return "attention" if kernel.reads_lengths else "linear_and_other"


def _classify_bound(block: Block, kernel: KernelTime) -> str:
    return kernel.bound


def _describe_step(totals: StepTotals, timer: StepTimer) -> StepFigures:
    step = totals.compute_mean_step()
    token_count, launch_mode = timer.plan_launch(step)
    time_ms = timer.time_step(step).latency_us / 1000
    kernel_ms = sum(stage.interpolate_us(step, token_count) for stage in timer.stages) / 1000
    gap_ms = sum(timer.estimate_gap_us(stage, step) for stage in timer.stages) / 1000
    device_ms = kernel_ms + gap_ms
    launch_ms = sum(timer.estimate_launch_us(stage, step, launch_mode) for stage in timer.stages) / 1000
    breakdowns = []
    for classify_kernel in (_classify_bound, _classify_part):
        times_us = defaultdict[str, float](float)
        for stage in timer.stages:
            for name, part in stage.split_kernels(classify_kernel).items():
                times_us[name] += part.interpolate_us(step, token_count)
        scale = kernel_ms / sum(times_us.values())
        breakdown = {name: time_us * scale for name, time_us in times_us.items() if time_us > 0}
        breakdowns.append(breakdown | {"host": max(0.0, time_ms - device_ms)})
    breakdowns[0]["launch"] = breakdowns[0].get("launch", 0.0) + gap_ms
    breakdowns[1]["gaps"] = gap_ms
    return StepFigures(
        kind="prefill" if step.chunks else "decode",
        count=totals.count,
        tokens=step.token_count,
        requests=step.request_count,
        time_ms=time_ms,
        bound="host" if launch_ms > device_ms else max(breakdowns[0], key=breakdowns[0].__getitem__),
        time_by_bound_ms=breakdowns[0],
        time_by_part_ms=breakdowns[1],
    )


class DeploymentModel:
    """The plans are compiled on first use, and serve every load."""

    def __init__(
        self, config: ModelConfig, job: LlmJob, workload: Workload, chip: Chip, store: Store
    ) -> None:
        self.job, self.workload, self.chip = job, workload, chip
        self.compiler = StepCompiler(shard_model(config, job, chip), job, chip, store)
        self.request_tokens = job.max_model_len or workload.longest_request
        activation_bytes = self.compiler.measure_activation_bytes()
        self.memory = plan_memory(self.compiler.model, job, chip, activation_bytes, self.request_tokens)

    @cached_property
    def stages(self) -> list[StageTimes]:
        return self.compiler.time_stages(self.workload)

    @cached_property
    def layout(self) -> Layout:
        job, memory = self.job, self.memory
        _, stage_count, replica_count, _ = job.parallelism
        request_blocks = count_blocks(self.workload.longest_request) + memory.state_blocks
        batch_count = min(stage_count, memory.block_count // request_blocks, job.max_num_seqs)
        limits = SchedulerLimits(
            job.max_num_batched_tokens,
            job.max_num_seqs // batch_count,
            memory.block_count // batch_count,
            memory.state_blocks,
        )
        return Layout(replica_count, batch_count, bool(self.compiler.model.config.experts), limits)

    def count_resident_requests(self) -> int:
        """Return the number of mean requests that the KV cache of a replica holds at their full length."""
        request_blocks = count_blocks(round(sum(self.workload.mean_lengths))) + self.memory.state_blocks
        return self.memory.block_count // request_blocks

    def list_unmeasured_features(self) -> list[str]:
        """Return what this deployment has and no measurement of a served model covers."""
        parallelism, family = self.job.parallelism, self.chip.family
        coupled_count = (
            parallelism.rank_count if self.compiler.model.config.experts else prod(parallelism[:2])
        )
        features = {
            f"the {family} family": family not in _MEASURED_FAMILIES,
            "pipeline parallelism": parallelism.pipeline_parallel_size > 1,
            "a model that spans A2 servers": family == "A2" and coupled_count > 8,
        }
        return [feature for feature, is_present in features.items() if is_present]

    def _get_basis(self) -> str:
        """The engine's overheads vary too much on several devices for their held-out error to be low."""
        if self.list_unmeasured_features():
            return "extrapolated"
        return "calibrated" if self.job.parallelism.rank_count == 1 else "borrowed"

    def describe_memory(self) -> Point:
        """Return the point with only the figures that need no simulation."""
        unknown_figures = {
            name: field.default for name, field in Point.model_fields.items() if not field.is_required()
        }
        figures = {
            "kv_cache_tokens": self.memory.block_count * BLOCK_TOKENS,
            "weight_bytes": self.memory.weight_bytes,
            "memory": self.memory.parts,
            "concurrency": None if self.job.request_rate else self.job.concurrency or 1,
            "request_rate": self.job.request_rate,
            "basis": self._get_basis(),
        }
        return describe_deployment(self.job, self.compiler.model.config.quantization).convert_to(
            Point, **unknown_figures | figures
        )

    def simulate_load(
        self,
        concurrency: int | None = None,
        overheads: EngineOverheads | None = None,
        describes_steps: bool = True,
    ) -> Point:
        """Simulate the job's load, or a closed loop of `concurrency`. The model must fit in memory."""
        job = self.job.model_copy(update={"concurrency": concurrency or self.job.concurrency})
        concurrency = None if job.request_rate else job.concurrency or 1
        replica_count, _, are_replicas_coupled, limits = self.layout
        token_limit = (limits.block_count - limits.state_blocks) * BLOCK_TOKENS
        requests = self.workload.create_requests(
            job, token_limit, 1 if are_replicas_coupled else replica_count
        )
        chunk_count = sum(request.input_tokens for request in requests) // job.max_num_batched_tokens
        check_limit("The input tokens divided by --max_num_batched_tokens", chunk_count, MAX_PROMPT_CHUNKS)
        overheads = overheads or load_engine_fit().overheads
        if self.workload.is_static_batch(job):  # it is submitted offline, without the HTTP server
            overheads = overheads.replace(request_us=0)
        timer = StepTimer(self.stages, job, overheads)
        statistics = simulate_requests(requests, concurrency, self.layout, timer)
        step_totals = (statistics.prefill, statistics.decode) if describes_steps else ()
        point = self.describe_memory().replace(
            **_summarize_requests(requests, job),
            concurrency=concurrency,
            request_count=len(requests),
            is_overloaded=bool(job.request_rate) and _detect_overload(requests),
            preemptions=statistics.preemption_count,
            peak_kv_cache_usage=statistics.peak_usage,
            steps=[_describe_step(totals, timer) for totals in step_totals if totals.count],
        )
        return point.replace(meets_limits=not list_exceeded_limits(point, job))
