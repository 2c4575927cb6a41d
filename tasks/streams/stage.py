"""Assigns each root node a stream, its sends and waits, and an index in the host's issue order."""

from collections.abc import Sequence

from ...data.chips.profiles import Chip
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.tables.declared_counts import DeclaredCount
from ...data.tables.findings import Finding
from ...data.tables.graph import Edge, Node, NodeTiling
from ...data.tables.sync import NodeStream, Stream
from ..common.resource_limits import get_stream_limit
from ..stage import StageContext
from .dynamic_policy import assign_dynamic_streams
from .engines import assign_engines
from .estimator import LatencyEstimator
from .explicit_plan import has_explicit_plan, read_explicit_plan, report_same_stream_events
from .graph import RootGraph, StreamAssignment, StreamPlan, plan_single_stream
from .parallel import MAX_STREAMS, plan_parallel_streams
from .splitting import split_streams
from .static_policy import assign_static_streams
from .sync_edges import remove_implied_sync_edges, select_baseline_sync_edges


def _assign_baseline_streams(graph: RootGraph, job: Job) -> StreamAssignment:
    assign_streams = assign_dynamic_streams if job.executor == "dynamic" else assign_static_streams
    return assign_streams(graph, assign_engines(graph, job.multi_stream_mode == "cv"), job)


def _plan_forced_single_stream(graph: RootGraph) -> StreamPlan:
    for node, label in enumerate(graph.list_stream_labels()):
        if label:
            raise InvalidInputError(
                ErrorCode.SINGLE_STREAM_CONFLICT,
                f"Node {graph.format_name(node)} requests a separate stream ({label}), which conflicts with "
                "--enable_single_stream. Remove the label or the flag.",
            )
    return plan_single_stream(graph, "single stream")


def _plan_logical_streams(
    graph: RootGraph, tilings: Sequence[NodeTiling], job: Job, chip: Chip
) -> StreamPlan:
    if job.enable_single_stream:
        return _plan_forced_single_stream(graph)
    if job.schedule == "parallel":
        stream_limit = min(MAX_STREAMS, max(1, get_stream_limit(job, chip).maximum))
        estimator = LatencyEstimator(graph, tilings, chip, job.executor == "dynamic")
        return plan_parallel_streams(
            graph, estimator, lambda: _assign_baseline_streams(graph, job), stream_limit
        )
    streams, reasons = _assign_baseline_streams(graph, job)
    return StreamPlan(streams, reasons, range(len(graph)), select_baseline_sync_edges(graph, streams))


def plan_streams(
    graph: RootGraph, tilings: Sequence[NodeTiling], job: Job, chip: Chip, **declared_counts: int
) -> tuple[StreamPlan, list[Finding]]:
    """Return the plan for `job.schedule`, and its warnings.

    `tilings` is indexed by node id. `declared_counts` are arguments of `read_explicit_plan`.
    """
    if job.schedule == "ffts" and not chip.ffts_plus:
        raise InvalidInputError(
            ErrorCode.NO_FFTS_PLUS,
            f"--schedule ffts requires FFTS+, which {chip.name} does not support. "
            "Use --schedule atc or parallel, or a chip such as --soc_version Ascend910B3.",
        )
    if declared_counts or has_explicit_plan(graph):
        plan = read_explicit_plan(graph, **declared_counts)
        return plan, report_same_stream_events(graph, plan)
    if job.schedule == "ffts":
        return plan_single_stream(graph, "FFTS+"), []
    plan = _plan_logical_streams(graph, tilings, job, chip)
    if job.executor != "dynamic":
        plan = split_streams(graph, plan, tilings, chip.limits.tasks_per_stream)
        if plan.split_from and job.schedule == "parallel":
            plan = remove_implied_sync_edges(plan)
    elif len(plan.reasons) > chip.limits.streams:
        message = (
            f"The plan needs {len(plan.reasons)} streams and {chip.name} has {chip.limits.streams}, "
            "so it runs on a single stream. Use fewer stream labels."
        )
        finding = Finding(ErrorCode.STREAM_FALLBACK, "warning", message)
        return plan_single_stream(graph, "too many streams"), [finding]
    return plan, []


def build_stream_rows(graph: RootGraph, plan: StreamPlan) -> list[Stream]:
    logical_streams = [*range(len(plan.reasons) - len(plan.split_from)), *plan.split_from]
    rows = [Stream(stream, logical_streams[stream], reason) for stream, reason in enumerate(plan.reasons)]
    for node, hints in zip(graph.nodes, graph.hints, strict=True):
        for _ in range(hints.attached_streams):
            rows.append(Stream(len(rows), len(rows), "attached", node.id))
    return rows


def build_node_stream_rows(graph: RootGraph, plan: StreamPlan) -> list[NodeStream]:
    sends, waits = plan.group_events()
    return [
        NodeStream(
            graph.nodes[node].id,
            plan.streams[node],
            graph.hints[node].sends or tuple(sends.get(node, ())),
            graph.hints[node].waits or tuple(waits.get(node, ())),
        )
        for node in plan.order
    ]


def run(context: StageContext) -> None:
    tables = context.tables
    graph = RootGraph(tables.read_rows(Node), tables.read_rows(Edge))
    counts: dict[str, int] = dict(tables.read_rows(DeclaredCount)) if tables.has_table(DeclaredCount) else {}
    plan, findings = plan_streams(graph, tables.read_rows(NodeTiling), context.job, context.chip, **counts)
    context.out.write_rows(Stream, build_stream_rows(graph, plan))
    context.out.write_rows(NodeStream, build_node_stream_rows(graph, plan), share=True)
    context.out.write_rows(Finding, findings)
