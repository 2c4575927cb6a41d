"""The page of `npuflow diff`, and the same sections for a batch with a baseline."""

from collections.abc import Iterator, Sequence

from ...data.results import Result
from ..report.page.components import (
    Block,
    Cell,
    Column,
    Figure,
    Format,
    Page,
    Section,
    Status,
    Table,
)
from ..report.page.document import format_page_time, render_page
from ..report.text import format_count, format_size
from .regression import METRICS, FigureChange, RunComparison

_LABELS = {metric.key: metric.label for metric in METRICS}
_FORMATS: dict[str, Format] = {"latency_us": "time", "memory_bytes": "size", "weight_bytes": "size"}

_LabeledChange = tuple[list[str], FigureChange]
"""The job and the gear of a change, or an empty list if there is only one plan, and the change."""


def _format_value(change: FigureChange, value: float) -> str:
    formatters = {"time": format_page_time, "size": format_size}
    # A figure that is not a metric of a run is a labelled latency of an analysis.
    value_format = _FORMATS.get(change.figure, "") if change.figure in _LABELS else "time"
    return formatters.get(value_format, "{:,.0f}".format)(value)


def _label_changes(comparisons: Sequence[RunComparison]) -> list[_LabeledChange]:
    return [
        ([label] if label else [], change)
        for comparison in comparisons
        for change in comparison.changes
        for label in [", ".join(filter(None, (comparison.name, change.gear and f"gear {change.gear}")))]
    ]


def _build_change_table(changes: list[_LabeledChange], label_columns: list[Column]) -> Table:
    columns = [*label_columns, Column("Figure"), Column("Baseline", "number"), Column("Candidate", "number")]
    rows: list[list[Cell]] = [
        [
            *(*label, _LABELS.get(change.figure, change.figure)),
            *(_format_value(change, value) for value in (change.before, change.after)),
            change.after / change.before - 1 if change.before else "",
            Status("Exceeded", "failed") if change.over_budget else Status("Met", "passed"),
        ]
        for label, change in sorted(changes, key=lambda item: not item[1].over_budget)
    ]
    return Table("Changed figures", [*columns, Column("Change", "change"), Column("Budget")], rows)


def _build_cause_tables(changes: list[_LabeledChange], label_columns: list[Column]) -> Iterator[Block]:
    for figure, title in _LABELS.items():
        rows = [
            [*label, cause.name, cause.op, cause.before, cause.after, cause.after - cause.before]
            for label, change in changes
            if change.figure == figure
            for cause in change.causes
        ]
        columns = [*label_columns, Column("Node"), Column("Op")]
        columns += (Column(name, _FORMATS.get(figure, "count")) for name in ("Baseline", "Candidate"))
        columns.append(Column("Difference", columns[-1].format, has_bars=True))
        if rows:
            note = "Each node's time on the critical path." if figure == "latency_us" else ""
            yield Table(f"{title}: largest contributions", columns, rows, note)


def build_comparison_sections(comparisons: Sequence[RunComparison]) -> Iterator[Section]:
    compared = _label_changes(comparisons)
    changes = [(label, change) for label, change in compared if change.before != change.after]
    label_columns = [Column("Plan")] if compared and compared[0][0] else []
    answer = (
        f"{len(changes):,} of {format_count(len(compared), 'figure')} changed, and "
        f"{sum(change.over_budget for _, change in changes):,} exceeded the budget."
    )
    blocks = [_build_change_table(changes, label_columns)] if changes else []
    yield Section("What changed?", answer if compared else "No figure could be compared.", blocks, "Changes")
    causes = list(_build_cause_tables(changes, label_columns))
    if rows := [[row.name, op.name, op.op] for row in comparisons for op in row.new_aicpu_ops]:
        columns, start = [Column("Job"), Column("Node"), Column("Op")], 0 if rows[0][0] else 1
        causes.append(Table("New AI CPU ops", columns[start:], [row[start:] for row in rows]))
    if causes:
        yield Section("Which ops caused it?", "", causes, "Causes")


def render_comparison_page(
    comparisons: Sequence[RunComparison], result: Result, baseline_name: str, candidate_name: str
) -> bytes:
    figures = [
        Figure(
            _LABELS[change.figure],
            change.after,
            _FORMATS.get(change.figure, "count"),
            "Unchanged" if change.after == change.before else f"Was {_format_value(change, change.before)}",
        )
        for label, change in _label_changes(comparisons)
        if not label
    ]
    sections = list(build_comparison_sections(comparisons))
    return render_page(Page(candidate_name, f"Compared with {baseline_name}", figures, sections), result)
