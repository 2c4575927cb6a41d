"""`npuflow compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.table import Column

from ...data.errors import ErrorCode, InvalidInputError
from ...data.storage.run_directory import REPORT
from ...tasks.analysis.compare.text import STATUS_LABELS, format_kernels
from ...tasks.report.text import format_count, format_time
from .app import Json
from .formatting import console, create_table, print_findings, print_line, render_result, to_plain_text
from .job_flags import DEFAULTS, Direct, Flags, with_model

if TYPE_CHECKING:
    from ...tasks.analysis.compare.command import ComparedGroup, KernelComparison

_DEFAULT_ROW_LIMIT = 10


def _create_number_columns(*titles: str) -> list[Column]:
    return [Column(title, justify="right", no_wrap=True) for title in titles]


def _print_totals(result: KernelComparison) -> None:
    columns = _create_number_columns("Capture", "Plan", "Measured", "Share", "Predicted")
    table = create_table("Kernels", *columns)
    for status, total in result.totals.items():
        table.add_row(
            STATUS_LABELS[status],
            f"{total.capture_kernels:,}",
            f"{total.plan_kernels:,}",
            format_time(total.measured_us),
            f"{total.measured_us / result.measured_us:.1%}",
            format_time(total.predicted_us),
        )
    console.print(table)


def _print_groups(title: str, groups: list[ComparedGroup], limit: int) -> None:
    """Print the `limit` groups with the largest differences between measured and predicted time."""
    groups = sorted(groups, key=lambda group: -abs(group.measured_us - group.predicted_us))
    if not (shown_groups := groups[:limit]):
        return
    console.print(f"{title}: {len(shown_groups):,} of {len(groups):,}, by difference in time", style="bold")
    name_columns = (Column(heading, overflow="fold") for heading in ("Capture", "Plan"))
    table = create_table(*name_columns, *_create_number_columns("Measured", "Predicted"))
    for group in shown_groups:
        table.add_row(
            to_plain_text(format_kernels(group.capture)),
            to_plain_text(format_kernels(group.plan)),
            format_time(group.measured_us) if group.capture else "",
            format_time(group.predicted_us) if group.plan else "",
        )
    console.print(table)


def _print_comparison(result: KernelComparison, limit: int, output: Path | None) -> None:
    for status, label in STATUS_LABELS.items():
        _print_groups(label, [group for group in result.groups if group.status == status], limit)
    _print_totals(result)
    print_line("Capture", f"{result.capture}, {format_count(result.iterations, 'iteration')}")
    if result.fusion_file:
        print_line("Fusions", result.fusion_file)
    measured, predicted = format_time(result.measured_us), format_time(result.predicted_us)
    print_line("Kernel time", f"{measured} measured, {predicted} predicted for {result.chip}")
    shares = f"{result.same_nodes_share:.1%} of the measured time ({result.named_share:.1%} by node names)"
    print_line("Same nodes", shares)
    print_findings(result.findings)
    if output:
        print_line("Report", str(output / REPORT))


def handle_command(
    plan: Annotated[Path, Parameter(name="PLAN")],
    capture: Annotated[Path, Parameter(name="CAPTURE")],
    /,
    *,
    job: Flags = DEFAULTS,
    limit: int = _DEFAULT_ROW_LIMIT,
    direct: Direct = True,
    json: Json = False,
) -> int:
    """Compare the kernels of a plan with those that msprof recorded on a card.

    Parameters
    ----------
    plan
        A run directory, or a model or a vendor file with the flags of `npuflow run`.
    capture
        An op_summary file or its directory. A fusion_op file beside it is read too.
    limit
        The number of rows to show for each outcome. --json has all rows.
    """
    from ...tasks.analysis.compare.command import compare_with_capture
    from ...tasks.analysis.compare.page import render_capture_page
    from ...tasks.report.page.document import write_page

    if limit < 0:
        raise InvalidInputError(ErrorCode.BAD_FLAG, f"--limit is {limit}. Use 0 or more.")
    run_job = with_model(job, plan).model_copy(update={"model": None, "output": None, "overwrite": False})
    result = compare_with_capture(plan, capture, run_job)
    if job.output:
        write_page(render_capture_page(result, plan.name), job.output, job.overwrite)
    return render_result(result, json, lambda comparison: _print_comparison(comparison, limit, job.output))
