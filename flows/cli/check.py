"""`npuflow check`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from ...data.errors import ErrorCode
from ...data.results import Verdict
from ...data.storage.store import Store
from ...tasks.analysis.check.command import BlockedResult, CheckResult, check_job
from ...tasks.analysis.fix.results import FIXABLE_RULES, BlockedFixResult, FixResult, ReportedChange
from ...tasks.report.fallbacks import Conversion, Fallback
from ...tasks.report.text import format_count, format_time
from .app import Json
from .formatting import console, print_line, print_summary, render_result, to_plain_text
from .job_flags import DEFAULTS, Direct, Flags, Model, with_model


def _sum_times(rows: Sequence[Fallback | Conversion]) -> float:
    return sum(row.time_us or 0 for row in rows)


def _format_cost(rows: Sequence[Fallback | Conversion]) -> str:
    if all(row.time_us is None for row in rows):
        return "time unknown"
    return f"{format_time(_sum_times(rows))} ({sum(row.share or 0 for row in rows):.1%})"


def _describe_group(rows: Sequence[Fallback | Conversion]) -> str:
    first = rows[0]
    node = first.node if isinstance(first, Fallback) else first.forced_by
    other_nodes = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
    lines = [f"At {node!r}{other_nodes}: {first.cause}."]
    if isinstance(first, Fallback):
        details = {"Evidence": first.evidence, "Try": first.advice}
        lines += (f"{label}: {text}" for label, text in details.items() if text)
    return "\n".join(lines)


def _print_by_cause(title: str, rows: Sequence[Fallback | Conversion]) -> None:
    total = f"{len(rows):,}, {_format_cost(rows)}" if rows else "none"
    console.print(to_plain_text(f"\n{title}: {total}", "bold"))
    rows_by_cause, grid = defaultdict(list), Table.grid(padding=(0, 2))
    for row in rows:
        rows_by_cause[row.cause].append(row)
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(overflow="fold")
    for group in sorted(rows_by_cause.values(), key=_sum_times, reverse=True):
        grid.add_row(_format_cost(group), to_plain_text(_describe_group(group)))
    if rows:
        console.print(grid)


def _print_blockers(result: BlockedResult) -> None:
    """Print the blockers without line wrapping, so that a flag in a message can be copied."""
    console.print(to_plain_text(f"{result.chip}: {format_count(len(result.blockers), 'blocker')}", "bold"))
    groups = defaultdict(list)
    for blocker in result.blockers:
        cause = blocker.op if blocker.code == ErrorCode.DYNAMIC_SHAPE else blocker.message
        groups[blocker.code, cause].append(blocker)
    for (code, _), (first, *others) in groups.items():
        names = ", ".join(name for other in others for name in other.nodes)
        suffix = f" Also at: {names}." if names else ""
        print_line("error", f"{first.message}{suffix} [{code}]")
    for finding in result.findings:
        if finding.severity != "error" or finding.code == ErrorCode.OUTPUT_DIFFERS:
            print_line(finding.severity, f"{finding.message} [{finding.code}]")


def _print_check(result: BlockedResult | CheckResult) -> None:
    if isinstance(result, BlockedResult):
        _print_blockers(result)
        return
    print_summary(result, finding_limit=len(result.findings))
    _print_by_cause("AI CPU fallbacks", result.fallbacks)
    _print_by_cause("TransData conversions", result.conversions)
    if result.verdict is Verdict.PASSED:
        console.print("\nnpuflow can plan this model. This does not guarantee that ATC accepts it.")
    elif result.blockers:
        count = format_count(len(result.blockers), "blocker")
        console.print(f"\nnpuflow can simulate this model, but it has {count} for a deployment with ATC.")


def _describe_change(change: ReportedChange) -> str:
    if not change.nodes:
        return f"{change.message}."
    first_node, *other_nodes = list(change.nodes)
    suffix = f" and {len(other_nodes):,} more" if other_nodes else ""
    return f"{change.message}: {first_node!r}{suffix}."


def _print_fix(result: BlockedFixResult | FixResult) -> None:
    report = result.fix
    for label, changes in (("fixed", report.rewrites), ("not fixed", report.unfixed)):
        for change in changes:
            print_line(label, _describe_change(change))
    if report.confirmed:
        samples = format_count(report.sample_count, "sample")
        print_line(
            "outputs", f"Unchanged on {samples}. The largest relative error is {report.max_error:.2g}."
        )
    if report.path:
        remark = "" if report.confirmed else " (outputs not confirmed)"
        print_line("wrote", f"{report.path}{remark}")
    console.print(f"\nCheck of the {'fixed' if report.path else 'original'} model:")
    _print_check(result)


def _print_check_with_hint(result: BlockedResult | CheckResult) -> None:
    _print_check(result)
    if any(blocker.rule in FIXABLE_RULES for blocker in result.blockers):
        console.print("Add `--fix OUT.onnx` to rewrite the blockers that have a safe rewrite.")


def handle_command(
    model: Model = None,
    /,
    *,
    job: Flags = DEFAULTS,
    fix: Path | None = None,
    direct: Direct = True,
    json: Json = False,
) -> int:
    """List every blocker, AI CPU fallback and layout conversion. It needs no input data.

    Parameters
    ----------
    model
        An ONNX model or a JSON graph file. Default: the bundled example.
    fix
        Write a copy of the model without the blockers that have a safe rewrite, and check that copy.
    """
    with Store().acquire_lease():
        if fix:
            from ...tasks.analysis.fix.command import fix_job

            return render_result(fix_job(with_model(job, model), fix), json, _print_fix)
        result = check_job(with_model(job, model))
    return render_result(result, json, _print_check_with_hint)
