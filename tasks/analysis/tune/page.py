"""The report of `tune`."""

from collections.abc import Sequence
from pathlib import Path

from ...report.page.components import (
    Block,
    Card,
    Cards,
    Cell,
    Column,
    Command,
    Figure,
    Page,
    Paragraph,
    Section,
    Status,
    Table,
)  # fmt: skip
from ...report.page.document import render_page
from ...report.page.plan_view import build_advice_cards
from ...report.text import format_count
from . import text
from .results import Candidate, Evaluation, TuneResult

_ACCURACY_STATUSES = {
    "passed": Status("Passed", "passed"),
    "failed": Status("Failed", "failed"),
    "unchecked": Status("Not checked", "neutral"),
}


def _create_objective_figure(result: TuneResult, label: str, evaluation: Evaluation, detail: str) -> Figure:
    if result.objective == "memory":
        return Figure(f"{label} memory", evaluation.total_memory_bytes, "size", detail)
    if evaluation.mean_latency_us is not None:
        return Figure(f"{label} mean latency", evaluation.mean_latency_us, "time", detail)
    if result.objective == "throughput":
        return Figure(f"{label} throughput", evaluation.throughput_per_s, "rate", detail)
    return Figure(f"{label} latency", evaluation.latency_us, "time", detail)


def _build_table(result: TuneResult, title: str, evaluations: Sequence[Evaluation]) -> Table:
    figure = _create_objective_figure(result, "", result.baseline, "")
    is_mean = result.baseline.mean_latency_us is not None
    columns = [
        Column("Settings"),
        Column("Latency", "time"),
        Column("Mean latency", "time") if is_mean else Column("Throughput", "rate"),
        Column("Total memory", "size"),
        Column("Gain", "percent"),
    ]
    rows: list[list[Cell]] = []
    for entry in evaluations:
        rate = entry.mean_latency_us if is_mean else entry.throughput_per_s
        rows.append(
            [text.format_settings(entry), entry.latency_us, rate, entry.total_memory_bytes, entry.gain]
        )
        if isinstance(entry, Candidate):
            tie = "baseline" if entry.is_tie else "best" if entry.ties_with_best else ""
            rows[-1] += [tie, text.format_change_kinds(entry), _ACCURACY_STATUSES[entry.accuracy.status]]
        else:
            rows[-1].append(entry.rejection or "")
    titles = ("Ties with", "Changes", "Accuracy") if isinstance(evaluations[0], Candidate) else ("Rejection",)
    note = f"The gain is in {figure.label.strip()}, over the baseline."
    return Table(title, [*columns, *map(Column, titles)], rows, note)


def _build_card(result: TuneResult, label: str, candidate: Candidate) -> Card:
    blocks: list[Block] = [
        Paragraph(f"{name}: {line}") for name, line in text.iterate_candidate_lines(candidate)
    ]
    if candidate.atc_command:
        blocks.append(Command("Compile with ATC", candidate.atc_command))
    blocks.append(Command("Reproduce the figures", text.format_run_command(result, candidate)))
    gain = text.format_gain(candidate)
    figure = _create_objective_figure(result, "Predicted", candidate, gain and f"Gain: {gain}")
    title = f"{label}: {text.format_settings(candidate)}"
    return Card(title, figure, candidate.cause, candidate.rejection or "", blocks=blocks)


def _build_candidate_section(result: TuneResult) -> Section:
    featured = text.list_featured_candidates(result)
    others = [
        (f"Candidate {index}", candidate)
        for index, candidate in enumerate(result.candidates, 1)
        if all(candidate is not entry for _, entry in featured)
    ]
    blocks: list[Block] = [Cards([_build_card(result, *entry)]) for entry in featured]
    if result.candidates:
        blocks.append(_build_table(result, text.GROUP_TITLES["candidates"], result.candidates))
    if others:
        blocks.append(Cards([_build_card(result, *entry) for entry in others]))
    answer = text.format_headline(result) if result.candidates else result.explain_verdict()
    return Section("Which settings should I use?", answer, blocks, "Candidates")


def _list_sections(result: TuneResult) -> list[Section]:
    sections = [_build_candidate_section(result)]
    for name, question, label, answer in (
        (
            "alternatives",
            "What else would help?",
            "Alternative",
            "Each needs work before ATC can compile it.",
        ),
        ("npuflow_only", "What can only npuflow do?", "Schedule", "ATC has no flag for these settings."),
    ):
        if candidates := getattr(result, name):
            blocks = [
                _build_table(result, text.GROUP_TITLES[name], candidates),
                Cards([_build_card(result, label, candidate) for candidate in candidates]),
            ]
            sections.append(Section(question, answer, blocks, f"{label}s"))
    answer = f"The baseline's plan shows {format_count(len(result.advice), 'cause')} of lost time."
    blocks = [build_advice_cards(result.advice)] if result.advice else []
    sections.append(Section("What should I change in the model?", answer, blocks, "Model"))
    method = "every combination" if result.is_exhaustive else "each setting alone, and then combinations"
    answer = f"The search evaluated {format_count(len(result.evaluations), 'plan')}: {method}."
    table = _build_table(result, "Evaluated plans", result.evaluations)
    return [*sections, Section("What was tried?", answer, [table], "Search")]


def render_tune_page(result: TuneResult) -> bytes:
    figures = [
        _create_objective_figure(result, "Baseline", result.baseline, "ATC's defaults, with your flags")
    ]
    for label, candidate in text.list_featured_candidates(result):
        figures.append(_create_objective_figure(result, label, candidate, text.format_settings(candidate)))
    return render_page(
        Page(Path(result.model).name, text.format_title(result), figures, _list_sections(result)), result
    )
