"""The part of a run's page that compares the ranks of a cluster."""

from ....data.results import RunResult
from ..text import format_count
from .components import Block, Cell, Column, PlanLink, RankTimeline, Section, Table
from .document import format_page_time

_RANK_COLUMNS = (
    Column("Rank"),
    Column("Model"),
    Column("Errors", "count"),
    Column("Latency", "time"),
    Column("Compute", "time", has_bars=True),
    Column("Communication", "time", has_bars=True),
    Column("Rank memory", "size"),
    Column("Weights", "size"),
)


def _describe_last_rank(result: RunResult) -> str:
    last = max(result.ranks, key=lambda row: row.latency_us or 0)
    if not last.latency_us or last.communication_us is None:
        return f"The times of the {format_count(len(result.ranks), 'rank')} are unknown."
    return (
        f"Rank {last.rank} finishes last, after {format_page_time(last.latency_us)}. It spends "
        f"{last.communication_us / last.latency_us:.0%} of that time in collectives."
    )


def build_rank_section(result: RunResult) -> Section:
    error_ranks = [set(finding.ranks) for finding in result.errors]
    rows: list[list[Cell]] = [
        [
            *(PlanLink(str(row.rank), row.rank), row.model),
            sum(row.rank in ranks or not ranks for ranks in error_ranks),
            *(row.latency_us, row.compute_us, row.communication_us, row.memory_bytes, row.weight_bytes),
        ]
        for row in result.ranks
    ]
    note = "Select a rank to see its plan in the sections below."
    blocks: list[Block] = [Table("Ranks", _RANK_COLUMNS, rows, note), RankTimeline()]
    if result.cluster and result.cluster.links:
        columns = [Column("Link"), Column("Transferred", "size"), Column("Busy time", "time")]
        blocks.append(
            Table("Links", columns, [[row.name, row.bytes, row.busy_us] for row in result.cluster.links])
        )
    return Section("How do the ranks compare?", _describe_last_rank(result), blocks, "Ranks")
