"""Simulates all ranks together, and writes each rank's result tables and outputs."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from ...data.chips.profiles import Chip
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.results import ReportedFinding
from ...data.tables.base import TableWriter
from ...data.tables.cluster import Transfer
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import Edge
from ...data.tables.results import Allocation, HostCopy, HostLaunch, InputSource, Outcome, Output, Span
from ...simulator.cluster.diagnosis import ClusterDiagnosis
from ...simulator.cluster.executor import ClusterTrace, run_cluster
from ...simulator.cluster.memory import ClusterMemory
from ...simulator.cluster.program import RankProgram
from ...simulator.cluster.timeline import ClusterTimeline
from ...simulator.device.collectives import CollectiveOperation
from ...simulator.device.operations import BoundOperation
from ...simulator.device.trace import TaskLocation
from ...simulator.host.control_flow import AssumedPath
from ..simulate.allocations import list_allocations
from ..simulate.drivers import NumericDriver, TimingOnlyDriver
from ..simulate.host_copies import list_host_copies
from ..simulate.inputs import Samples
from ..simulate.outputs import OutputFiles, save_inputs

_LOOP_NODE_BUDGET = 200_000  # by rank; a loop that waits for other ranks cannot be extrapolated


class _RankDriver(NumericDriver):
    def execute_work(self, location: TaskLocation, work: BoundOperation) -> None:
        if not isinstance(work.operation, CollectiveOperation):  # its expansion has moved the bytes
            super().execute_work(location, work)


class Simulation(NamedTuple):
    findings: list[ReportedFinding]
    rank_findings: list[list[Finding]]
    skipped: list[Skipped]
    transfers: list[Transfer]


def check_single_sample(samples: Samples) -> Samples:
    if len(samples.names) > 1:
        message = (
            f"--input has {len(samples.names):,} samples, and a cluster runs one. Give one file per input."
        )
        raise InvalidInputError(ErrorCode.WRONG_INPUT_COUNT, message)
    return samples


def write_empty_results(out: TableWriter, source: InputSource = "none") -> None:
    out.write_rows(Outcome, [Outcome(ended=False, latency_us=0.0, memory_bytes=0, inputs=source)])
    for row_type in (Span, Output, HostLaunch, HostCopy):
        out.write_rows(row_type, [])


def _run_without_inputs(ranks: Sequence[RankProgram], rng: Random | None) -> ClusterTrace | None:
    """Return None if the path through some rank's branches and loops is not known."""
    paths = [AssumedPath(node_budget=_LOOP_NODE_BUDGET) for _ in ranks]
    drivers = [TimingOnlyDriver(rank.runtime, path) for rank, path in zip(ranks, paths, strict=True)]
    trace = run_cluster(ranks, drivers, rng=rng)
    return None if any(path.branch_nodes or path.unresolved or path.extrapolated for path in paths) else trace


def _compute_outputs(
    ranks: Sequence[RankProgram],
    inputs: Sequence[Samples],
    writers: Sequence[TableWriter],
    job: Job,
    rng: Random | None,
) -> tuple[ClusterTrace, list[list[Finding]]]:
    drivers = [_RankDriver(rank.runtime, rank.diagnosis, rng) for rank in ranks]
    for driver, samples, out in zip(drivers, inputs, writers, strict=True):
        save_inputs(out.directory, samples)
        driver.write_inputs(samples.load_sample(0))
    trace = run_cluster(ranks, drivers, ClusterMemory([driver.memory for driver in drivers]), rng)
    findings = [list(driver.iterate_findings()) for driver in drivers]
    for rank, (driver, samples, out) in enumerate(zip(drivers, inputs, writers, strict=True)):
        if trace.is_complete:
            bindings = [row for row in driver.runtime.program.bindings if row.direction == "output"]
            files = OutputFiles(out.directory, bindings, samples, job.outfmt, job.output_batchsize_axis)
            files.save_batch(samples.names, driver.read_outputs())
            out.write_rows(Output, files.rows)
            findings[rank] += files.iterate_findings()
    return trace, findings


def _write_times(rank: RankProgram, cluster: ClusterTimeline, out: TableWriter, source: InputSource) -> None:
    timeline, program, tables = cluster.timelines[rank.rank], rank.runtime.program, rank.runtime.graph.tables
    edges = zip(*(tables.read_column(Edge, end) for end in ("src", "dst")), strict=True)
    is_complete = cluster.trace.is_complete
    latency_us, bounds = timeline.latency_us if is_complete else 0.0, timeline.compute_lower_bounds_us(edges)
    outcome = Outcome(is_complete, latency_us, program.arena_size, source, program.peak_live_bytes, *bounds)
    out.write_rows(Outcome, [outcome])
    out.write_rows(Span, timeline.list_spans())
    out.write_rows(HostLaunch, program.launches)
    if rank.runtime.arena.pooled:
        out.write_rows(Allocation, list_allocations(program, timeline))
    out.write_rows(HostCopy, list_host_copies(program.bindings) if is_complete else [])


def simulate_ranks(
    ranks: Sequence[RankProgram],
    inputs: Sequence[Samples],
    source: InputSource,
    writers: Sequence[TableWriter],
    job: Job,
    chip: Chip,
) -> Simulation:
    """`inputs` is empty if `source` is "none". The tables in `writers` must already exist, without rows."""
    rng = None if job.shuffle is None else Random(job.shuffle)
    if inputs:
        (trace, rank_findings), skipped = _compute_outputs(ranks, inputs, writers, job, rng), []
    else:
        trace, rank_findings = _run_without_inputs(ranks, rng), [[] for _ in ranks]
        skipped = [Skipped("numerics", "No input was given. Pass --input, or --pure_data_type random.")]
    if trace is None:
        reason = "A rank has branches or loops that cannot be timed without input data. Pass --input."
        return Simulation([], rank_findings, [*skipped, Skipped("timing", reason)], [])
    timeline = ClusterTimeline(ranks, trace, chip)
    for rank, out in zip(ranks, writers, strict=True):
        _write_times(rank, timeline, out, source)
        rank_findings[rank.rank] += timeline.timelines[rank.rank].check_timeouts()
    findings = ClusterDiagnosis(ranks, trace).diagnose_failure()
    return Simulation(findings, rank_findings, skipped, timeline.list_transfers())
