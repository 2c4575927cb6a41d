"""Terminal output that several commands share. Names from a model are always plain text, never markup."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ...data.results import PlanResult, ReportedFinding, Result, RunResult, Verdict
from ...tasks.report.text import (
    format_count,
    format_optional_time,
    format_size,
    format_throughput,
    format_time,
)
from . import discard_stdout


class _ResultConsole(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with code 1, whatever the verdict."""
        raise BrokenPipeError


console = _ResultConsole(highlight=False, markup=False, emoji=False)
error_console = Console(stderr=True, highlight=False, markup=False, emoji=False)

_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}
_VERDICT_STYLES = {
    Verdict.PASSED: "bold green",
    Verdict.FAILED: "bold red",
    Verdict.INCOMPLETE: "bold yellow",
}
_MAX_SHOWN_ITEMS = 10
_MAX_CELL_WIDTH = 60
_CONTROL_CHARACTERS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "?")


def to_plain_text(text: str, style: str = "") -> Text:
    return Text(text.translate(_CONTROL_CHARACTERS), style)


def log_message(line: str) -> None:
    error_console.print(line, soft_wrap=True)


def print_json(result: Result) -> None:
    print(json.dumps(result.to_dict()), flush=True)


def print_line(label: str, text: str, style: str = "") -> None:
    console.print(to_plain_text(f"{label:11} ", "bold") + to_plain_text(text, style), soft_wrap=True)


