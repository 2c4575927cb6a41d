"""Collects the rows that the stage writes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import count

from ...data.tables.base import NONE, Tables
from ...data.tables.findings import Finding
from ...data.tables.graph import Node
from ...data.tables.program import ArgsRequest, ContextDraft, ContextEdge, Role, TaskDraft, TaskKind
from ...data.tables.sync import Event, Phase
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..common.dependencies import compute_task_predecessors


class TaskDefBuilder:
    def __init__(self, tables: Tables) -> None:
        self.graph = HostGraph(tables)
        self.tasks: list[TaskDraft] = []
        self.requests: list[ArgsRequest] = []
        self.contexts: list[ContextDraft] = []
        self.edges: list[ContextEdge] = []
        self.findings: list[Finding] = []
        self.starting_nodes: tuple[int, ...] = ()  # the `starts` of the next task
        self.label_ids = count()
        # For blocking ops and collectives. They follow the handles of the event table.
        self.signal_ids = count(1 + max((event.handle for event in tables.read_rows(Event)), default=NONE))

    @cached_property
    def predecessors(self) -> list[tuple[int, ...]]:
        return compute_task_predecessors(self.graph)

    @cached_property
    def readers(self) -> defaultdict[int, set[int]]:
        """By buffer, the nodes that read it, including the model's output node."""
        readers = defaultdict(set)
        for node in self.graph.nodes:
            if node.engine != "local" or get_pseudo_op(node.op).is_model_output:
                for tensor in node.inputs:
                    readers[self.graph.tensors[tensor].buffer].add(node.id)
        return readers

    def add_task(
        self,
        stream: int,
        kind: TaskKind,
        node: int = NONE,
        *,
        kernels: tuple[int, ...] = (),
        event: int = NONE,
        timeout_ms: int = NONE,
        labels: tuple[int, ...] = (),
        buffer: int = NONE,
        phase: Phase = "model",
    ) -> int:
        task_id, starts, self.starting_nodes = len(self.tasks), self.starting_nodes, ()
        self.tasks.append(
            TaskDraft(task_id, stream, kind, node, starts, kernels, event, timeout_ms, labels, buffer, phase)
        )
        return task_id

    def add_args_request(self, nodes: Sequence[Node], role: Role = "main", event: int = NONE) -> int:
        request_id = len(self.requests)
        self.requests.append(ArgsRequest(request_id, tuple([node.id for node in nodes]), role, event))
        return request_id

    def needs_memset(self, nodes: Sequence[Node]) -> bool:
        return True in [self.graph.tilings[node.id].clear_atomic for node in nodes]
