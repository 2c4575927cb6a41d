"""The page of `npuflow compare`."""

from pathlib import Path

from ...report.page.components import Axis, Column, Figure, Line, Page, Point, ScatterChart, Section, Table
from ...report.page.document import render_page
from ...report.text import format_count
from .command import KernelComparison
from .text import STATUS_LABELS, format_kernels

_TIME_COLUMNS = (Column("Measured", "time", has_bars=True), Column("Predicted", "time"))


def _build_total_section(result: KernelComparison) -> Section:
    columns = [Column("Outcome"), Column("In the capture", "count"), Column("In the plan", "count")]
    rows = [
        [STATUS_LABELS[status], row.capture_kernels, row.plan_kernels, row.measured_us, row.predicted_us]
        for status, row in result.totals.items()
    ]
    answer = (
        f"{result.same_nodes_share:.1%} of the measured time is in kernels that have the same nodes in both."
    )
    return Section(
        "Are the kernels the same?", answer, [Table("Kernels", [*columns, *_TIME_COLUMNS], rows)], "Kernels"
    )


def _build_time_section(result: KernelComparison) -> Section:
    groups = sorted(result.groups, key=lambda group: -abs(group.measured_us - group.predicted_us))
    rows = [
        [
            *(
                format_kernels(group.capture, "; "),
                format_kernels(group.plan, "; "),
                STATUS_LABELS[group.status],
            ),
            *(group.measured_us if group.capture else "", group.predicted_us if group.plan else ""),
        ]
        for group in groups
    ]
    columns = [Column("Capture"), Column("Plan"), Column("Outcome"), *_TIME_COLUMNS]
    table = Table("Groups of kernels", columns, rows, "The largest difference in time comes first.")
    points = [
        Point(group.measured_us, group.predicted_us, group.plan[0].name, STATUS_LABELS[group.status])
        for group in result.groups
        if group.capture and group.plan
    ]
    times = sorted(point.x for point in points)
    axes = [Axis(title, "time", is_logarithmic=True) for title in ("Measured", "Predicted")]
    diagonal = Line("No error", [(time_us, time_us) for time_us in times[:1] + times[-1:]])
    chart = ScatterChart("Predicted against measured", axes[0], axes[1], points, [diagonal])
    return Section("Where do the times differ?", "", [chart, table] if points else [table], "Time")


def render_capture_page(result: KernelComparison, plan_name: str) -> bytes:
    figures = [
        Figure("Measured", result.measured_us, "time", "The sum of the kernel times"),
        Figure(
            "Predicted", result.predicted_us, "time", f"{result.predicted_us / result.measured_us - 1:+.1%}"
        ),
        Figure("Same nodes", result.same_nodes_share, "percent", "Of the measured time"),
    ]
    iterations = format_count(result.iterations, "iteration")
    subtitle = f"{result.chip} · compared with {Path(result.capture).name} · {iterations}"
    sections = [_build_total_section(result), _build_time_section(result)]
    return render_page(Page(plan_name, subtitle, figures, sections), result)
