"""Compares two runs: which metrics regressed, which ops caused it, and whether a budget is exceeded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.batch import Budgets
from ...data.results import (
    COMPARISON_CHECK,
    GearFigures,
    OpReference,
    Record,
    ReportedFinding,
    Result,
    RunResult,
    SkippedCheck,
)
from ...data.storage.run_directory import TABLES
from ...data.tables.base import NONE, Tables
from ...data.tables.graph import Buffer, Node, NodeTiling, Tensor
from ...data.tables.results import Outcome, Span
from ...data.tables.sync import Event, NodeStream
from ..report.text import format_count, format_size, format_time

OpContributions = dict[tuple[str, str], float]
"""The contribution of each op, keyed by name and type, to a metric."""

_MAX_LISTED_CAUSES, _MAX_NAMED_CAUSES = 10, 3
_DIGITS = 6  # an op's time is the difference of two timestamps, and has their rounding error


class OpChange(OpReference):
    before: float
    after: float


class FigureChange(Record):
    figure: str
    before: int | float
    after: int | float
    over_budget: bool
    causes: tuple[OpChange, ...]
    gear: str = ""


class RunComparison(Result):
    name: str = ""  # of the job, within a batch
    changes: tuple[FigureChange, ...] = ()
    new_aicpu_ops: tuple[OpReference, ...] = ()


class _Plan(NamedTuple):
    """A run without gears, or one gear of a run."""

    figures: RunResult | GearFigures
    directory: Path
    aicpu_ops: tuple[OpReference, ...]


def _sum_critical_times(tables: Tables) -> OpContributions:
    """Return each op's time on the critical path. The sum is the latency."""
    contributions: OpContributions = defaultdict(float)
    for span in tables.read_rows(Span):
        if span.critical and span.op:
            contributions[span.name, span.op] += span.end_us - span.start_us
    latency_us = tables.read_rows(Outcome)[0].latency_us
    contributions["launches and waits between ops", ""] = latency_us - sum(contributions.values())
    return contributions


def _sum_buffer_sizes(tables: Tables, weights: bool) -> OpContributions:
    """A buffer counts for the first node that uses it: its producer, or a weight's first reader."""
    tensor_buffers = {tensor.id: tensor.buffer for tensor in tables.read_rows(Tensor)}
    tilings = tables.read_rows(NodeTiling) if tables.has_table(NodeTiling) else []
    workspaces = {tiling.node: tiling.workspaces for tiling in tilings}
    owners: dict[int, tuple[str, str]] = {}
    for node in tables.read_rows(Node):
        operand_buffers = (tensor_buffers[tensor] for tensor in node.outputs + node.inputs)
        for buffer in (*operand_buffers, *workspaces.get(node.id, ())):
            owners.setdefault(buffer, (node.name, node.op))
    contributions: OpContributions = defaultdict(float)
    for buffer in tables.read_rows(Buffer):
        if (buffer.space == "weight") == weights:
            contributions[owners.get(buffer.id, (buffer.name, ""))] += buffer.size
    return contributions


def _count_nodes(tables: Tables, node_ids: list[int]) -> OpContributions:
    nodes = {node.id: (node.name, node.op) for node in tables.read_rows(Node)}
    return dict(Counter(nodes[node] for node in node_ids if node in nodes))


def _count_first_stream_nodes(tables: Tables) -> OpContributions:
    first_nodes = {
        row.stream: row.node for row in reversed(tables.read_rows(NodeStream)) if row.stream != NONE
    }
    return _count_nodes(tables, list(first_nodes.values()))


def _count_event_receivers(tables: Tables) -> OpContributions:
    return _count_nodes(
        tables, [event.receiver for event in tables.read_rows(Event) if event.block == "model"]
    )


class Metric(NamedTuple):
    key: str
    label: str
    code: ErrorCode
    budget_flag: str
    compute_contributions: Callable[[Tables], OpContributions]
    format_value: Callable[[float], str] = "{:,.0f}".format
    is_relative: bool = False  # whether the budget is in percent


METRICS = (
    Metric(
        "latency_us", "Latency", ErrorCode.MORE_LATENCY, "max_latency_increase", _sum_critical_times,
        format_value=format_time, is_relative=True,
    ),
    Metric(
        "memory_bytes", "Arena", ErrorCode.MORE_MEMORY, "max_memory_increase",
        partial(_sum_buffer_sizes, weights=False), format_value=format_size, is_relative=True,
    ),
    Metric(
        "weight_bytes", "Weights", ErrorCode.MORE_WEIGHTS, "max_memory_increase",
        partial(_sum_buffer_sizes, weights=True), format_value=format_size, is_relative=True,
    ),
    Metric("streams", "Streams", ErrorCode.MORE_STREAMS, "max_stream_increase", _count_first_stream_nodes),
    Metric("events", "Events", ErrorCode.MORE_EVENTS, "max_event_increase", _count_event_receivers),
)  # fmt: skip


