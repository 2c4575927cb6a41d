"""Computes buffer lifetimes as intervals that are valid under every legal order of the tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import attrgetter

from ...data.tables.graph import Binding, Node
from ...data.tables.program import TaskDraft
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..common.dependencies import compute_task_predecessors, list_task_nodes
from ..common.ordering import AncestorSet, compute_ancestor_sets

_MAX_FORWARDED_SLOTS = 24  # the free slots that a step forwards to its successors


class StepGraph:
    """The plan as a graph of topologically numbered steps, with the buffers that each step accesses."""

    def __init__(self, graph: HostGraph, tasks: Sequence[TaskDraft]) -> None:
        self.graph = graph
        self.predecessors: list[Sequence[int]] = []
        self.users: dict[int, list[int]] = {}  # by buffer, in step order
        self.writers: dict[int, list[int]] = {}
        bindings = graph.tables.read_rows(Binding)
        input_buffers = [binding.buffer for binding in bindings if binding.direction == "input"]
        stream_tails = {0: [self._add_step((), (), input_buffers)]}
        recorded_tails: dict[tuple[bool, int], list[int]] = {}
        for task in tasks:
            tail = stream_tails.get(task.stream, [])
            if task.starts:
                stream_tails[task.stream] = self._add_graph([graph.nodes[node] for node in task.starts], tail)
            elif task.kind.endswith("record"):
                recorded_tails["notify" in task.kind, task.event] = tail
            elif task.kind.endswith("wait"):
                recorded_tail = recorded_tails.get(("notify" in task.kind, task.event), ())
                stream_tails[task.stream] = self._join_steps([*tail, *recorded_tail])
        # The caller may reuse the inputs for another run, so they stay live to the end.
        self._add_step(stream_tails[0], [binding.buffer for binding in bindings], ())

    @cached_property
    def _task_predecessors(self) -> list[tuple[int, ...]]:
        return compute_task_predecessors(self.graph)

    def _add_step(self, predecessors: Sequence[int], reads: Iterable[int], writes: Iterable[int]) -> int:
        step = len(self.predecessors)
        self.predecessors.append(predecessors)
        for buffer in reads:
            self.users.setdefault(buffer, []).append(step)
        for buffer in writes:
            self.users.setdefault(buffer, []).append(step)
            self.writers.setdefault(buffer, []).append(step)
        return step

    def _join_steps(self, steps: list[int]) -> list[int]:
        return steps if len(steps) < 2 else [self._add_step(steps, (), ())]

    def _add_graph(self, nodes: list[Node], start: list[int]) -> list[int]:
        """Add the `nodes` of one task or subgraph, ordered only by their edges. Return the last steps."""
        if len(nodes) == 1:
            return self._add_node(nodes[0], start)
        node_tails: dict[int, list[int]] = {}
        consumed_nodes: set[int] = set()
        for node in nodes:
            sources = [source for source in self._task_predecessors[node.id] if source in node_tails]
            consumed_nodes.update(sources)
            predecessors = [step for source in sources for step in node_tails[source]]
            node_tails[node.id] = self._add_node(node, predecessors or start)
        sinks = [step for node, tail in node_tails.items() if node not in consumed_nodes for step in tail]
        return self._join_steps(sinks) or start

    def _add_node(self, node: Node, predecessors: list[int]) -> list[int]:
        graph = self.graph
        reads, writes = graph.list_accessed_buffers(node)
        if not node.subgraphs:
            return [self._add_step(predecessors, reads, writes)]
        if get_pseudo_op(node.op).is_thread_scope:
            # Lanes run their slices in any order, so every buffer of the scope is live throughout.
            return [self._add_step(predecessors, *self._list_nested_accesses(node))]
        first_step = len(self.predecessors)
        if not get_pseudo_op(node.op).is_loop:
            # Branches are mutually exclusive, so they can be treated as sequential.
            return self._add_subgraphs(node.subgraphs, self._add_step(predecessors, reads, ()))
        initializer, condition, body, update = node.subgraphs
        tail = self._add_subgraphs((initializer, condition), self._add_step(predecessors, (), ()))
        tail = self._add_subgraphs((body, update), self._add_step(tail, reads, ()))
        # The next iteration reads the loop state and every outer buffer again.
        nested_reads, _ = self._list_nested_accesses(node)
        outer_buffers = [buffer for buffer in sorted(set(nested_reads)) if self.users[buffer][0] < first_step]
        state_buffers = [graph.tensors[tensor].buffer for tensor in node.outputs]
        return [self._add_step(tail, outer_buffers + state_buffers, ())]

    def _add_subgraphs(self, subgraphs: Sequence[int], start: int) -> list[int]:
        tail = [start]
        for subgraph in subgraphs:
            tail = self._add_graph(list_task_nodes(self.graph, subgraph), tail)
        return tail

    def _list_nested_accesses(self, node: Node) -> tuple[list[int], list[int]]:
        accesses = map(self.graph.list_accessed_buffers, self.graph.iterate_nested_nodes(node))
        reads, writes = zip(*accesses, strict=True)
        return list(chain(*reads)), list(chain(*writes))


@dataclass(eq=False, slots=True)
class Slot:
    """Buffers that are ordered by happens-before, and can therefore share the same bytes."""

    lower: int
    upper: int
    size: int
    buffers: list[int] = field(default_factory=list)


def _find_reusable_slot(
    free_slots: list[Slot], size: int, ancestors: AncestorSet, steps: StepGraph
) -> Slot | None:
    """Return the best fit among the slots whose users are all `ancestors` despite overlapping intervals."""
    candidates = (
        slot for slot in free_slots if slot.upper > ancestors.floor and size <= 2 * slot.size <= 8 * size
    )
    for slot in sorted(candidates, key=lambda slot: (slot.size < size, abs(slot.size - size))):
        if all(map(ancestors.has_step, reversed(steps.users[slot.buffers[-1]]))):
            return slot
    return None


def _is_sequential(predecessors: Sequence[Sequence[int]]) -> bool:
    """Return whether each step follows the previous one, so that all earlier steps are its ancestors."""
    return all(step - 1 in predecessors[step] for step in range(1, len(predecessors)))


def assign_slots(steps: StepGraph, sizes: dict[int, int]) -> list[Slot]:
    """A slot's interval starts at the first step that is not an ancestor of all its writers."""
    if _is_sequential(steps.predecessors):  # intervals describe the order exactly, so no slot is shared
        slots = [
            Slot(
                (steps.writers.get(buffer) or steps.users[buffer])[0],
                steps.users[buffer][-1] + 1,
                size,
                [buffer],
            )
            for buffer, size in sizes.items()
        ]
        return sorted(slots, key=attrgetter("lower"))
    written_buffers: dict[int, list[int]] = {}
    for buffer in sizes:
        for step in dict.fromkeys(steps.writers.get(buffer) or steps.users[buffer][:1]):
            written_buffers.setdefault(step, []).append(buffer)
    buffer_slots: dict[int, Slot] = {}
    ending_slots: dict[int, list[Slot]] = {}
    forwarded_slots: list[list[Slot]] = []
    for step, ancestors in enumerate(compute_ancestor_sets(steps.predecessors)):
        floor, sources = ancestors.floor, steps.predecessors[step]
        free_slots = [
            slot for source in sources for slot in forwarded_slots[source] if floor < slot.upper <= step
        ]
        if len(free_slots) > 1:
            free_slots = list(dict.fromkeys(free_slots))
        for buffer in written_buffers.get(step, ()):
            if slot := buffer_slots.get(buffer):
                slot.lower = min(slot.lower, floor)
                continue
            if free_slots and len(steps.writers.get(buffer, ())) == 1:
                slot = _find_reusable_slot(free_slots, sizes[buffer], ancestors, steps)
            slot = slot or Slot(floor, 0, 0, [])
            slot.buffers.append(buffer)
            slot.upper, slot.size = steps.users[buffer][-1] + 1, max(slot.size, sizes[buffer])
            buffer_slots[buffer] = slot
            ending_slots.setdefault(slot.upper - 1, []).append(slot)
        forwarded_slots.append([*free_slots, *ending_slots.pop(step, ())][-_MAX_FORWARDED_SLOTS:])
    return list(dict.fromkeys(buffer_slots.values()))
