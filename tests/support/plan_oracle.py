"""An independent oracle for static plans, which uses brute force on a networkx graph.

It shares no code with the verifier. It reads contexts from their bytes, and takes the accesses of each task
from the tensors of its node, whereas the verifier decodes args and tiling data.
"""

import struct
from collections import Counter
from itertools import combinations, pairwise

import networkx

_SIGNALS = ("record", "wait", "reset", "notify_record", "notify_wait")


def read_successors(context):
    return list(struct.unpack_from(f"<{context[2]}H", context, 12))


def _add_contexts(graph, nodes_by_step, task, rows):
    """Add the contexts of `task` to `graph`. Return whether their counters match the successor lists."""
    (ready_count,) = struct.unpack_from("<H", task.sqe, 26)
    signal_counts = Counter(target for row in rows for target in read_successors(row.data))
    if max(signal_counts, default=0) >= len(rows):
        return False
    for row in rows:
        initial_counter, counter = row.data[6:8]
        if not initial_counter == counter == signal_counts[row.id] or (counter == 0) != (
            row.id < ready_count
        ):
            return False
        step = (task.id, row.id)
        graph.add_edges_from([((task.id, "begin"), step), (step, (task.id, "end"))])
        graph.add_edges_from((step, (task.id, target)) for target in read_successors(row.data))
        if row.node >= 0:
            nodes_by_step[step] = row.node
    return True


def build_order_graph(plan):
    """Return the happens-before graph, the node of each step, and the steps that must be inside the run.

    Return None if the signals or counters of `plan` are inconsistent.
    """
    graph, nodes_by_step, enclosed_steps = networkx.DiGraph([("start", "finish")]), {}, []
    chains, signals = {0: ["start"]}, {}
    for task in plan["tasks"]:
        chains.setdefault(task.stream, []).extend([(task.id, "begin"), (task.id, "end")])
        if task.kind in _SIGNALS:
            signals.setdefault(task.event, {})[task.kind.removeprefix("notify_")] = task
        elif task.kind != "ffts":
            nodes_by_step[task.id, "end"] = task.node
        elif not _add_contexts(
            graph, nodes_by_step, task, [row for row in plan["contexts"] if row.task == task.id]
        ):
            return None
    chains[0].append("finish")
    for chain in chains.values():
        graph.add_edges_from(pairwise(chain))
    for tasks_by_kind in signals.values():
        if "wait" in tasks_by_kind:
            clearing_task = (
                tasks_by_kind["wait"]
                if tasks_by_kind["wait"].kind == "notify_wait"
                else tasks_by_kind.get("reset")
            )
            if "record" not in tasks_by_kind or clearing_task is None:
                return None
            graph.add_edge((tasks_by_kind["record"].id, "end"), (tasks_by_kind["wait"].id, "end"))
            enclosed_steps += [(task.id, "end") for task in tasks_by_kind.values()]
    return graph, nodes_by_step, [*enclosed_steps, *nodes_by_step]


def _list_accesses(plan, nodes_by_step):
    """Return each access as (step, buffer, is_write)."""
    accesses = [
        ("start", binding.buffer, True) if binding.direction == "input" else ("finish", binding.buffer, False)
        for binding in plan["bindings"]
    ]
    for step, node in nodes_by_step.items():
        node = plan["nodes"][node]
        for tensors, is_write in ((node.inputs, False), (node.outputs, True)):
            accesses += [(step, plan["tensors"][tensor].buffer, is_write) for tensor in tensors]
    return [
        (step, plan["buffers"][buffer_id], is_write)
        for step, buffer_id, is_write in accesses
        if plan["buffers"][buffer_id].space != "weight"
    ]


def _has_overlap(first, second):
    return first.offset < second.offset + second.size and second.offset < first.offset + first.size


def is_safe(plan):
    ordering = build_order_graph(plan)
    if not ordering or not networkx.is_directed_acyclic_graph(ordering[0]):
        return False
    graph, nodes_by_step, enclosed_steps = ordering
    accesses = _list_accesses(plan, nodes_by_step)
    descendants = {step: networkx.descendants(graph, step) for step in {"start", "finish", *enclosed_steps}}
    if any(step not in descendants["start"] or "finish" not in descendants[step] for step in enclosed_steps):
        return False
    if any(not 0 <= buffer.offset <= plan["arena"][0].size - buffer.size for _, buffer, _ in accesses):
        return False
    for (first_step, first_buffer, is_first_write), (
        second_step,
        second_buffer,
        is_second_write,
    ) in combinations(accesses, 2):
        if (
            (is_first_write or is_second_write)
            and _has_overlap(first_buffer, second_buffer)
            and second_step not in descendants[first_step]
            and first_step not in descendants[second_step]
        ):
            return False
    writes = [(step, buffer) for step, buffer, is_write in accesses if is_write]
    for reader, buffer, is_write in accesses:
        if not is_write:
            producer = next(step for step, written_buffer in writes if written_buffer.id == buffer.id)
            intervening_writes = (
                other_buffer
                for step, other_buffer in writes
                if step in descendants[producer] and reader in descendants[step]
            )
            if reader not in descendants[producer] or any(
                _has_overlap(buffer, other_buffer) for other_buffer in intervening_writes
            ):
                return False
    return True