def _find_changed_ops(old: OpContributions, new: OpContributions, direction: float) -> list[OpChange]:
    """Return the ops that changed in `direction`, largest change first. Renaming an op is not a change."""
    removed = Counter(
        (op, round(value, _DIGITS)) for (name, op), value in old.items() if (name, op) not in new
    )
    added = Counter((op, round(value, _DIGITS)) for (name, op), value in new.items() if (name, op) not in old)
    renamed_in_old, renamed_in_new = removed & added, removed & added
    causes = []
    for key in old | new:
        name, op = key
        before, after = round(old.get(key, 0), _DIGITS), round(new.get(key, 0), _DIGITS)
        if key not in new and renamed_in_old[op, before]:
            renamed_in_old[op, before] -= 1
        elif key not in old and renamed_in_new[op, after]:
            renamed_in_new[op, after] -= 1
        elif (after - before) * direction > 10**-_DIGITS * 2:
            causes.append(OpChange(name=name, op=op, before=before, after=after))
    return sorted(causes, key=lambda cause: -abs(cause.after - cause.before))


def _find_causes(metric: Metric, old: _Plan, new: _Plan, direction: float) -> list[OpChange]:
    try:
        before, after = (
            metric.compute_contributions(Tables([plan.directory / TABLES])) for plan in (old, new)
        )
    except InvalidInputError:
        # A batch keeps its figures after its run directories are deleted.
        return []
    return _find_changed_ops(before, after, direction)


def format_op(op: OpReference) -> str:
    return f"{op.name} ({op.op})" if op.op else op.name


