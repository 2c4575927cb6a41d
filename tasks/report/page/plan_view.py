"""The sections that describe one plan: its time, its memory and the advice. The report stage caches them."""

import json
import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence

from ....data.chips.profiles import Chip
from ....data.results import Advice, RunResult
from ....data.tables.base import Tables
from ....data.tables.graph import Buffer, Node
from ....data.tables.results import Span
from ..advice import list_model_advice
from ..text import format_count, format_size
from .components import (
    Bar,
    BarChart,
    Block,
    Card,
    Cards,
    Column,
    Figure,
    Figures,
    NodeLinks,
    PlanChart,
    Section,
    SideBySide,
    Table,
)
from .document import encode_components, format_page_time
from .live_buffers import MemoryUse, compute_memory_use
from .plan_data import build_plan_data
from .unknowns import explain_unknown_latency, explain_unknown_memory

_MAX_BARS, _MAX_PEAK_BUFFERS, _MAX_ADVICE, _MAX_ADVICE_NODES = 8, 500, 50, 100
_TIME_TITLE, _MEMORY_TITLE = "Where does the time go?", "What holds the memory?"


def _build_op_type_bars(spans: list[Span]) -> list[Bar]:
    """Return the time of the slowest op types, slowest first, split by whether it is on the critical path."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for span in spans:
        if span.op:
            times[span.op][not span.critical] += span.end_us - span.start_us
    rows = sorted(times.items(), key=lambda item: -sum(item[1]))
    if len(rows) > _MAX_BARS:
        others = [pair for _, pair in rows[_MAX_BARS - 1 :]]
        rows[_MAX_BARS - 1 :] = [(f"{len(others)} other types", list(map(sum, zip(*others, strict=True))))]
    return [
        Bar(op, time_us, series)
        for op, pair in rows
        for time_us, series in zip(pair, ("On critical path", "In parallel with it"), strict=True)
        if time_us
    ]


def _list_time_figures(result: RunResult) -> list[Figure]:
    figures = []
    if bounds := result.latency_bounds_us:
        detail = f"The latency is {format_page_time(result.latency_us or 0)}"
        figures.append(Figure("Lower bound", max(bounds.critical_path, bounds.resources), "time", detail))
    figures.append(Figure("Tasks", result.tasks, "count", f"From {format_count(result.nodes, 'node')}"))
    if result.contexts:
        figures.append(Figure("Contexts", result.contexts, "count"))
    return [*figures, Figure("Basis", result.latency_basis, detail=f"Fitted on {result.calibration}")]


def _build_time_section(tables: Tables, result: RunResult) -> Section:
    bars = _build_op_type_bars(spans := tables.read_rows(Span))
    views = [PlanChart("timeline"), PlanChart("ops")] if spans else [PlanChart("ops")]
    if result.latency_us is None:
        answer = f"The latency is unknown. {explain_unknown_latency(result)}"
        return Section(_TIME_TITLE, answer + (" These tasks ran." if spans else ""), views, "Time")
    if not bars:
        return Section(_TIME_TITLE, "No op has work to do.", views, "Time")
    slowest_op, op_type = result.slowest_ops[0], bars[0].label
    share = sum(bar.value for bar in bars if bar.label == op_type) / (sum(bar.value for bar in bars) or 1)
    answer = (
        f"{op_type} takes {share:.0%} of the time of all ops. The slowest op is {slowest_op.name}, "
        f"with {format_page_time(slowest_op.time_us)}."
    )
    chart = BarChart("Time by op type", "time", bars)
    blocks = [Figures(_list_time_figures(result)), *views, SideBySide([chart, PlanChart("roofline")])]
    return Section(_TIME_TITLE, answer, blocks, "Time")


def _build_memory_section(tables: Tables, result: RunResult, memory: MemoryUse) -> Section:
    if result.memory_bytes is None:
        return Section(
            _MEMORY_TITLE, f"The memory is unknown. {explain_unknown_memory(result)}", (), "Memory"
        )
    figures = [Figure("Arena", result.memory_bytes, "size"), Figure("Weights", result.weight_bytes, "size")]
    if not (live := memory.list_peak_allocations()):
        return Section(_MEMORY_TITLE, "No op used a buffer.", [Figures(figures)], "Memory")
    names = dict(enumerate(tables.read_column(Node, "name")))
    buffers = dict(enumerate(tables.read_rows(Buffer)))
    rows = [
        [
            *((buffer.name, buffer.space) if (buffer := buffers.get(row.buffer)) else ("workspace",) * 2),
            row.size,
            *(NodeLinks([names[node]]) if node in names else "" for node in (row.first_node, row.last_node)),
        ]
        for row in live[:_MAX_PEAK_BUFFERS]
    ]
    newest = max(live, key=lambda row: (row.start_us, row.first_node))
    moment = f"when {names[newest.first_node]} starts" if newest.first_node in names else "at the start"
    answer = (
        f"The peak is {format_size(memory.peak_bytes)} in {format_count(len(live), 'buffer')}, {moment}. "
        f"The largest, {rows[0][0]}, holds {live[0].size / memory.peak_bytes:.0%} of it."
    )
    figures.insert(1, Figure("Peak in this run", memory.peak_bytes, "size"))
    columns = [Column("Buffer"), Column("Space"), Column("Size", "size", has_bars=True)]
    columns += [Column("Written by"), Column("Last used by")]
    note = f"The largest {len(rows):,} of {len(live):,}." if len(rows) < len(live) else ""
    blocks = [Figures(figures), PlanChart("memory"), Table("Buffers at the peak", columns, rows, note)]
    return Section(_MEMORY_TITLE, answer, blocks, "Memory")


def build_advice_cards(advice: Sequence[Advice]) -> Cards:
    cards = []
    for entry in advice[:_MAX_ADVICE]:
        share = "" if entry.share is None else f"{entry.share:.1%} of the latency"
        figure = Figure("At stake", entry.time_us, "time", "Not timed" if entry.time_us is None else share)
        note = entry.evidence and f"Evidence: {entry.evidence}."
        if len(entry.nodes) > _MAX_ADVICE_NODES:
            note += f" The first {_MAX_ADVICE_NODES} of {len(entry.nodes):,} nodes are listed."
        cards.append(Card(entry.cause, figure, entry.action, note, entry.nodes[:_MAX_ADVICE_NODES]))
    return Cards(cards)


def _build_advice_section(tables: Tables, chip: Chip, result: RunResult) -> Section:
    blocks: list[Block] = []
    if result.errors and result.latency_us is None:
        answer = "Correct the errors at the top of this page first."
    elif advice := list_model_advice(tables, chip):
        blocks.append(build_advice_cards(advice))
        answer = f"The plan shows {format_count(len(advice), 'cause')} of lost time, the largest first."
    elif result.vendor:
        answer = "The plan has no AI CPU fallback and no format conversion."
    else:
        answer = "The plan has no AI CPU fallback, no format conversion and no badly aligned channel count."
    return Section("What should I change?", answer, blocks, "Advice")


def encode_plan_view(tables: Tables, chip: Chip, result: RunResult) -> bytes:
    """Return the `content` of a `PlanView`: JSON, compressed and in Base64."""
    memory = compute_memory_use(tables)
    sections = [
        _build_time_section(tables, result),
        _build_memory_section(tables, result, memory),
        _build_advice_section(tables, chip, result),
    ]
    content = build_plan_data(tables, chip, memory) | {
        "sections": encode_components(sections),
        "arena_bytes": result.memory_bytes,
    }
    text = json.dumps(content, separators=(",", ":"), check_circular=False)
    return b64encode(zlib.compress(text.encode(), level=1))
