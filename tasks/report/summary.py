"""Builds the typed result of a plan or a run from its tables."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import nlargest
from operator import itemgetter

from ...data.chips.profiles import Chip
from ...data.options.job import Job
from ...data.results import LatencyBounds, OpReference, OpTime, PlanResult, RunResult, VendorFigures
from ...data.tables.base import NONE, Tables
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import CPU_ENGINES, Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.program import Arena, PackedContext, Task
from ...data.tables.results import Outcome, Output, Span
from ...data.tables.sync import Event, Stream
from ...data.tables.vendor import VendorSummary
from ...simulator.ops.cost import compute_latency_interval
from .checks import assess_plan
from .throughput import compute_throughput_figures

_SLOWEST_OP_COUNT = 5


def count_model_events(tables: Tables) -> int:
    return tables.read_column(Event, "block").count("model")


def _count_signals(tables: Tables) -> int:
    """Count the events and notifies that the tasks use, with those that fork and join the streams."""
    tasks = zip(tables.read_column(Task, "kind"), tables.read_column(Task, "event"), strict=True)
    return len(
        {(kind.rpartition("_")[0], event) for kind, event in tasks if kind.endswith(("record", "wait"))}
    )


def _add_vendor_figures(plan: PlanResult, summary: VendorSummary) -> PlanResult:
    """A vendor's stream may have no task, and a file without a static plan has no memory figures."""
    vendor = VendorFigures.model_validate(
        {name: None if value in (NONE, "") else value for name, value in summary._asdict().items()}
    )
    plan = plan.replace(chip=plan.chip or vendor.chip, precision="as compiled", vendor=vendor)
    if vendor.planning != "ours":
        plan = plan.replace(schedule="vendor", streams=summary.streams, memory_bytes=vendor.memory_bytes)
    plan = plan.replace(total_streams=plan.streams, total_events=plan.events)
    return plan.replace(peak_live_bytes=None) if vendor.planning == "none" else plan


def compute_plan_figures(tables: Tables, job: Job, chip: Chip) -> PlanResult:
    """Return the figures of the plan in `tables`, without findings or checks."""
    arena = next(iter(tables.read_rows(Arena)), Arena(size=0, peak_live_bytes=0, weight_bytes=0))
    memory_bytes, peak_live_bytes = arena.size, arena.peak_live_bytes
    if tables.has_table(Outcome) and (outcome := tables.read_rows(Outcome)[0]).memory_bytes and arena.pooled:
        memory_bytes, peak_live_bytes = outcome.memory_bytes, outcome.peak_live_bytes or peak_live_bytes
    elif tables.plan_kind is PlanKind.DYNAMIC_SHAPES:
        # The sizes are known only after a simulation.
        memory_bytes = peak_live_bytes = None
    communication_bytes = 0
    if job.rank_size:
        from ...simulator.host.graph import HostGraph

        communication_bytes = HostGraph(tables).compute_communication_bytes()
    task_streams = tables.read_column(Task, "stream")
    plan = PlanResult(
        chip=chip.name,
        schedule=job.schedule,
        executor="dynamic" if arena.pooled or job.executor == "dynamic" else "static",
        precision=job.precision_mode_v2,
        nodes=tables.count_rows(Node),
        tasks=len(task_streams),
        streams=len(set(task_streams)),
        events=count_model_events(tables),
        contexts=tables.count_rows(PackedContext),
        memory_bytes=None if memory_bytes is None else memory_bytes + communication_bytes,
        communication_bytes=communication_bytes,
        peak_live_bytes=peak_live_bytes,
        weight_bytes=arena.weight_bytes,
    )
    if tables.plan_kind is PlanKind.VENDOR:
        return _add_vendor_figures(plan, tables.read_rows(VendorSummary)[0])
    attached_count = sum(node != NONE for node in tables.read_column(Stream, "attached_to"))
    return plan.replace(
        total_streams=plan.streams + attached_count,
        total_events=_count_signals(tables),
    )


def _find_slowest_ops(spans: list[Span]) -> list[OpTime]:
    times: dict[tuple[str, str, str, str], float] = defaultdict(float)
    for span in spans:
        if span.op:
            times[span.name, span.op, span.unit, span.bound] += span.end_us - span.start_us
    return [
        OpTime(name=name, op=op, unit=unit, bound=bound, time_us=time_us)
        for (name, op, unit, bound), time_us in nlargest(_SLOWEST_OP_COUNT, times.items(), key=itemgetter(1))
    ]


def summarize_plan(
    tables: Tables, job: Job, chip: Chip, findings: Iterable[Finding], skipped: Iterable[Skipped]
) -> PlanResult:
    """Return the result of verifying a plan."""
    return assess_plan(compute_plan_figures(tables, job, chip).extend(findings, skipped), job)


def summarize_run(
    tables: Tables, job: Job, chip: Chip, findings: list[Finding], skipped: list[Skipped]
) -> RunResult:
    """Return the result of verifying and simulating a plan. `assess_plan` adds its checks."""
    outcome, spans = tables.read_rows(Outcome)[0], tables.read_rows(Span)
    critical_times = (
        (span.basis, span.end_us - span.start_us) for span in spans if span.op and span.critical
    )
    low, high, basis = compute_latency_interval(chip, outcome.latency_us, critical_times)
    bounds = LatencyBounds(critical_path=outcome.critical_path_us, resources=outcome.resource_us)
    cpu_nodes = (node for node in tables.read_rows(Node) if node.engine in CPU_ENGINES)
    return compute_plan_figures(tables, job, chip).convert_to(
        RunResult,
        latency_us=outcome.latency_us if outcome.ended else None,
        latency_interval_us=(low, high) if outcome.ended else None,
        latency_bounds_us=bounds if outcome.ended else None,
        latency_basis=basis,
        **compute_throughput_figures(tables, chip, outcome.latency_us if outcome.ended else None),
        calibration=chip.calibration,
        aicpu_ops=[OpReference(name=node.name, op=node.op) for node in cpu_nodes],
        slowest_ops=_find_slowest_ops(spans),
        inputs=outcome.inputs,
        outputs=tables.read_rows(Output),
        findings=findings,
        skipped=skipped,
    )
