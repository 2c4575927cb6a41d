"""An independent oracle for the static plans of a cluster, which uses brute force on a networkx graph.

It shares no code with the verifier, and runs nothing: it pairs the nth record of a notify with its nth wait.
`plan_oracle` checks each rank alone.
"""

import json
from collections import defaultdict
from itertools import combinations, pairwise, product

import networkx

from support import plan_oracle


def _read_signature(plan, task):
    """Return what the ranks of a collective must agree on, and its group."""
    kind, group, *arguments, peer, tag = json.loads(plan["args"][task.args[0]].data[32:])
    is_paired = kind in ("Send", "Receive")
    return json.dumps([is_paired or (kind, peer), group, arguments, tag]), json.dumps(group)


def _add_rank(graph, rank, plan):
    """Add the steps of `rank`, and return each collective task as (step, row, task)."""
    local_graph, steps = plan_oracle.build_order_graph(plan)[0], []
    graph.add_edges_from(((rank, source), (rank, target)) for source, target in local_graph.edges)
    for task in (task for task in plan["tasks"] if task.kind == "hccl"):
        batches = [[(rank, (task.id, "begin"))]]
        for index, row in enumerate(row for row in plan["collective_tasks"] if row.task == task.id):
            if not (row.concurrent and index):
                batches.append([])
            batches[-1].append((rank, (task.id, index)))
            steps.append((batches[-1][-1], row, task))
        for earlier, later in pairwise([*batches, [(rank, (task.id, "end"))]]):
            graph.add_edges_from(product(earlier, later))
    return steps


def _pair_notifies(graph, plans, steps):
    """Add an edge from each record to its wait. Return each notify's uses in turn, or None if unpaired."""
    uses = defaultdict(lambda: {"record": [], "wait": []})
    for step, row, task in steps:
        if row.kind in ("record", "wait"):
            route = (step[0], row.peer) if row.kind == "record" else (row.peer, step[0])
            uses[_read_signature(plans[step[0]], task)[0], route, row.notify][row.kind].append(
                (step, task.node)
            )
    sequences = []
    for records, waits in (pair.values() for pair in uses.values()):
        # Equal collectives must pair up in the order of their graphs.
        orders = [sorted(range(len(side)), key=lambda index: side[index][1]) for side in (records, waits)]
        if orders[0] != orders[1]:
            return None
        pairs = [(record[0], wait[0]) for record, wait in zip(records, waits, strict=True)]
        graph.add_edges_from(pairs)
        sequences.append([step for pair in pairs for step in pair])
    return sequences


def _list_accesses(plans, steps):
    """Return, by address space, each access as (step, start, end, is_write, sender)."""
    accesses = defaultdict(list)
    for step, row, task in steps:
        rank, group = step[0], _read_signature(plans[step[0]], task)[1]
        owner, sender = (row.peer, rank) if row.kind == "send" else (rank, row.peer)
        for region, start, is_write in (
            (row.source, row.source_offset, False),
            (row.target, row.target_offset, True),
        ):
            if row.bytes:
                space = ("buffer", owner, group) if region == "buffer" else (region, rank, task.id)
                accesses[space].append((step, start, start + row.bytes, is_write, sender))
    return accesses


def _overlaps(first, second):
    return first[1] < second[2] and second[1] < first[2]


def _reads_own_transfers(accesses, descendants):
    """The nth read from a sender must see exactly its nth write."""
    for sender in {access[4] for access in accesses}:
        reads, writes = (
            [row for row in accesses if row[3:] == (is_write, sender)] for is_write in (False, True)
        )
        if len(reads) != len(writes):
            return False
        for read, write in zip(reads, writes, strict=True):
            if read[1:3] != write[1:3] or read[0] not in descendants[write[0]]:
                return False
            between = (
                row for row in accesses if row[0] in descendants[write[0]] and read[0] in descendants[row[0]]
            )
            if any(row[3] and _overlaps(row, read) for row in between):
                return False
    return True


def is_safe(plans):
    for plan in plans:
        task_nodes = sorted(task.node for task in plan["tasks"] if task.kind == "hccl")
        if task_nodes != [
            node.id for node in plan["nodes"] if node.engine == "hccl"
        ] or not plan_oracle.is_safe(plan):
            return False
    graph = networkx.DiGraph()
    steps = [step for rank, plan in enumerate(plans) for step in _add_rank(graph, rank, plan)]
    sequences = _pair_notifies(graph, plans, steps)
    if sequences is None or not networkx.is_directed_acyclic_graph(graph):
        return False
    descendants = {}
    for step in reversed(list(networkx.topological_sort(graph))):
        descendants[step] = set(graph[step]).union(*(descendants[successor] for successor in graph[step]))
    if any(later not in descendants[earlier] for uses in sequences for earlier, later in pairwise(uses)):
        return False
    for space, accesses in _list_accesses(plans, steps).items():
        for first, second in combinations(accesses, 2):
            is_ordered = second[0] in descendants[first[0]] or first[0] in descendants[second[0]]
            if (first[3] or second[3]) and _overlaps(first, second) and not is_ordered:
                return False
        if space[0] == "buffer" and not _reads_own_transfers(accesses, descendants):
            return False
    return True
