"""The happens-before relation, which event pruning, memory reuse and race checks share.

A graph is a list of predecessor lists, indexed by step. Every run uses these algorithms, so networkx,
which is slow to import, is loaded only to report a cycle.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

MIN_CHAINED_STEP_COUNT = 20_000  # below this, a bit set is small even if it spans all steps
_MAX_CHAIN_COUNT = 256


class StepBits(NamedTuple):
    """A set of steps: all steps below `floor`, and `floor + i` for each set bit i of `bits`.

    `bits` spans the steps since the last full synchronization, however many run concurrently.
    """

    floor: int = 0
    bits: int = 0

    def has_step(self, step: int) -> bool:
        return step < self.floor or bool(self.bits >> (step - self.floor) & 1)

    def with_step(self, step: int) -> StepBits:
        floor, bits = self
        if step == floor and not bits:
            return StepBits(floor + 1, 0)
        return self if step < floor else _normalize_bits(floor, bits | 1 << (step - floor))

    def merge_set(self, other: Any) -> StepBits:
        floor = max(self.floor, other.floor)
        return _normalize_bits(floor, self.bits >> (floor - self.floor) | other.bits >> (floor - other.floor))


def _normalize_bits(floor: int, bits: int) -> StepBits:
    if not bits & 1:
        return StepBits(floor, bits)
    trailing_ones = (bits ^ (bits + 1)).bit_length() - 1
    return StepBits(floor + trailing_ones, bits >> trailing_ones)


class StepClock(NamedTuple):
    """A set of steps as a vector clock over chains, which are paths that cover the graph, such as streams.

    Its size is the number of chains, however long they run without synchronization.
    """

    first_missing_steps: list[int]  # by chain; never modified
    step_chains: list[int]  # by step
    next_steps: list[int]  # by step, its successor in its chain, or else the step count

    @property
    def floor(self) -> int:
        """The lowest step that is not in the set."""
        return min(self.first_missing_steps)

    def has_step(self, step: int) -> bool:
        return step < self.first_missing_steps[self.step_chains[step]]

    def with_step(self, step: int) -> StepClock:
        """The set must be the ancestors of `step`."""
        steps, step_chains, next_steps = self
        steps = steps.copy()
        steps[step_chains[step]] = next_steps[step]
        return StepClock(steps, step_chains, next_steps)

    def merge_set(self, other: Any) -> StepClock:
        steps = list(map(max, self.first_missing_steps, other.first_missing_steps, strict=True))
        return StepClock(steps, self.step_chains, self.next_steps)


type AncestorSet = StepBits | StepClock
NO_ANCESTORS = StepBits()


def _create_empty_set(predecessors: Sequence[Sequence[int]]) -> AncestorSet:
    """Return a clock if the graph is large and a few chains cover it, so that the cost stays linear."""
    step_count = len(predecessors)
    if step_count < MIN_CHAINED_STEP_COUNT:
        return NO_ANCESTORS
    first_steps, step_chains, next_steps = [], [], [step_count] * step_count
    for step, sources in enumerate(predecessors):
        for source in sources:
            if next_steps[source] == step_count:
                next_steps[source] = step
                step_chains.append(step_chains[source])
                break
        else:
            if len(first_steps) == _MAX_CHAIN_COUNT:
                return NO_ANCESTORS
            step_chains.append(len(first_steps))
            first_steps.append(step)
    return StepClock(first_steps, step_chains, next_steps)


def compute_ancestor_sets(predecessors: Sequence[Sequence[int]]) -> Iterator[AncestorSet]:
    """Yield the ancestors of each step. The steps must be numbered topologically."""
    last_successors = [-1] * len(predecessors)
    for step, sources in enumerate(predecessors):
        for source in sources:
            last_successors[source] = step
    empty_set, live_sets = _create_empty_set(predecessors), {}
    for step, sources in enumerate(predecessors):
        ancestors = empty_set
        for source in sources:
            ancestors = (
                live_sets[source] if ancestors is empty_set else ancestors.merge_set(live_sets[source])
            )
        for source in sources:
            if last_successors[source] == step:
                live_sets.pop(source, None)
        if last_successors[step] >= 0:
            live_sets[step] = ancestors.with_step(step)
        yield ancestors


def find_transitive_edges(predecessors: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yield each (source, target) edge that a longer path implies. Steps must be in topological order."""
    joins: defaultdict[int, list[int]] = defaultdict(list)
    for step, sources in enumerate(predecessors):
        if len(sources) > 1:
            for source in sources:
                joins[source].append(step)
    indirect_ancestors: dict[int, AncestorSet] = {}
    for step, ancestors in enumerate(compute_ancestor_sets(predecessors)):
        if implied := indirect_ancestors.pop(step, None):
            yield from [(source, step) for source in predecessors[step] if implied.has_step(source)]
        for join in joins.get(step, ()):
            known = indirect_ancestors.get(join)
            indirect_ancestors[join] = known.merge_set(ancestors) if known else ancestors


def link_stream_steps(streams: Iterable[int]) -> list[list[int]]:
    """Return the predecessor lists of stream order, given the stream of each step."""
    predecessors: list[list[int]] = []
    last_steps: dict[int, int] = {}
    for step, stream in enumerate(streams):
        predecessors.append([last_steps[stream]] if stream in last_steps else [])
        last_steps[stream] = step
    return predecessors


def contract_nodes(predecessors: Sequence[Iterable[int]], keep: Sequence[bool]) -> list[tuple[int, ...]]:
    """Return each step's distinct predecessors after the removal of the steps for which `keep` is false."""
    contracted: list[tuple[int, ...]] = []
    for sources in predecessors:
        kept_sources: dict[int, None] = {}
        for source in sources:
            kept_sources.update(dict.fromkeys((source,) if keep[source] else contracted[source]))
        contracted.append(tuple(kept_sources))
    return contracted


class CycleError(Exception):
    def __init__(self, steps: list[int]) -> None:
        super().__init__(steps)
        self.steps = steps  # in edge order; the last step repeats the first


def sort_startable_steps(predecessors: Sequence[Sequence[int]], or_joins: Iterable[int] = ()) -> list[int]:
    """Return the steps that can start, in topological order, always choosing the lowest ready step.

    A step waits for all of its predecessors, or for any one of them if it is in `or_joins`.
    """
    pending_counts = [len(sources) for sources in predecessors]
    for step in or_joins:
        pending_counts[step] = 1
    successors: list[list[int]] = [[] for _ in predecessors]
    for step, sources in enumerate(predecessors):
        for source in sources:
            successors[source].append(step)
    ready_steps, order = [step for step, count in enumerate(pending_counts) if not count], []
    while ready_steps:
        order.append(heappop(ready_steps))
        for step in successors[order[-1]]:
            pending_counts[step] -= 1
            if not pending_counts[step]:
                heappush(ready_steps, step)
    return order


def sort_topologically(predecessors: Sequence[Sequence[int]]) -> Sequence[int]:
    """Return the lexicographically smallest topological order, or raise CycleError."""
    if all(source < step for step, sources in enumerate(predecessors) for source in sources):
        return range(len(predecessors))
    order = sort_startable_steps(predecessors)
    if len(order) < len(predecessors):
        import networkx

        blocked_steps = sorted(set(range(len(predecessors))).difference(order))
        edges = [(source, step) for step in blocked_steps for source in predecessors[step]]
        cycle = networkx.find_cycle(networkx.DiGraph(edges))
        raise CycleError([cycle[0][0], *(edge[1] for edge in cycle)])
    return order
