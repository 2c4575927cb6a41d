"""Runs a cluster once per combination of the branches that decide which collectives its ranks issue."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from ...data.results import ORDERING_CHECK
from ...data.tables.base import NONE
from ...data.tables.findings import Skipped
from ...data.tables.graph import Binding, Node
from ...simulator.cluster.executor import ClusterTrace, run_cluster
from ...simulator.cluster.program import RankProgram
from ...simulator.device.operations import Switch
from ...simulator.device.trace import Driver, TaskLocation
from ...simulator.host.control_flow import CONTINUE_LOOP, EXIT_LOOP
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..verify.paths import MAX_LOOP_ITERATIONS, MAX_PATHS, MAX_TOTAL_STEPS

_REPLICATING_KINDS = ("AllReduce", "AllGather", "Broadcast")


class _BranchAnalysis:
    """What one rank's graph shows about its switches."""

    def __init__(self, graph: HostGraph, rank_count: int) -> None:
        self.graph, self.rank_count = graph, rank_count

    def has_collective(self, node: Node) -> bool:
        return any(map(self.graph.get_collective, self.graph.iterate_nested_nodes(node)))

    def has_equal_branches(self, node: Node) -> bool:
        """Return whether every branch of `node` issues the same collectives, unconditionally."""
        branches = [self.graph.members[subgraph] for subgraph in node.subgraphs]
        if any(inner.subgraphs and self.has_collective(inner) for branch in branches for inner in branch):
            return False
        return len({tuple(filter(None, map(self.graph.get_collective, branch))) for branch in branches}) == 1

    def _find_dependent_buffers(self, buffers: set[int]) -> set[int]:
        """Return the buffers that can differ between ranks with this same graph, if `buffers` differ."""
        graph, count = self.graph, NONE
        while count != (count := len(buffers)):
            for node in graph.nodes:
                reads, writes = graph.list_accessed_buffers(node)
                if collective := graph.get_collective(node):
                    is_world = len(collective.communicator.ranks) == self.rank_count
                    buffers.update(() if is_world and collective.kind in _REPLICATING_KINDS else writes)
                elif not buffers.isdisjoint(reads):
                    for inner in graph.iterate_nested_nodes(node):
                        buffers.update(graph.list_accessed_buffers(inner)[1])
        return buffers

    @cached_property
    def _input_dependent_buffers(self) -> set[int]:
        bindings = self.graph.tables.read_rows(Binding)
        return self._find_dependent_buffers({row.buffer for row in bindings if row.direction == "input"})

    @cached_property
    def _random_buffers(self) -> set[int]:
        graph = self.graph
        nodes = (node for node in graph.nodes if node.kernel != NONE and graph.get_kernel(node).head.random)
        return self._find_dependent_buffers(
            {buffer for node in nodes for buffer in graph.list_accessed_buffers(node)[1]}
        )

    def has_uniform_selector(self, node: Node) -> bool:
        return self._input_dependent_buffers.isdisjoint(self.graph.list_accessed_buffers(node)[0])

    def has_random_selector(self, node: Node) -> bool:
        return not self._random_buffers.isdisjoint(self.graph.list_accessed_buffers(node)[0])


class _Path:
    """Takes the options in `prefix`, and then the first option of each further decision."""

    def __init__(self, prefix: list[int]) -> None:
        self.prefix = prefix
        self.decisions: dict[Hashable, tuple[int, int]] = {}  # the option taken, and the option count
        self.descriptions: dict[str, None] = {}
        self.uniform_names: dict[str, bool] = {}  # whether the selector depends on random numbers

    def choose_option(self, key: Hashable, option_count: int) -> int:
        position = len(self.decisions)
        decision = (self.prefix[position] if position < len(self.prefix) else 0, option_count)
        return self.decisions.setdefault((key, option_count), decision)[0]

    def compute_next_prefix(self) -> list[int] | None:
        decisions = list(self.decisions.values())
        while decisions:
            option, option_count = decisions.pop()
            if option + 1 < option_count:
                return [*(earlier for earlier, _ in decisions), option + 1]
        return None


