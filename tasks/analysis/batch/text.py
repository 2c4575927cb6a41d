"""A batch's results as tables of text, for the terminal, summary.md and the Prefect UI."""

from collections.abc import Iterator

from ...execution.batch import JobResult
from ...report.text import (
    escape_markdown,
    format_count,
    format_markdown_checks,
    format_markdown_findings,
    format_markdown_table,
    format_size,
    format_throughput,
    format_time,
)
from ..regression import METRICS, FigureChange
from .results import BatchResult, CardTotals, ChipLatencies

Rows = list[dict[str, str]]


def _format_job_row(job: JobResult, changes: tuple[FigureChange, ...]) -> dict[str, str]:
    row = {"Job": job.name, "Status": job.status, "Chip": job.chip or ""}
    baseline_values = {
        change.figure: change.before for change in changes if job.run and change.gear == job.run.gear
    }
    for metric in METRICS:
        value, baseline = getattr(job.run, metric.key, None), baseline_values.get(metric.key)
        row[metric.label] = "" if value is None else metric.format_value(value)
        if baseline is not None and value is not None and baseline != value:
            row[metric.label] += (
                f" ({value / baseline - 1:+.1%})"
                if metric.is_relative and baseline
                else f" ({value - baseline:+})"
            )
    row["Throughput"] = format_throughput(job.run.throughput_per_s) if job.run else ""
    return row | {"AI CPU ops": str(len(job.run.aicpu_ops)) if job.run else ""}


def format_job_rows(result: BatchResult) -> Rows:
    """Jobs that did not pass come first."""
    changes = {comparison.name: comparison.changes for comparison in result.compared}
    jobs = sorted(result.jobs, key=lambda job: job.status == "ok")
    rows = [_format_job_row(job, changes.get(job.name, ())) for job in jobs]
    if any(job.analysis for job in jobs):
        for row, job in zip(rows, jobs, strict=True):
            row["Result"] = job.analysis.headline if job.analysis else ""
    if not any(job.command == "run" for job in jobs):
        return [{key: row[key] for key in ("Job", "Status", "Chip", "Result") if key in row} for row in rows]
    return rows


def _format_chip_rows(comparison: tuple[ChipLatencies, ...]) -> Rows:
    chips = dict.fromkeys((chip for row in comparison for chip in row.latency_us), "")
    return [
        {"Job": row.name, **chips, "Fastest": row.fastest or ""}
        | {chip: "none" if time is None else format_time(time) for chip, time in row.latency_us.items()}
        for row in comparison
    ]


def _format_usage(count: int, limit: int, reserved: int) -> str:
    return f"{count:,} of {limit:,}" + (f" ({reserved:,} reserved)" if reserved else "")


def format_card_row(card: CardTotals) -> dict[str, str]:
    omitted = f", and {len(card.not_counted):,} not counted" if card.not_counted else ""
    return {
        "Card": card.card,
        "Chip": card.chip,
        "Models": f"{card.models}{omitted}",
        "Streams": _format_usage(card.streams, card.limits.streams, card.reserved_streams),
        "Events": _format_usage(card.events, card.limits.events, card.reserved_events),
        "Memory": f"{format_size(card.memory_bytes)} of {format_size(card.limits.memory_bytes)}",
    }


def format_batch_tables(result: BatchResult) -> Iterator[tuple[str, Rows]]:
    yield "Jobs", format_job_rows(result)
    if result.chips:
        yield "Latency by chip", _format_chip_rows(result.chips)
    if result.cards:
        yield "Shared cards", list(map(format_card_row, result.cards))


def format_headline(result: BatchResult) -> str:
    statuses = [job.status for job in result.jobs]
    counts = [f"{statuses.count('failed'):,} failed"]
    if incomplete_count := statuses.count("incomplete"):
        counts.append(f"{incomplete_count:,} incomplete")
    if result.baseline:
        counts.append(f"{sum(bool(job.errors) for job in result.compared):,} worse than the baseline allows")
    return f"{result.verdict.capitalize()}. {format_count(len(statuses), 'job')}: {', '.join(counts)}"


def format_batch_markdown(result: BatchResult) -> str:
    paragraphs = [
        f"# {format_headline(result)}",
        format_markdown_findings(result.findings),
        *format_markdown_checks(result),
    ]
    paragraphs += [
        f"## {title}\n\n{format_markdown_table(rows)}" for title, rows in format_batch_tables(result)
    ]
    paths = {"Batch directory": result.batch_folder, "Baseline": result.baseline}
    paragraphs += [f"{label}: {escape_markdown(path)}" for label, path in paths.items() if path]
    return "\n\n".join(paragraphs) + "\n"
