"""The page of a batch directory. It links to the page of each job."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ....data.results import Verdict
from ....data.storage.run_directory import REPORT
from ...execution.batch import JobResult
from ...report.page.components import Cell, Column, Figure, Link, Page, Section, Table, create_status
from ...report.page.document import render_page
from ...report.text import format_count
from ..regression_page import build_comparison_sections
from .results import BatchResult
from .text import format_card_row

_JOB_COLUMNS = (
    Column("Job"),
    Column("Verdict"),
    Column("Chip"),
    Column("Latency", "time", has_bars=True),
    Column("Throughput", "rate"),
    Column("Arena", "size"),
    Column("Weights", "size"),
    Column("AI CPU ops", "count"),
)


def _link_report(name: str, job_directory: str, batch_directory: str) -> Link:
    return Link(name, Path(os.path.relpath(job_directory, batch_directory), REPORT).as_posix())


def _list_job_cells(job: JobResult, batch_directory: str) -> list[Cell]:
    if not (run := job.run):
        return [job.name, create_status(job.verdict), job.chip, *[None] * 5]
    return [
        *(_link_report(job.name, run.run_folder, batch_directory), create_status(job.verdict), job.chip),
        *(run.latency_us, run.throughput_per_s, run.memory_bytes, run.weight_bytes, len(run.aicpu_ops)),
    ]


def _build_sections(result: BatchResult) -> Iterator[Section]:
    jobs, directory = sorted(result.jobs, key=lambda job: job.verdict is Verdict.PASSED), result.batch_folder
    run_rows = [_list_job_cells(job, directory) for job in jobs if not job.analysis]
    analysis_rows = [
        [
            _link_report(job.name, summary.output_directory, directory),
            create_status(job.verdict),
            job.chip,
            summary.headline,
        ]
        for job in jobs
        if (summary := job.analysis)
    ]
    tables = [Table("Jobs", _JOB_COLUMNS, run_rows)] if run_rows else []
    if analysis_rows:
        tables.append(Table("Analyses", [*_JOB_COLUMNS[:3], Column("Result")], analysis_rows))
    answer = "Jobs that did not pass come first. A job's own report gives the reason for an unknown figure."
    yield Section("Which jobs passed?", answer, tables, "Jobs")
    if result.baseline:
        yield from build_comparison_sections(result.compared)
    if result.chips:
        chips = list(dict.fromkeys(chip for row in result.chips for chip in row.latency_us))
        columns = [Column("Job"), Column("Fastest"), *(Column(chip, "time") for chip in chips)]
        rows = [
            [row.name, row.fastest, *(row.latency_us.get(chip, "") for chip in chips)] for row in result.chips
        ]
        yield Section("Which chip is fastest?", "", [Table("Latency by chip", columns, rows)], "Chips")
    if card_rows := list(map(format_card_row, result.cards)):
        table = Table(
            "Shared cards", list(map(Column, card_rows[0])), [list(row.values()) for row in card_rows]
        )
        yield Section("Do the models fit on their cards?", "", [table], "Cards")


def render_batch_page(result: BatchResult) -> bytes:
    counts = Counter(job.verdict for job in result.jobs)
    figures = [Figure(f"Jobs {verdict}", counts[verdict], "count") for verdict in Verdict]
    subtitle = f"A batch of {format_count(len(result.jobs), 'job')}"
    if result.baseline:
        subtitle += f" · compared with {Path(result.baseline).name}"
        worse_count = sum(bool(job.errors) for job in result.compared)
        figures.append(Figure("Worse than the baseline allows", worse_count, "count"))
    page = Page(Path(result.batch_folder).name, subtitle, figures, list(_build_sections(result)))
    return render_page(page, result)
