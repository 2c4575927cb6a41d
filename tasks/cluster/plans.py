"""The compiled plans of a cluster's ranks: their expansion, and their loading."""

from collections.abc import Sequence
from typing import NamedTuple

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.limits import MAX_COLLECTIVE_TASKS, check_limit
from ...data.options.job import Job
from ...data.tables.base import Tables
from ...data.tables.cluster import CollectiveTask
from ...data.tables.findings import Finding, Skipped
from ...data.tables.program import Task
from ...simulator.cluster.expansion import expand_collective
from ...simulator.cluster.program import RankProgram
from ...simulator.host.graph import HostGraph
from ...simulator.host.runtime import Runtime


class RankPlan(NamedTuple):
    tables: Tables  # equal ranks may share this object
    collective_tasks: list[CollectiveTask]
    findings: list[Finding]  # of its compilation, and of its verification alone
    skipped: list[Skipped]


def expand_plans(rank_tables: Sequence[Tables]) -> list[list[CollectiveTask]]:
    """Return the collective tasks of each rank."""
    expansions, task_count = [], 0
    for rank, tables in enumerate(rank_tables):
        graph, rows = HostGraph(tables), []
        for task in tables.read_rows(Task):
            if task.kind != "hccl" or not (collective := graph.get_collective(graph.nodes[task.node])):
                continue
            ranks, subject = (
                collective.communicator.ranks,
                f"Rank {rank}: node {graph.nodes[task.node].name!r}",
            )
            if rank not in ranks:
                message = f"{subject} has group_ranks {list(ranks)}. Add {rank}, or remove the node."
                raise InvalidInputError(ErrorCode.BAD_NODE, message)
            if collective.is_point_to_point and ranks[collective.peer] == rank and collective.peer >= 0:
                message = f"{subject} has its own rank as its peer. Correct its dest_rank or src_rank."
                raise InvalidInputError(ErrorCode.BAD_NODE, message)
            rows += (CollectiveTask(task.id, *row[1:]) for row in expand_collective(collective, rank))
            # Every rank has about as many, so an excess is reported before the other ranks are expanded.
            estimate = task_count + len(rows) * (
                len(rank_tables) - rank if len(ranks) == len(rank_tables) else 1
            )
            check_limit("The number of collective tasks of all ranks", estimate, MAX_COLLECTIVE_TASKS)
        task_count += len(rows)
        expansions.append(rows)
    return expansions


def load_ranks(plans: Sequence[RankPlan], job: Job, chip: Chip, shares_memory: bool) -> list[RankProgram]:
    """Raises `DeviceFaultError`. With `shares_memory`, equal ranks are loaded once, and cannot compute."""
    runtimes: dict[Tables, Runtime] = {}
    ranks = []
    for rank, plan in enumerate(plans):
        if not shares_memory or plan.tables not in runtimes:
            try:
                runtimes[plan.tables] = Runtime(plan.tables, job, chip)
            except DeviceFaultError as fault:
                raise DeviceFaultError(fault.code, f"Rank {rank}: {fault.message}") from fault
        ranks.append(RankProgram(rank, len(plans), runtimes[plan.tables], plan.collective_tasks))
    return ranks