def create_table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def _format_cell(value: Any) -> str:
    text = f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def print_rows(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = create_table(*(Column(to_plain_text(name)) for name in columns))
    for row in rows:
        table.add_row(*(to_plain_text(_format_cell(row.get(name))) for name in columns))
    # A wide table may exceed the terminal width, for use with a pager. Shrunk to fit, it is unreadable.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False, width=table.width)


def _list_plan_figures(result: PlanResult) -> Iterator[tuple[str, str]]:
    sizes = map(format_size, (result.memory_bytes, result.peak_live_bytes, result.weight_bytes))
    yield "Memory", "{} arena (at most {} live), {} weights".format(*sizes)
    if result.communication_bytes:
        size = format_size(result.communication_bytes)
        scope = "the largest of any rank; " if getattr(result, "ranks", ()) else ""
        yield "", f"{scope}the arena includes {size} of communication buffers"
    nouns = ("node", "task", "stream", "event", "context")
    yield "Plan", ", ".join(format_count(getattr(result, f"{noun}s"), noun) for noun in nouns)


def _list_run_figures(result: RunResult) -> Iterator[tuple[str, str]]:
    latency, interval = result.latency_us, " to ".join(map(format_time, result.latency_interval_us or ()))
    yield "Latency", "none" if latency is None else f"{format_time(latency)} (80% interval {interval})"
    yield "Basis", f"{result.latency_basis}; fitted on {result.calibration}"
    if bounds := result.latency_bounds_us:
        path, resources = format_time(bounds.critical_path), format_time(bounds.resources)
        yield "Bounds", f"no schedule is faster than {path} (critical path) or {resources} (cores and memory)"
    if result.throughput_per_s is not None:
        yield "Throughput", f"{format_throughput(result.throughput_per_s)} at batch size {result.batch_size}"
    if link := result.host_link:
        times = f"H2D {format_optional_time(result.h2d_us)}, D2H {format_optional_time(result.d2h_us)}"
        yield "Copies", f"{times}, not in the latency ({link.basis} link: {link.gbps:g} GB/s)"
    yield from _list_plan_figures(result)
    op_counts = Counter(op.op for op in result.aicpu_ops)
    yield (
        "AI CPU ops",
        ", ".join(f"{op} x{count}" if count > 1 else op for op, count in op_counts.items()) or "none",
    )
    for index, op in enumerate(result.slowest_ops):
        yield (
            "" if index else "Slowest",
            f"{format_time(op.time_us):>10}  {op.name} ({op.op}; bound by {op.bound})",
        )
    if result.inputs in ("zero", "random"):
        yield "Inputs", f"generated ({result.inputs}), so they may hide an overflow"
    if stages := result.stages:
        cached_count, seconds = sum(stage.cached for stage in stages), sum(stage.seconds for stage in stages)
        yield "Stages", f"{len(stages) - cached_count} run, {cached_count} cached, {seconds:.1f} s"


def _list_run_paths(result: RunResult) -> Iterator[tuple[str, str]]:
    if directory := result.run_folder:
        yield "Directory", directory
        for index, output in enumerate(result.outputs[:_MAX_SHOWN_ITEMS]):
            yield "" if index else "Outputs", f"{output.path.removeprefix(directory)[1:]} ({output.name})"
        yield "Report", "report.html"
        yield "Timeline", "trace.json, which Perfetto opens"
    if result.flow_run_id:
        yield "Prefect UI", f"npuflow ui {result.flow_run_id}"


def print_findings(findings: Sequence[ReportedFinding], limit: int = _MAX_SHOWN_ITEMS) -> None:
    grid = Table.grid(padding=(0, 2))
    for finding in findings[:limit]:
        label = to_plain_text(f"{finding.severity:10}", _SEVERITY_STYLES[finding.severity])
        grid.add_row(label, to_plain_text(f"{finding.message} [{finding.code}]"))
    if len(findings) > limit:
        grid.add_row("", f"{len(findings) - limit:,} more; --json lists them.")
    console.print(grid if findings else "No findings.")


def print_verdict(result: Result) -> None:
    """Print the checks that ran, those that were skipped, and the verdict."""
    console.print()
    if result.checks:
        print_line("Checked", "; ".join(result.checks))
    skipped = list(dict.fromkeys([*result.missing_checks, *result.skipped]))
    for index, entry in enumerate(skipped[:_MAX_SHOWN_ITEMS]):
        print_line("" if index else "Skipped", f"{entry.check}: {entry.reason}")
    if len(skipped) > _MAX_SHOWN_ITEMS:
        print_line("", f"{len(skipped) - _MAX_SHOWN_ITEMS:,} more; --json lists them.")
    missing = ", ".join(dict.fromkeys(entry.check for entry in result.missing_checks))
    detail = {
        Verdict.FAILED: f": {format_count(len(result.errors), 'error')}",
        Verdict.INCOMPLETE: f": could not check {missing}",
    }.get(result.verdict, "")
    print_line("Verdict", result.verdict + detail, _VERDICT_STYLES[result.verdict])


def _print_gear_throughputs(result: RunResult) -> None:
    table = create_table("Gear", "Throughput", "H2D", "D2H")
    for gear in result.gears:
        copy_times = map(format_optional_time, (gear.h2d_us, gear.d2h_us))
        table.add_row(*map(to_plain_text, (gear.gear, format_throughput(gear.throughput_per_s), *copy_times)))
    console.print(table)


def _print_ranks(result: RunResult) -> None:
    if cluster := result.cluster:
        print_line(
            "Cluster",
            f"{len(result.ranks)} ranks on {cluster.topology}, {cluster.expansion_mode} expansion",
        )
        for index, link in enumerate(cluster.links):
            usage = (
                f"{link.name}: {format_size(link.bytes)} in total, busiest link {format_time(link.busy_us)}"
            )
            print_line("" if index else "Links", usage)
    table = create_table("Rank", "Model", "Latency", "Compute", "Collectives", "Memory", "Weights")
    for row in result.ranks:
        times = map(format_optional_time, (row.latency_us, row.compute_us, row.communication_us))
        sizes = map(format_size, (row.memory_bytes, row.weight_bytes))
        table.add_row(*map(to_plain_text, (str(row.rank), row.model, *times, *sizes)))
    console.print(table)


def _print_gears(result: RunResult) -> None:
    padding = result.padding
    padding_headings = ("Real shapes", "Padding") if padding else ()
    table = create_table("Gear", "Verdict", "Latency", "Arena", "Weights", *padding_headings, "")
    for index, gear in enumerate(result.gears):
        latency, usage = gear.latency_us, padding and padding.gears[index]
        cells = [gear.gear, gear.verdict or "", "none" if latency is None else format_time(latency)]
        cells += [format_size(gear.memory_bytes), format_size(gear.weight_bytes)]
        cells += [f"{usage.shapes:,}", f"{usage.waste:.0%}"] if usage else []
        location = "shown above" if gear.path == "." else gear.path if result.run_folder else ""
        table.add_row(*map(to_plain_text, (*cells, location)))
    console.print(table)
    _print_gear_throughputs(result)
    if result.total_streams is not None and result.total_events is not None:
        streams, events = (
            format_count(result.total_streams, "stream"),
            format_count(result.total_events, "event"),
        )
        console.print(f"The gears need {streams} and {events} together.")
    if padding and padding.mean_latency_us is not None:
        mean = format_time(padding.mean_latency_us)
        console.print(f"On the real shapes {padding.waste:.1%} of the input is padding; mean latency {mean}.")


def print_summary(result: PlanResult, finding_limit: int = _MAX_SHOWN_ITEMS) -> None:
    title = (
        f"{result.chip}, schedule {result.schedule}, {result.executor} executor, precision {result.precision}"
    )
    if file := result.vendor:
        planner = {"vendor": "the vendor's plan", "ours": "npuflow's plan", "none": "no static plan"}
        title = f"{result.chip or 'No chip named'}, {file.name!r} ({file.form}), {planner[file.planning]}"
    console.print(to_plain_text(title, "bold"))
    is_run = isinstance(result, RunResult)
    for label, text in _list_run_figures(result) if is_run else _list_plan_figures(result):
        print_line(label, text)
    if is_run and result.gears:
        _print_gears(result)
    if is_run and result.ranks:
        _print_ranks(result)
    console.print()
    print_findings(result.findings, finding_limit)
    if is_run and (paths := list(_list_run_paths(result))):
        console.print()
        for label, text in paths:
            print_line(label, text)


def render_result[Typed: Result](result: Typed, as_json: bool, print_text: Callable[[Typed], None]) -> int:
    """Print `result` and return its exit code. Every command ends here."""
    try:
        if as_json:
            print_json(result)
        else:
            print_text(result)
            if result.checks or result.skipped or result.errors:
                print_verdict(result)
    except BrokenPipeError:
        discard_stdout()
    return result.verdict.exit_code
