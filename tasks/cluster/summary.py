"""Combines the results of a cluster's ranks into one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from ...data.chips.profiles import Chip
from ...data.chips.topologies import resolve_topology
from ...data.options.job import Job
from ...data.results import (
    ClusterFigures,
    LinkFigures,
    PlanResult,
    RankFigures,
    ReportedFinding,
    RunResult,
    compute_throughput,
)
from ...data.storage.run_directory import get_rank_prefix
from ...data.tables.cluster import Transfer
from ...data.tables.findings import Finding
from ...data.tables.results import HOST_STREAM, Span
from ...simulator.ops.cost import compute_latency_interval
from ...simulator.ops.hccl.cost import list_ports

_PER_DEVICE_FIELDS = (
    "nodes", "tasks", "streams", "events", "contexts", "total_streams", "total_events", "memory_bytes",
    "peak_live_bytes", "weight_bytes", "communication_bytes",
)  # fmt: skip


def _format_ranks(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(parts)}"


def merge_findings(rank_findings: Sequence[Iterable[Finding]]) -> list[ReportedFinding]:
    """Return each distinct finding once, with the ranks that have it."""
    ranks_by_finding: dict[Finding, dict[int, None]] = {}
    for rank, findings in enumerate(rank_findings):
        for finding in findings:
            ranks_by_finding.setdefault(finding, {})[rank] = None
    return [
        ReportedFinding.model_validate(finding).replace(
            message=f"{_format_ranks(list(ranks))}: {finding.message}",
            tasks=finding.tasks * len(ranks),
            ranks=[rank for rank in ranks for _ in finding.tasks or [None]],
        )
        for finding, ranks in ranks_by_finding.items()
    ]


def select_rank_findings(findings: Iterable[ReportedFinding], rank: int) -> list[Finding]:
    """Return the findings that concern `rank`, each with only the tasks of that rank."""
    return [
        Finding(
            finding.code,
            finding.severity,
            finding.message,
            finding.nodes,
            tuple(task for task, owner in zip(finding.tasks, finding.ranks, strict=False) if owner == rank),
        )
        for finding in findings
        if rank in finding.ranks or not finding.ranks
    ]


def merge_plan_figures[Plan: PlanResult](results: Sequence[Plan]) -> Plan:
    """Return the first of `results`, with the largest value of each figure that a device limits."""
    figures = {name: [getattr(result, name) for result in results] for name in _PER_DEVICE_FIELDS}
    return results[0].replace(
        **{name: None if None in values else max(values) for name, values in figures.items()}
    )


def _measure_union_us(spans: Iterable[Span]) -> float:
    total_us = end_us = 0.0
    for span in spans:  # they are sorted by their start
        total_us += max(0.0, span.end_us - max(span.start_us, end_us))
        end_us = max(end_us, span.end_us)
    return total_us


def _summarize_rank(rank: int, result: RunResult, spans: list[Span]) -> RankFigures:
    work_spans = [span for span in spans if span.op and span.stream != HOST_STREAM]
    communication_us, compute_us = (
        None
        if result.latency_us is None
        else _measure_union_us(span for span in work_spans if (span.unit == "HCCL") == is_collective)
        for is_collective in (True, False)
    )
    path = get_rank_prefix(rank).rstrip("/") or "."
    return result.convert_to(
        RankFigures, rank=rank, model="", path=path, communication_us=communication_us, compute_us=compute_us
    )


def _summarize_links(transfers: Sequence[Transfer], job: Job, chip: Chip) -> ClusterFigures:
    topology, expansion_mode = resolve_topology(chip.family, job.topology, job.hccl_op_expansion_mode)
    sizes, busy_us = Counter(), Counter()
    for row in transfers:
        sizes[row.link] += row.bytes
        for port in list_ports(topology.find_link(row.rank, row.peer), row.rank, row.peer):
            busy_us[port] += row.link_us  # pyright: ignore[reportArgumentType]
    links = [
        LinkFigures(
            name=name, bytes=size, busy_us=max(time for port, time in busy_us.items() if port.link == name)
        )
        for name, size in sizes.items()
    ]
    return ClusterFigures(topology=topology.name, expansion_mode=expansion_mode, links=tuple(links))


def merge_run_results(
    results: Sequence[RunResult],
    spans: Sequence[list[Span]],
    transfers: Sequence[Transfer],
    job: Job,
    chip: Chip,
) -> RunResult:
    """The latency is that of the last rank to finish, and the slowest ops are that rank's."""
    last = max(results, key=lambda result: result.latency_us or 0)
    merged = merge_plan_figures(results).replace(
        slowest_ops=last.slowest_ops,
        aicpu_ops=list(dict.fromkeys(op for result in results for op in result.aicpu_ops)),
        outputs=[
            output.replace(path=get_rank_prefix(rank) + output.path, rank=rank)
            for rank, result in enumerate(results)
            for output in result.outputs
        ],
        ranks=[_summarize_rank(rank, result, spans[rank]) for rank, result in enumerate(results)],
        cluster=_summarize_links(transfers, job, chip),
    )
    if last.latency_us is None:
        return merged
    critical_spans = (span for rows in spans for span in rows if span.op and span.critical)
    times = ((span.basis, span.end_us - span.start_us) for span in critical_spans)
    low, high, basis = compute_latency_interval(chip, last.latency_us, times)
    bounds = [result.latency_bounds_us for result in results if result.latency_bounds_us]
    return merged.replace(
        latency_us=last.latency_us,
        latency_interval_us=(low, high),
        latency_basis=basis,
        latency_bounds_us={
            "critical_path": min(last.latency_us, max(row.critical_path for row in bounds)),
            "resources": max(row.resources for row in bounds),
        },
        throughput_per_s=compute_throughput(merged.batch_size, last.latency_us),
    )
