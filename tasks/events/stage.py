"""Builds the event table, the host program and the list of cross-stream accesses."""

from collections.abc import Sequence

from ...data.chips.profiles import Chip
from ...data.options.job import Job
from ...data.tables.findings import Finding
from ...data.tables.graph import Edge, Node, Tensor
from ...data.tables.sync import CrossStreamAccess, Event, Issue, NodeStream, Stream
from ..common.resource_limits import get_event_limit
from ..stage import StageContext
from ..streams.graph import RootGraph
from .accesses import find_cross_stream_accesses
from .handles import assign_handles
from .host_program import build_host_program
from .table import build_event_table


def _get_handle_limit(job: Job, chip: Chip) -> int:
    """Return the number of device events or notifies that a plan may use."""
    is_dynamic = job.executor == "dynamic"
    return get_event_limit(job, chip, is_dynamic, job.event == "notify" and not is_dynamic).maximum


def plan_events(
    graph: RootGraph, streams: Sequence[Stream], rows: Sequence[NodeStream], job: Job, chip: Chip
) -> tuple[list[Event], list[Issue], list[Finding]]:
    events = build_event_table(graph, streams, rows, minimal=job.schedule != "atc")
    program = build_host_program(graph, rows, events)
    events, findings = assign_handles(graph, events, program, _get_handle_limit(job, chip))
    return events, program, findings


def run(context: StageContext) -> None:
    tables = context.tables
    graph, rows = RootGraph(tables.read_rows(Node), tables.read_rows(Edge)), tables.read_rows(NodeStream)
    events, program, findings = plan_events(graph, tables.read_rows(Stream), rows, context.job, context.chip)
    context.out.write_rows(Event, events, share=True)
    context.out.write_rows(Issue, program, share=True)
    accesses = find_cross_stream_accesses(graph, rows, tables.read_rows(Tensor))
    context.out.write_rows(CrossStreamAccess, accesses)
    context.out.write_rows(Finding, findings)
