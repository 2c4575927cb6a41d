"""Compares predicted with measured times, as error statistics and as a plot."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ....data.results import Record, Result
from ...report.page.components import Axis, Column, Figure, Line, Page, Point, ScatterChart, Section, Table
from ...report.page.document import render_page

_MAX_COLORED_OPS, _MAX_POINTS = 7, 4000


class TimeComparison(NamedTuple):
    label: str  # the group that the error is reported in
    measured_us: float
    predicted_us: float
    low_us: float
    high_us: float


class ErrorStatistics(Record):
    """Errors are fractions of the measured time. A positive bias means that the predictions are too long."""

    rows: int
    median_error: float
    mean_error: float
    bias: float
    in_interval: float
    measured_us: float
    predicted_us: float


def _stack_times(comparisons: Sequence[TimeComparison]) -> np.ndarray:
    """Return four rows: the measured and predicted times, and the lower and upper bounds."""
    return np.array([times for _label, *times in comparisons]).T


def compute_error_statistics(comparisons: Sequence[TimeComparison]) -> ErrorStatistics:
    measured, predicted, low, high = _stack_times(comparisons)
    errors = predicted / measured - 1
    return ErrorStatistics(
        rows=len(comparisons),
        median_error=float(np.median(np.abs(errors))),
        mean_error=float(np.abs(errors).mean()),
        bias=float(np.median(errors)),
        in_interval=float(((low <= measured) & (measured <= high)).mean()),
        measured_us=float(measured.sum()),
        predicted_us=float(predicted.sum()),
    )


def group_by_label(comparisons: Iterable[TimeComparison]) -> dict[str, list[TimeComparison]]:
    """Return the groups in descending order of total measured time."""
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[comparison.label].append(comparison)
    return dict(
        sorted(groups.items(), key=lambda item: -sum(comparison.measured_us for comparison in item[1]))
    )


def _build_scatter_chart(groups: dict[str, list[TimeComparison]]) -> ScatterChart:
    points = [
        Point(row.measured_us, row.predicted_us, label, label if index < _MAX_COLORED_OPS else "Others")
        for index, (label, members) in enumerate(groups.items())
        for row in members
    ]
    limits = min(point.x for point in points), max(point.x for point in points)
    step = -(-len(points) // _MAX_POINTS)
    return ScatterChart(
        "Predicted against measured",
        Axis("Measured", "time", is_logarithmic=True),
        Axis("Predicted", "time", is_logarithmic=True),
        points[::step],
        [Line("No error", [(limit, limit) for limit in limits])],
        f"One row in {step:,} is drawn." if step > 1 else "",
    )


def render_error_page(comparisons: Sequence[TimeComparison], title: str, result: Result) -> bytes:
    groups, total = group_by_label(comparisons), compute_error_statistics(comparisons)
    figures = [
        Figure("Median error", total.median_error, "percent", f"Over {total.rows:,} measured rows"),
        Figure("Bias", total.bias, "change"),
        Figure("In interval", total.in_interval, "percent"),
    ]
    columns = [Column("Op"), Column("Rows", "count"), Column("Measured", "time", has_bars=True)]
    columns += [Column("Predicted", "time"), Column("Median error", "percent"), Column("Bias", "change")]
    rows = [
        [label, row.rows, row.measured_us, row.predicted_us, row.median_error, row.bias]
        for label, row in zip(groups, map(compute_error_statistics, groups.values()), strict=True)
    ]
    blocks = [_build_scatter_chart(groups), Table("Error by op", columns, rows)]
    section = Section("How large is the error?", "", blocks, "Error")
    return render_page(Page(title, "Predicted and measured kernel times", figures, [section]), result)
