"""Mutates the plans of small clusters, and compares the verifier's verdict with the oracle's."""

from collections import Counter
from random import Random

from npuflow.data.options.chip import resolve_chip
from npuflow.data.options.job import Job
from npuflow.data.storage.store import Store
from npuflow.data.tables.base import Tables, get_table_name
from npuflow.data.tables.cluster import CollectiveTask
from npuflow.data.tables.graph import Binding, Buffer, Node, Tensor
from npuflow.data.tables.program import Arena, Args, PackedContext, Task
from npuflow.simulator.cluster.expansion import expand_collective
from npuflow.simulator.host.graph import HostGraph
from npuflow.tasks.cluster.plans import RankPlan
from npuflow.tasks.cluster.stage import verify_cluster
from npuflow.tasks.execution.runner import run_pipeline
from npuflow.tasks.verify.stage import verify_plan
from support.cluster_oracle import is_safe
from support.clusters import create_graph, create_node, save_rank_models

_ROW_TYPES = (Task, Node, Tensor, Buffer, Binding, Arena, Args, PackedContext)
_OPS = (
    "HcomAllReduce",
    "HcomAllReduce",
    "HcomAllGather",
    "HcomReduceScatter",
    "HcomAllToAll",
    "HcomBroadcast",
)


def _generate_nodes(rng, rank_count):
    """Return the nodes of each rank: collectives in two groups, and one transfer."""
    nodes = [create_node("y", "Relu", "x")]
    for index in range(4):
        group = rng.choice(["a", "a", "b"])
        hints = {"stream_label": group} if rng.random() < 0.4 else {}
        nodes.append(create_node(f"c{index}", rng.choice(_OPS), rng.choice("xy"), group=group, hints=hints))
    source, target = rng.sample(range(rank_count), 2)
    rank_nodes, index = [list(nodes) for _ in range(rank_count)], rng.randint(1, len(nodes))
    rank_nodes[source].insert(index, create_node("t", "HcomSend", "y", dest_rank=target))
    rank_nodes[target].insert(index, create_node("t", "HcomReceive", src_rank=source, shape=[12, 2]))
    return rank_nodes


def _mutate_nodes(rng, nodes):
    """Swap two collectives, remove one, or change its kind."""
    nodes, (first, second) = list(nodes), rng.sample(range(1, len(nodes)), 2)
    match rng.randrange(3) if nodes[first]["name"] != "t" else rng.randrange(2):
        case 0:
            nodes[first], nodes[second] = nodes[second], nodes[first]
        case 1:
            del nodes[first]
        case 2:
            nodes[first] = nodes[first] | {"op": rng.choice(_OPS)}
    return nodes


def _compile_rank(directory, nodes, rank, job):
    (path,) = save_rank_models(directory, [create_graph(*nodes, shape=(12, 2))])
    tables = run_pipeline(job.model_copy(update={"model": path}), Store(), until="link").tables
    plan, graph = {get_table_name(row): tables.read_rows(row) for row in _ROW_TYPES}, HostGraph(tables)
    plan["collective_tasks"] = [
        CollectiveTask(task.id, *row[1:])
        for task in plan["tasks"]
        if task.kind == "hccl"
        for row in expand_collective(graph.get_collective(graph.nodes[task.node]), rank)
    ]
    verify_plan(tables, job, resolve_chip(job))  # parses the tables that every mutation shares
    return plan | {"tables": tables}


def _remove_notify(rng, plans):
    """Remove a record together with its wait, so that nothing hangs."""
    rank = rng.randrange(len(plans))
    rows = plans[rank]["collective_tasks"]
    index = rng.choice([index for index, row in enumerate(rows) if row.kind == "record"])
    record = rows[index]
    key = (record.kind, record.peer, record.notify)
    ordinal = sum((row.kind, row.peer, row.notify) == key for row in rows[:index])
    waits = plans[record.peer]["collective_tasks"]
    matches = [
        index for index, row in enumerate(waits) if (row.kind, row.peer, row.notify) == ("wait", rank, key[2])
    ]
    for table, row_index in ((rows, [index]), (waits, matches[ordinal : ordinal + 1])):
        for removed in row_index:
            following = table[removed + 1 : removed + 2]
            is_first = not table[removed].concurrent
            table[removed : removed + 2] = [
                row._replace(concurrent=row.concurrent and not is_first) for row in following
            ]


