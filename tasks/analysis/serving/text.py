"""The results of `llm` as text, for the terminal and the Prefect UI."""

import shlex
from collections.abc import Iterator, Sequence

from ...report.text import format_count, format_size
from .results import Deployment, Interval, LlmResult, Point, PointResult, SearchResult

MAX_LISTED_CANDIDATES = 10


def format_deployment(deployment: Deployment) -> str:
    parts = [
        f"TP{deployment.tensor_parallel_size}",
        deployment.pipeline_parallel_size > 1 and f"PP{deployment.pipeline_parallel_size}",
        deployment.data_parallel_size > 1 and f"DP{deployment.data_parallel_size}",
        deployment.enable_expert_parallel and "EP",
        deployment.quantization,
    ]
    return " ".join(part for part in parts if part)


def format_vllm_line(deployment: Deployment) -> str:
    """Return the command with its environment variables, for a shell."""
    variables = (f"{name}={value}" for name, value in deployment.vllm_environment.items())
    return " ".join([*variables, deployment.vllm_command])


def _format_milliseconds(time_ms: float | None) -> str:
    return "none" if time_ms is None else f"{time_ms:,.{1 if time_ms < 1000 else 0}f} ms"


def _format_interval(interval: Interval | None) -> str:
    bounds = (f"{bound:,.{int(bound < 100)}f}" for bound in interval or ())
    return f"80% interval {' to '.join(bounds)}"


def _format_load(point: Point) -> str:
    if point.request_rate:
        return f"{point.request_rate:g} requests/s"
    return f"concurrency {point.concurrency:,}"


def format_title(result: LlmResult) -> str:
    assert isinstance(result, PointResult | SearchResult)
    subject = format_deployment(result) if isinstance(result, PointResult) else "search"
    return f"{result.device_count:,} x {result.chip}, {subject}"


def format_headline(point: Point) -> str:
    latencies = f"TTFT {_format_milliseconds(point.ttft_ms)}, TPOT {_format_milliseconds(point.tpot_ms)}"
    return f"{format_deployment(point)}: {point.output_tokens_per_s:,.0f} tokens/s, {latencies}"


def _format_lengths(result: LlmResult) -> str:
    return f"{result.input_tokens:,.0f} input and {result.output_tokens:,.0f} output tokens"


def _iterate_timing_lines(point: Point) -> Iterator[tuple[str, str]]:
    for name in ("ttft", "tpot", "e2e"):
        if percentiles := getattr(point, f"{name}_percentiles_ms"):
            mean, interval = getattr(point, f"{name}_ms"), getattr(point, f"{name}_interval_ms")
            tail = ", ".join(
                f"{label.upper()} {_format_milliseconds(time_ms)}" for label, time_ms in percentiles
            )
            yield name.upper(), f"{_format_milliseconds(mean)} ({_format_interval(interval)}); {tail}"
    tokens = f"{point.output_tokens_per_s:,.1f} output tokens/s"
    interval = _format_interval(point.output_tokens_per_s_interval)
    yield "Throughput", f"{tokens} ({interval}), {point.requests_per_s:,.2f} requests/s"
    for step in point.steps:
        shares = ", ".join(
            f"{name.replace('_', ' ')} {time_ms / step.time_ms:.0%}"
            for name, time_ms in sorted(step.time_by_part_ms.items(), key=lambda entry: -entry[1])
        )
        duration, size = _format_milliseconds(step.time_ms), format_count(round(step.tokens), "token")
        yield step.kind.capitalize(), f"{duration} for a step of {size}, bound by {step.bound}: {shares}"


def iterate_point_lines(result: PointResult) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each line."""
    count = f", {format_count(result.request_count, 'request')}" if result.request_count else ""
    yield "Workload", f"{_format_lengths(result)}, {_format_load(result)}{count}"
    if result.output_tokens_per_s is not None:
        yield from _iterate_timing_lines(result)
        usage = f"at most {result.peak_kv_cache_usage:.0%} in use"
        yield "KV cache", f"{result.kv_cache_tokens:,} tokens per replica, {usage}"
    if memory := result.memory:
        names = ("weight", "kv_cache", "activation", "graph", "communication", "runtime")
        labels = ("weights", "KV cache", "activations", "graphs", "communication", "runtime")
        sizes = (getattr(memory, f"{name}_bytes") for name in names)
        parts = ", ".join(
            f"{label} {format_size(size)}" for label, size in zip(labels, sizes, strict=True) if size
        )
        yield "Memory", f"{format_size(memory.budget_bytes)} allowed per device: {parts}"
    if not result.shortfall_bytes:
        yield "Serve", format_vllm_line(result)


def iterate_search_lines(result: SearchResult) -> Iterator[tuple[str, str]]:
    yield "Workload", _format_lengths(result)
    deployment_count = format_count(len(result.candidates) + len(result.rejected), "deployment")
    point_count = format_count(len(result.points), "point")
    yield "Searched", f"{deployment_count} at {point_count}; {len(result.rejected):,} rejected"
    for best in result.candidates[:1]:
        yield "Best", f"{format_deployment(best)} at {_format_load(best)}"
        yield "Serve", format_vllm_line(best)
        yield "Details", shlex.join(["npuflow", "llm", result.model, *best.flags])


def format_point_rows(points: Sequence[Point]) -> list[dict[str, str]]:
    return [
        {
            "Deployment": format_deployment(point),
            "Load": _format_load(point),
            "Tokens/s": f"{point.output_tokens_per_s or 0:,.0f}",
            "TTFT": _format_milliseconds(point.ttft_ms),
            "TPOT": _format_milliseconds(point.tpot_ms),
            "KV tokens": f"{point.kv_cache_tokens:,}",
            "Basis": point.basis,
        }
        for point in points
    ]


def list_result_lines(result: LlmResult) -> list[tuple[str, str]]:
    assert isinstance(result, PointResult | SearchResult)
    return list(
        iterate_point_lines(result) if isinstance(result, PointResult) else iterate_search_lines(result)
    )
