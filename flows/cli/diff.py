"""`npuflow diff`."""

from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ...data.options.batch import Budgets
from ...data.storage.run_directory import REPORT
from ...tasks.analysis.batch.directory import BATCH_FILE, open_batch
from ...tasks.analysis.batch.results import BatchComparison, compare_batches
from ...tasks.analysis.regression import METRICS, RunComparison, compare_runs, format_change, format_op
from ...tasks.analysis.regression_page import render_comparison_page
from ...tasks.report.page.document import write_page
from .app import Json
from .formatting import console, print_findings, print_line, render_result, to_plain_text

_DEFAULT_BUDGETS = Budgets()
_MAX_SHOWN_CAUSES = 5


def _print_changes(comparison: RunComparison) -> None:
    metrics = {metric.key: metric for metric in METRICS}
    for gear, changes in groupby(comparison.changes, key=lambda change: change.gear):
        if title := ", ".join(filter(None, (comparison.name, gear and f"gear {gear}"))):
            console.print(to_plain_text(title, "bold underline"))
        for change in changes:
            metric, before, after = metrics[change.figure], change.before, change.after
            text = (
                f"{metric.format_value(after)}, unchanged"
                if before == after
                else format_change(metric, before, after)
            )
            print_line(metric.label, text, "red" if change.over_budget else "")
            for cause in change.causes[:_MAX_SHOWN_CAUSES]:
                growth = cause.after - cause.before
                amount = f"{'+' if growth > 0 else '-'}{metric.format_value(abs(growth))}"
                console.print(to_plain_text(f"{amount:>24}  {format_op(cause)}"), soft_wrap=True)
        console.print()


def _print_comparison(result: RunComparison | BatchComparison, output: Path | None) -> None:
    if isinstance(result, RunComparison):
        _print_changes(result)
    else:
        for job in result.jobs:
            if any(change.before != change.after for change in job.changes):
                _print_changes(job)
    print_findings(result.findings)
    if output:
        print_line("Report", str(output / REPORT))


def handle_command(
    baseline: Path,
    candidate: Path,
    /,
    *,
    budgets: Annotated[Budgets, Parameter(name="*")] = _DEFAULT_BUDGETS,
    output: Path | None = None,
    overwrite: bool = False,
    json: Json = False,
) -> int:
    """Compare two runs or two batches, and name the ops responsible. Exit code 1 if a budget is exceeded.

    Parameters
    ----------
    baseline
        A run directory or a batch directory.
    candidate
        A directory of the same kind.
    output
        A directory for report.html, which shows the comparison.
    overwrite
        Replace a different report.html in --output.
    """
    if (baseline / BATCH_FILE).is_file():
        result = compare_batches(open_batch(baseline).jobs, open_batch(candidate).jobs, budgets)
    else:
        from ...tasks.execution.stored_runs import StoredRun

        old, new = (StoredRun(path).read_unedited_result() for path in (baseline, candidate))
        result = compare_runs(old, new, budgets)
    if output:
        comparisons = [result] if isinstance(result, RunComparison) else result.jobs
        page = render_comparison_page(comparisons, result, str(baseline), str(candidate))
        write_page(page, output, overwrite)
    return render_result(result, json, partial(_print_comparison, output=output))