def _edit_collective_task(rng, plans):
    rank = rng.randrange(len(plans))
    rows = plans[rank]["collective_tasks"]
    index = rng.randrange(len(rows) - 1)
    row, following = rows[index : index + 2]
    is_notify, choice = row.kind in ("record", "wait"), rng.randrange(6)
    if choice < 2 or (not is_notify and row.kind != "send"):
        rows[index] = row._replace(concurrent=not row.concurrent)
    elif choice == 2:
        del rows[index]
    elif not is_notify:
        rows[index] = row._replace(target_offset=row.target_offset + rng.choice([4, 1 << 20]))
    elif choice == 3:
        rows[index] = row._replace(peer=rng.choice([peer for peer in range(len(plans)) if peer != rank]))
    elif following.task == row.task:
        rows[index : index + 2] = (
            following._replace(concurrent=row.concurrent),
            row._replace(concurrent=following.concurrent),
        )


def _edit_task(rng, plans):
    tasks = rng.choice(plans)["tasks"]
    first, second = rng.sample([index for index, task in enumerate(tasks) if task.kind == "hccl"], 2)
    match rng.randrange(4):
        case 0:
            del tasks[first]
        case 1:
            tasks[first] = tasks[first]._replace(stream=rng.choice(tasks).stream)
        case 2:
            tasks[first], tasks[second] = (
                tasks[second]._replace(stream=tasks[first].stream),
                tasks[first]._replace(stream=tasks[second].stream),
            )
        case 3:
            event = rng.choice([task.event for task in tasks if task.event >= 0] or [None])
            tasks[:] = [task for task in tasks if task.event != event]


def _list_error_codes(plans, job):
    codes, rank_plans, chip = set(), [], resolve_chip(job)
    for plan in plans:
        original = plan["tables"]
        tables = Tables(
            original.directories, original.parsed | {original.find_file("tasks.parquet"): plan["tasks"]}
        )
        if plan["tasks"] != original.read_rows(Task):
            codes |= {row.code for row in verify_plan(tables, job, chip)[0] if row.severity == "error"}
        rank_plans.append(RankPlan(tables, plan["collective_tasks"], [], []))
    findings, _ = verify_cluster(rank_plans, job, chip, has_one_model=False)
    return codes | {finding.code for finding in findings if finding.severity == "error"}


def compare_mutated_plans(directory, seed, plan_count):
    """Return the counts of the verifier's codes and of "safe" plans, and a list of the disagreements."""
    rng, counts, disagreements = Random(seed), Counter(), []
    job = Job(rank_size=2 + seed % 3, schedule=("atc", "parallel")[seed // 3 % 2], precision_mode_v2="origin")
    rank_nodes = _generate_nodes(rng, job.rank_size)
    originals = [_compile_rank(directory, nodes, rank, job) for rank, nodes in enumerate(rank_nodes)]
    ranks = rng.choices(range(job.rank_size), k=max(2, plan_count // 25))
    variants = [
        (rank, _compile_rank(directory, _mutate_nodes(rng, rank_nodes[rank]), rank, job)) for rank in ranks
    ]
    assert is_safe(originals)
    assert not _list_error_codes(originals, job)
    seen_plans = set()
    while len(seen_plans) < plan_count:
        sources = dict(enumerate(originals)) | dict(
            rng.sample(variants, rng.choices([0, 1, 2], [8, 2, 1])[0])
        )
        plans = [
            plan | {name: list(plan[name]) for name in ("tasks", "collective_tasks")}
            for plan in sources.values()
        ]
        for mutate in rng.choices(
            [_remove_notify, _edit_collective_task, _edit_task], [2, 4, 3], k=rng.randrange(3)
        ):
            mutate(rng, plans)
        key = tuple((id(plan["tables"]), *plan["tasks"], *plan["collective_tasks"]) for plan in plans)
        if plans == originals or key in seen_plans:
            continue
        seen_plans.add(key)
        codes = _list_error_codes(plans, job)
        counts.update(codes or ["safe"])
        if is_safe(plans) == bool(codes):
            disagreements.append((seed, len(seen_plans), sorted(codes)))
    return counts, disagreements