class _PathDriver(Driver):
    def __init__(self, rank: RankProgram, analysis: _BranchAnalysis, path: _Path) -> None:
        self.rank, self.analysis, self.path = rank, analysis, path
        self._visit_counts: Counter[int] = Counter()  # by node id
        self._iteration_counts: Counter[int] = Counter()

    def choose_branch(self, location: TaskLocation, switch: Switch, addresses: Sequence[int]) -> int:
        node, graph = self.rank.runtime.get_node(location), self.analysis.graph
        if not node or not self.analysis.has_collective(node):
            return switch.branch_count - 1  # this leaves a loop
        if not get_pseudo_op(node.op).is_loop:
            row = graph.control_flow.get(node.id)
            options = row.branches if row and row.branches else range(len(node.subgraphs))
            choice = options[self._decide(node, len(options), self.analysis.has_equal_branches(node))]
            self.path.descriptions[f"rank {self.rank.rank} takes branch {choice} of {node.name!r}"] = None
            return choice
        count, trip_count = self._iteration_counts[node.id], graph.get_trip_count(node)
        if trip_count != NONE:
            is_finished = count >= trip_count
        elif is_finished := count >= MAX_LOOP_ITERATIONS or self._decide(node, 2) == EXIT_LOOP:
            self.path.descriptions[f"rank {self.rank.rank} runs {count} iterations of {node.name!r}"] = None
        self._iteration_counts[node.id] = 0 if is_finished else count + 1
        return EXIT_LOOP if is_finished else CONTINUE_LOOP

    def _decide(self, node: Node, option_count: int, is_irrelevant: bool = False) -> int:
        """Ranks share a decision if it cannot differ between them, or if no collective depends on it."""
        if option_count == 1:
            return 0
        self._visit_counts[node.id] += 1
        is_uniform = not is_irrelevant and self.analysis.has_uniform_selector(node)
        if is_uniform:
            self.path.uniform_names[node.name] = self.analysis.has_random_selector(node)
        owner = NONE if is_uniform or is_irrelevant else self.rank.rank
        return self.path.choose_option((owner, node.name, self._visit_counts[node.id]), option_count)


class ClusterPathExplorer:
    """Yields each trace with a description of its branches. With `has_one_model`, all ranks are equal."""

    def __init__(self, ranks: Sequence[RankProgram], has_one_model: bool) -> None:
        self.ranks, self.has_one_model = ranks, has_one_model
        self.skipped: list[Skipped] = []

    def __iter__(self) -> Iterator[tuple[ClusterTrace, list[str]]]:
        analyses = [_BranchAnalysis(rank.runtime.graph, len(self.ranks)) for rank in self.ranks]
        prefix: list[int] | None = []
        path_count, step_count, uniform_names = 0, 0, {}
        while prefix is not None and path_count < MAX_PATHS and step_count < MAX_TOTAL_STEPS:
            path = _Path(prefix)
            drivers = [_PathDriver(*pair, path) for pair in zip(self.ranks, analyses, strict=True)]
            trace = run_cluster(self.ranks, drivers)
            yield trace, sorted(path.descriptions)
            if not trace.is_complete:
                self.skipped.append(
                    Skipped(ORDERING_CHECK, "Tasks after the hang or fault were not checked.")
                )
                return
            path_count, step_count, prefix = (
                path_count + 1,
                step_count + len(trace.steps),
                path.compute_next_prefix(),
            )
            uniform_names |= path.uniform_names
        if prefix is not None:
            reason = (
                f"The collectives depend on too many branches: only {path_count:,} combinations were checked."
            )
            self.skipped.append(Skipped(ORDERING_CHECK, reason))
        if names := [
            name for name, is_random in uniform_names.items() if is_random or not self.has_one_model
        ]:
            cause = "generate their own random numbers" if self.has_one_model else "have different models"
            reason = (
                f"The ranks {cause}, so it is not proved that they take the same branch at {names[0]!r}, "
                "which decides their collectives."
            )
            self.skipped.append(Skipped(ORDERING_CHECK, reason))
