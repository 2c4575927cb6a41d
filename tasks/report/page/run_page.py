"""The page of a run directory: a model or a vendor file, with its gears and its accuracy comparison."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ....data.results import RunResult, VendorFigures
from ....data.storage.run_directory import PLAN_VIEW
from ..text import format_count, format_size
from .accuracy_section import build_accuracy_section, list_accuracy_figures
from .components import Block, Cell, Column, Figure, Page, PlanLink, PlanView, Section, Table, create_status
from .document import format_page_time, render_page
from .rank_section import build_rank_section
from .unknowns import explain_unknown_latency, explain_unknown_memory

_MAX_NAMED_OP_TYPES = 4
_PLANNERS = {"vendor": "planned by the vendor", "ours": "planned by npuflow", "none": "no static plan"}


def _list_time_figures(result: RunResult) -> Iterator[Figure]:
    if result.latency_us is None:
        yield Figure("Latency", None, detail=explain_unknown_latency(result))
        return
    interval = " to ".join(map(format_page_time, result.latency_interval_us or ()))
    yield Figure("Latency", result.latency_us, "time", f"80% interval: {interval}")
    yield Figure("Basis", result.latency_basis)
    if result.batch_size is None:
        yield Figure("Throughput", None, detail="The batch size is unknown.")
    else:
        yield Figure("Throughput", result.throughput_per_s, "rate", f"At batch size {result.batch_size:,}")
    if result.h2d_us is not None and result.d2h_us is not None:
        detail = f"H2D {format_page_time(result.h2d_us)}, D2H {format_page_time(result.d2h_us)}"
        yield Figure("Host copies", result.h2d_us + result.d2h_us, "time", detail)


def _list_plan_figures(result: RunResult) -> Iterator[Figure]:
    if result.memory_bytes is None:
        yield Figure("Arena", None, detail=explain_unknown_memory(result))
    elif result.communication_bytes:
        detail = f"{format_size(result.communication_bytes)} of it for communication"
        yield Figure("Rank memory", result.memory_bytes, "size", detail)
    else:
        yield Figure(
            "Arena", result.memory_bytes, "size", f"And {format_size(result.weight_bytes)} of weights"
        )
    detail = f"With {format_count(result.events, 'event')}"
    if result.gears and result.total_streams is not None:
        detail += f"; {result.total_streams:,} in all gears"
    if result.vendor and result.vendor.planning == "none":
        yield Figure("Streams", None, detail="The file has no static plan.")
    else:
        yield Figure("Streams", result.streams, "count", detail)
    op_types = list(dict.fromkeys(op.op for op in result.aicpu_ops))
    detail = ", ".join(op_types[:_MAX_NAMED_OP_TYPES]) + (", …" if op_types[_MAX_NAMED_OP_TYPES:] else "")
    yield Figure("AI CPU ops", len(result.aicpu_ops), "count", detail)


def _describe_vendor_file(vendor: VendorFigures) -> list[str]:
    version = f"ATC {vendor.atc_version}" if vendor.atc_version else "ATC version unknown"
    return [f"vendor file ({vendor.form})", version, _PLANNERS[vendor.planning]]


def _describe_setup(result: RunResult) -> str:
    parts = [result.chip or "Chip unknown: the file names none"]
    if result.vendor:
        parts += _describe_vendor_file(result.vendor)
    else:
        parts += [
            f"precision {result.precision}",
            f"schedule {result.schedule}",
            f"{result.executor} executor",
        ]
    if result.cluster:
        parts.append(f"{format_count(len(result.ranks), 'rank')} on {result.cluster.topology}")
        parts.append("figures of the slowest and the largest rank")
    if result.gear:
        parts.append(f"figures of gear {result.gear}")
    if result.inputs in ("zero", "random"):
        parts.append(f"generated inputs ({result.inputs}), which may hide an overflow")
    return " · ".join(parts)


def _build_gear_section(result: RunResult) -> Section:
    columns = [
        Column("Gear"),
        Column("Verdict"),
        Column("Latency", "time", True),
        Column("Throughput", "rate"),
    ]
    columns += [Column("Arena", "size", True), Column("Streams", "count"), Column("Input shape")]
    rows: list[list[Cell]] = [
        [
            PlanLink(gear.gear, index),
            gear.verdict and create_status(gear.verdict),
            *(gear.latency_us, gear.throughput_per_s, gear.memory_bytes, gear.streams, gear.input_shape),
        ]
        for index, gear in enumerate(result.gears)
    ]
    blocks: list[Block] = [
        Table("Gears", columns, rows, "Select a gear to see its plan in the sections below.")
    ]
    passed_count = sum(gear.verdict == "passed" for gear in result.gears)
    answer = f"{passed_count:,} of {format_count(len(rows), 'gear')} passed."
    if padding := result.padding:
        answer += (
            f" Padding is {padding.waste:.1%} of the work for {format_count(padding.shapes, 'real shape')}."
        )
        columns = [Column("Gear"), Column("Real shapes", "count", True), Column("Padding", "percent")]
        blocks.append(
            Table("Real shapes", columns, [[row.gear, row.shapes, row.waste] for row in padding.gears])
        )
    return Section("How do the gears compare?", answer, blocks, "Gears")


def render_run_page(result: RunResult, model_name: str, files: Mapping[str, Path]) -> bytes:
    """`files` are those of the run directory, by relative path, with the `PLAN_VIEW` of each plan."""

    def read_view(directory: str) -> str:
        return files[Path(directory, PLAN_VIEW).as_posix()].read_text("ascii")

    figures, sections = [*_list_time_figures(result), *_list_plan_figures(result)], []
    if result.accuracy:
        figures = [*list_accuracy_figures(result.accuracy), *figures[: 1 if result.latency_us is None else 2]]
        sections.append(build_accuracy_section(result.accuracy, files))
    if result.gears:
        sections.append(_build_gear_section(result))
    plans = [PlanView(f"Gear {gear.gear}", read_view(gear.path), gear.gear) for gear in result.gears]
    if result.ranks:
        sections.append(build_rank_section(result))
        plans = [PlanView(f"Rank {row.rank}", read_view(row.path)) for row in result.ranks]
    selected_plan = next((index for index, gear in enumerate(result.gears) if gear.path == "."), 0)
    plans = plans or [PlanView("", read_view("."))]
    return render_page(
        Page(model_name, _describe_setup(result), figures, sections, plans, selected_plan), result
    )
