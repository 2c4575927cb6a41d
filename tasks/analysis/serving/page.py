"""The page of `llm` and of `llm --search`."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby

from ...report.page import components
from ...report.page.components import (
    Axis,
    Bar,
    BarChart,
    Block,
    Column,
    Command,
    Figure,
    Figures,
    Line,
    Page,
    ScatterChart,
    Section,
    SideBySide,
    Table,
)
from ...report.page.document import render_page
from ...report.text import format_count, format_size
from .results import Deployment, Interval, LlmResult, Point, PointResult, SearchResult, SweepPoint
from .text import format_deployment, format_title, format_vllm_line

_MAX_COLORED_DEPLOYMENTS = 7
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "End to end"}
_MEMORY_PARTS = {
    "weight_bytes": "Weights",
    "kv_cache_bytes": "KV cache",
    "activation_bytes": "Activations",
    "graph_bytes": "Captured graphs",
    "communication_bytes": "Communication",
    "runtime_bytes": "Runtime",
}


def _describe_interval(interval: Interval | None, unit: str = "") -> str:
    bounds = [f"{bound:,.{int(bound < 100)}f}" for bound in interval or ()]
    return f"80% interval: {' to '.join(bounds)} {unit}" if bounds else ""


def _describe_load(point: Point) -> str:
    return f"{point.request_rate:g} requests/s" if point.request_rate else f"concurrency {point.concurrency}"


def _list_point_figures(point: Point) -> Iterator[Figure]:
    if point.output_tokens_per_s is None:
        for label in ("Output tokens/s", "TTFT", "TPOT"):
            yield Figure(label, None, detail="It cannot serve this load.")
        return
    yield Figure(
        "Output tokens/s",
        point.output_tokens_per_s,
        "number",
        _describe_interval(point.output_tokens_per_s_interval),
    )
    for name, label in _LATENCIES.items():
        if (mean_ms := getattr(point, f"{name}_ms")) is None:
            yield Figure(label, None, detail="There is only one output token.")
        else:
            yield Figure(
                label,
                mean_ms,
                "milliseconds",
                _describe_interval(getattr(point, f"{name}_interval_ms"), "ms"),
            )
    yield Figure("Basis", point.basis)


def _build_time_section(point: Point) -> Section:
    rows = [
        [label, getattr(point, f"{name}_ms"), percentiles.p50, percentiles.p90, percentiles.p99]
        for name, label in _LATENCIES.items()
        if (percentiles := getattr(point, f"{name}_percentiles_ms"))
    ]
    columns = [Column("Figure"), *(Column(title, "milliseconds") for title in ("Mean", "P50", "P90", "P99"))]
    blocks: list[Block] = [Table("Latency of the requests", columns, rows)]
    for step in point.steps:
        size = f"{step.tokens:,.0f} tokens of {step.requests:,.1f} requests"
        note = f"The mean of {format_count(step.count, 'step')}: {size}."
        charts = [
            BarChart(
                f"{step.kind.capitalize()} step, by {aspect}",
                "milliseconds",
                [
                    Bar(name.replace("_", " "), time_ms)
                    for name, time_ms in sorted(times.items(), key=lambda item: -item[1])
                    if time_ms
                ],
                text,
            )
            for aspect, times, text in (
                ("part", step.time_by_part_ms, note),
                ("bound", step.time_by_bound_ms, "A kernel counts for the resource that limits it."),
            )
        ]
        blocks.append(SideBySide(charts))
    answer = " ".join(
        f"A {step.kind} step takes {step.time_ms:,.1f} ms and is bound by {step.bound}."
        for step in point.steps
    )
    return Section("Where does the time go?", answer, blocks, "Time")


def _build_point_sections(point: Point, shortfall_bytes: int | None = None) -> Iterator[Section]:
    if point.steps:
        yield _build_time_section(point)
    if not (memory := point.memory):
        return
    sizes = {label: getattr(memory, name) for name, label in _MEMORY_PARTS.items()}
    bars = [Bar(label, size) for label, size in sorted(sizes.items(), key=lambda item: -item[1]) if size > 0]
    answer = f"Each device may use {format_size(memory.budget_bytes)} of {format_size(memory.visible_bytes)}."
    blocks: list[Block] = [BarChart("Memory of the fullest device", "size", bars)]
    if shortfall_bytes:
        answer += f" The model needs {format_size(shortfall_bytes)} more."
    elif point.peak_kv_cache_usage is not None:
        figures = [
            Figure("KV cache", point.kv_cache_tokens, "count", "Tokens per replica"),
            Figure("Peak use", point.peak_kv_cache_usage, "percent", "Of the KV cache"),
            Figure("Preemptions", point.preemptions, "count"),
        ]
        blocks.insert(0, Figures(figures))
    yield Section("What holds the memory?", answer, blocks, "Memory")


def _build_command_section(result: LlmResult, deployment: Deployment, answer: str) -> Section:
    commands = {
        "Serve it with vLLM": deployment.vllm_command and format_vllm_line(deployment),
        "Predict it with npuflow": deployment.flags
        and shlex.join(["npuflow", "llm", result.model, *deployment.flags]),
    }
    blocks = [Command(label, text) for label, text in commands.items() if text]
    return Section("What should I run?", answer, blocks, "Commands")


def _build_sweep_chart(result: SearchResult, name: str, points: Sequence[SweepPoint]) -> ScatterChart:
    """`name` is that of a latency. The best deployments have colors, and the others are grey."""
    labels = [*map(format_deployment, result.candidates), *(point.deployment for point in points)]
    ranks = {label: rank for rank, label in enumerate(dict.fromkeys(labels))}
    dots, lines = [], []
    ordered = sorted(points, key=lambda point: (ranks[point.deployment], point.concurrency or 0))
    for label, group in groupby(ordered, key=lambda point: point.deployment):
        series = label if ranks[label] < _MAX_COLORED_DEPLOYMENTS else "Others"
        group_dots = [
            components.Point(
                getattr(point, f"{name}_ms"),
                point.output_tokens_per_s or 0,
                label + (f" at concurrency {point.concurrency:,}" if point.concurrency else ""),
                series,
            )
            for point in group
        ]
        dots += group_dots
        lines.append(Line(series, [(dot.x, dot.y) for dot in group_dots]))
    if limit_ms := getattr(result, f"max_{name}_ms"):
        lines.append(Line(f"--max_{name}_ms", [(limit_ms, 0), (limit_ms, max(dot.y for dot in dots))]))
    x_axis = Axis(f"Mean {_LATENCIES[name]}", "milliseconds", is_logarithmic=name == "ttft")
    note = "Each line is one deployment under a growing load. Higher and further left is better."
    return ScatterChart(
        f"Throughput against {_LATENCIES[name]}", x_axis, Axis("Output tokens/s"), dots, lines, note
    )


def _build_search_section(result: SearchResult) -> Section:
    blocks: list[Block] = []
    if result.candidates:
        columns = [Column("Deployment"), Column("Load"), Column("Output tokens/s", "number", has_bars=True)]
        columns += [Column("TTFT", "milliseconds"), Column("TPOT", "milliseconds")]
        rows = [
            [
                *(format_deployment(point), _describe_load(point), point.output_tokens_per_s, point.ttft_ms),
                *(point.tpot_ms or "", point.kv_cache_tokens, point.basis),
            ]
            for point in result.candidates
        ]
        note = "The best load of each deployment that meets the limits, best first."
        blocks.append(
            Table("Candidates", [*columns, Column("KV cache", "count"), Column("Basis")], rows, note)
        )
    charts = [
        _build_sweep_chart(result, name, points)
        for name in ("tpot", "ttft")
        if (
            points := [row for row in result.points if getattr(row, f"{name}_ms") and row.output_tokens_per_s]
        )
    ]
    blocks.append(SideBySide(charts))
    if result.rejected:
        rows = [[format_deployment(row), row.reason] for row in result.rejected]
        blocks.append(Table("Rejected deployments", [Column("Deployment"), Column("Reason")], rows))
    answer = "No deployment meets the limits."
    if result.candidates:
        answer = f"{format_deployment(best := result.candidates[0])} at {_describe_load(best)}."
        answer += " The other sections describe it."
    return Section("Which deployment is best?", answer, blocks, "Deployments")


def render_llm_page(result: LlmResult, model_name: str) -> bytes:
    lengths = f"{result.input_tokens:,.0f} input and {result.output_tokens:,.0f} output tokens"
    subtitle = f"{format_title(result)} · {lengths}"
    sections: list[Section] = []
    if isinstance(result, SearchResult):
        point = next(iter(result.candidates), None)
        sections.append(_build_search_section(result))
    else:
        assert isinstance(result, PointResult)
        point, subtitle = result, f"{subtitle} · {_describe_load(result)}"
    if point:
        sections += _build_point_sections(point, result.shortfall_bytes)
    if smallest := result.smallest_deployment:
        answer = f"The smallest deployment that fits is {format_deployment(smallest)}."
        sections.append(_build_command_section(result, smallest, answer))
    elif point and not result.shortfall_bytes:
        sections.append(_build_command_section(result, point, ""))
    figures = list(_list_point_figures(point)) if point else []
    return render_page(Page(model_name, subtitle, figures, sections), result)