def format_names(texts: list[str]) -> str:
    omitted_count = len(texts) - _MAX_NAMED_CAUSES
    return ", ".join(texts[:_MAX_NAMED_CAUSES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def format_change(metric: Metric, before: float, after: float) -> str:
    percentage = f" ({after / before - 1:+.1%})" if metric.is_relative and before else ""
    return f"{metric.format_value(before)} to {metric.format_value(after)}{percentage}"


def _create_error(code: ErrorCode, message: str, causes: Sequence[OpReference] = ()) -> ReportedFinding:
    nodes = tuple(cause.name for cause in causes[:_MAX_LISTED_CAUSES] if cause.op)
    return ReportedFinding(code=code, severity="error", message=message, nodes=nodes)


def _exceeds_budget(metric: Metric, before: float, after: float, budget: float) -> bool:
    return after - before > (before * budget / 100 + 10**-_DIGITS if metric.is_relative else budget)


def _report_excess(
    metric: Metric, change: FigureChange, causes: list[OpChange], budget: float
) -> ReportedFinding:
    message = (
        f"{metric.label} went from {format_change(metric, change.before, change.after)}, "
        f"which exceeds --{metric.budget_flag} {budget:g}."
    )
    if causes:
        texts = [f"{format_op(cause)} +{metric.format_value(cause.after - cause.before)}" for cause in causes]
        message += f" Largest growth: {format_names(texts)}."
    return _create_error(metric.code, message, causes)


def _find_new_errors(old: Result, new: Result) -> Iterator[ReportedFinding]:
    known_codes = {finding.code for finding in old.errors}
    for finding in new.errors:
        if finding.code not in known_codes:
            known_codes.add(finding.code)
            yield _create_error(ErrorCode.NEW_ERROR, f"New error ({finding.code}): {finding.message}")


def _list_plans(run: RunResult) -> dict[str, _Plan]:
    """Return the plans by gear label, which is "" for a run without gears."""
    directory = Path(run.run_folder)
    if not run.gears:
        return {"": _Plan(run, directory, run.aicpu_ops)}
    # Release 0.1.0 recorded the AI CPU ops of the selected gear only.
    return {
        gear.gear: _Plan(
            gear, directory / gear.path, run.aicpu_ops if gear.aicpu_ops is None else gear.aicpu_ops
        )
        for gear in run.gears
    }


def _compare_plans(old: _Plan, new: _Plan, budgets: Budgets) -> RunComparison:
    changes, findings, skipped = [], [], []
    for metric in METRICS:
        before, after = getattr(old.figures, metric.key), getattr(new.figures, metric.key)
        budget = getattr(budgets, metric.budget_flag)
        if before is None or after is None:
            sides = " and ".join(
                side for side, value in (("baseline", before), ("candidate", after)) if value is None
            )
            reason = f"{metric.key} is null in the {sides}, so --{metric.budget_flag} was not evaluated."
            skipped.append(SkippedCheck(check=COMPARISON_CHECK, reason=reason))
            continue
        causes = _find_causes(metric, old, new, 1 if after > before else -1) if after != before else []
        is_over = _exceeds_budget(metric, before, after, budget)
        listed_causes = tuple(causes[:_MAX_LISTED_CAUSES])
        changes.append(
            FigureChange(
                figure=metric.key, before=before, after=after, over_budget=is_over, causes=listed_causes
            )
        )
        if is_over:
            findings.append(_report_excess(metric, changes[-1], causes, budget))
    old_ops, new_ops = ({(op.name, op.op): 1.0 for op in plan.aicpu_ops} for plan in (old, new))
    moved_ops = [change.convert_to(OpReference) for change in _find_changed_ops(old_ops, new_ops, 1)]
    if len(moved_ops) > budgets.max_new_aicpu_ops:
        message = (
            f"{format_count(len(moved_ops), 'new op')} on the AI CPU, which exceeds --max_new_aicpu_ops "
            f"{budgets.max_new_aicpu_ops}: {format_names(list(map(format_op, moved_ops)))}."
        )
        findings.append(_create_error(ErrorCode.NEW_AICPU_OPS, message, moved_ops))
    return RunComparison(
        checks=(*(change.figure for change in changes), "aicpu_ops"),
        changes=tuple(changes),
        new_aicpu_ops=tuple(moved_ops),
        findings=tuple(findings),
        skipped=tuple(skipped),
    )


def compare_latencies(
    old: Result, new: Result, old_us: dict[str, float], new_us: dict[str, float], budgets: Budgets
) -> RunComparison:
    """Compare two results of an analysis by their labelled latencies."""
    findings, changes, budget = list(_find_new_errors(old, new)), [], budgets.max_latency_increase
    for label in filter(old_us.__contains__, new_us):
        metric, before, after = METRICS[0]._replace(label=label), old_us[label], new_us[label]
        is_over = _exceeds_budget(metric, before, after, budget)
        changes.append(FigureChange(figure=label, before=before, after=after, over_budget=is_over, causes=()))
        if is_over:
            findings.append(_report_excess(metric, changes[-1], [], budget))
    reasons = [f"Only one of the two results has {label}." for label in sorted(old_us.keys() ^ new_us.keys())]
    skipped = (
        SkippedCheck(check=COMPARISON_CHECK, reason=reason)
        for reason in (reasons if old_us or new_us else ["Neither result has figures."])
    )
    return RunComparison(
        checks=tuple(change.figure for change in changes),
        changes=tuple(changes),
        findings=tuple(findings),
        skipped=(*skipped, *new.missing_checks),
    )


def compare_runs(old: Result, new: Result, budgets: Budgets) -> RunComparison:
    """Compare every gear. A job that was rejected is a plain `Result`, with no figures."""
    findings, skipped, checks, changes, moved_ops = list(_find_new_errors(old, new)), [], [], [], []
    if isinstance(old, RunResult) and isinstance(new, RunResult):
        old_plans, new_plans = _list_plans(old), _list_plans(new)
        unpaired = [
            f"{f'Gear {label}' if label else 'A plan without gears'} is only in the {side}."
            for side, plans, others in (
                ("baseline", old_plans, new_plans),
                ("candidate", new_plans, old_plans),
            )
            for label in plans
            if label not in others
        ]
    else:
        old_plans = new_plans = {}
        unpaired = [f"The {'candidate' if isinstance(old, RunResult) else 'baseline'} has no figures."]
    skipped += (SkippedCheck(check=COMPARISON_CHECK, reason=reason) for reason in unpaired)
    for label in filter(old_plans.__contains__, new_plans):
        comparison = _compare_plans(old_plans[label], new_plans[label], budgets)
        prefix = f"Gear {label}: " if label else ""
        checks += comparison.checks
        changes += (change.replace(gear=label) if label else change for change in comparison.changes)
        findings += (finding.replace(message=prefix + finding.message) for finding in comparison.findings)
        skipped += (entry.replace(reason=prefix + entry.reason) for entry in comparison.skipped)
        moved_ops += comparison.new_aicpu_ops
    return RunComparison(
        checks=tuple(checks),
        changes=tuple(changes),
        new_aicpu_ops=tuple(dict.fromkeys(moved_ops)),
        findings=tuple(findings),
        # A candidate that was not verified may have a new error.
        skipped=(*skipped, *new.missing_checks),
    )
