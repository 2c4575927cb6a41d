"""The input and output types of the stream policies. A node is its index in the root graph."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...data.graph.hints import NO_HINTS
from ...data.tables.base import NONE
from ...data.tables.graph import ROOT, Edge, Node
from ..common.ordering import sort_topologically

MAIN_STREAM = 0

type SyncEdge = tuple[int, int]
"""The node that sends an event, and the node that waits for it."""


class RootGraph:
    def __init__(self, nodes: Iterable[Node], edges: Iterable[Edge]) -> None:
        self.nodes = [node for node in nodes if node.graph == ROOT]
        self.node_indices = indices = {node.id: index for index, node in enumerate(self.nodes)}
        self.hints = [node.scheduling_hints if node.hints else NO_HINTS for node in self.nodes]
        self.has_task = [node.engine != "local" or bool(node.subgraphs) for node in self.nodes]
        self.predecessors: list[list[int]] = [[] for _ in self.nodes]
        self.successors: list[list[int]] = [[] for _ in self.nodes]
        pairs = dict.fromkeys(
            [(indices[edge.src], indices[edge.dst]) for edge in edges if edge.graph == ROOT]
        )
        for source, target in pairs:
            self.predecessors[target].append(source)
            self.successors[source].append(target)

    def __len__(self) -> int:
        return len(self.nodes)

    def format_name(self, node: int) -> str:
        return repr(self.nodes[node].name)

    def is_data(self, node: int) -> bool:
        """Return whether `node` is an input, a variable or a constant."""
        return not self.has_task[node] and not self.predecessors[node]

    def list_stream_labels(self) -> list[str | None]:
        """Return each node's stream label. A user label takes precedence, and never equals a plain label."""
        return [
            f"user label {hints.user_stream_label}"
            if hints.user_stream_label
            else f"label {hints.stream_label}"
            if hints.stream_label
            else None
            for hints in self.hints
        ]


class StreamAssignment(NamedTuple):
    streams: list[int]  # by node
    reasons: list[str]  # by stream


class StreamPlan(NamedTuple):
    streams: list[int]  # by node
    reasons: list[str]  # by stream
    order: Sequence[int]  # the nodes in host issue order
    sync_edges: list[SyncEdge]  # by event id
    split_from: tuple[int, ...] = ()  # for the last streams, the logical stream that each continues

    def list_stream_nodes(self) -> list[list[int]]:
        """Return each stream's nodes, in issue order."""
        stream_nodes: list[list[int]] = [[] for _ in self.reasons]
        for node in self.order:
            if self.streams[node] != NONE:
                stream_nodes[self.streams[node]].append(node)
        return stream_nodes

    def list_sync_predecessors(self) -> list[list[int]]:
        """Return, for each node, the previous node on its stream and the senders of its events."""
        predecessors: list[list[int]] = [[] for _ in self.streams]
        for nodes in self.list_stream_nodes():
            for previous_node, node in pairwise(nodes):
                predecessors[node].append(previous_node)
        for sender, receiver in self.sync_edges:
            predecessors[receiver].append(sender)
        return predecessors

    def group_events(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """Return, by node, the events that it sends and the events that it waits for."""
        sends: dict[int, list[int]] = {}
        waits: dict[int, list[int]] = {}
        for event, (sender, receiver) in enumerate(self.sync_edges):
            sends.setdefault(sender, []).append(event)
            waits.setdefault(receiver, []).append(event)
        return sends, waits


def sort_for_issue(graph: RootGraph, plan: StreamPlan) -> StreamPlan:
    """Return `plan` with the valid issue order that is nearest to node order, or raise CycleError."""
    pairs = zip(plan.list_sync_predecessors(), graph.predecessors, strict=True)
    return plan._replace(order=sort_topologically([sync + data for sync, data in pairs]))


def plan_single_stream(graph: RootGraph, reason: str) -> StreamPlan:
    return StreamPlan([MAIN_STREAM] * len(graph), [reason], range(len(graph)), [])


def remove_empty_streams(streams: Sequence[int], reasons: Sequence[str]) -> StreamAssignment:
    """Renumber the used streams from 0. The main stream always exists."""
    used_streams = sorted(set(streams) - {NONE})
    new_ids = {NONE: NONE} | {stream: new_id for new_id, stream in enumerate(used_streams)}
    used_reasons = [reasons[stream] for stream in used_streams]
    return StreamAssignment([new_ids[stream] for stream in streams], used_reasons or ["main"])
