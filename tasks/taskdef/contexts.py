"""Generates the context drafts of one FFTS+ task and the edges between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...data.errors import ErrorCode, InvalidInputError
from ...data.layouts.ffts import MAX_PREFETCHES, ContextType
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.graph import Node
from ...data.tables.program import ContextDraft, ContextEdge, Role
from ...data.tables.source import ThreadScope
from ...simulator.ops.pseudo import get_pseudo_op
from ..common.dependencies import list_task_nodes
from ..link.legalization import EdgeKind
from .builder import TaskDefBuilder

_CORE_TYPES = {"cube": ContextType.AICORE, "vector": ContextType.AIV, "mix": ContextType.MIX_AIC}
_MIXED_TYPES = _CORE_TYPES | {"cube": ContextType.MIX_AIC, "vector": ContextType.MIX_AIV}
_MAX_CONTEXTS_PER_NODE = 8  # excluding those per subgraph and per output
_EDGES_PER_LABEL = 12


def estimate_context_count(builder: TaskDefBuilder, node: Node) -> int:
    """Return an upper bound on the contexts of `node`, including the spill labels of its edges."""
    total = 0
    for member in builder.graph.iterate_nested_nodes(node) if node.subgraphs else (node,):
        if member.hints or member.subgraphs or member.engine == "hccl":
            total += _MAX_CONTEXTS_PER_NODE + 2 * len(member.subgraphs + member.outputs)
        else:
            total += 2 if builder.graph.tilings[member.id].clear_atomic else 1
        total += len(builder.predecessors[member.id]) // _EDGES_PER_LABEL
    return total


class _Span(NamedTuple):
    """The first and the last context of a node."""

    entry: int
    exit: int


class ContextBuilder:
    def __init__(self, builder: TaskDefBuilder, task: int) -> None:
        self.builder, self.graph, self.task = builder, builder.graph, task
        self.first_row = len(builder.contexts)
        self.root_node = NONE
        self.lane_fields: dict[str, int] = {}  # for every context of the current auto-thread lane
        self._requests: dict[tuple[int, Role], int] = {}

    def build_contexts(self, nodes: list[Node]) -> None:
        self._lower_graph([[node] for node in nodes], is_root=True)

    def _add_context(self, context_type: ContextType, purpose: str, node: Node, **fields: Any) -> int:
        index, fields = len(self.builder.contexts) - self.first_row, self.lane_fields | fields
        self.builder.contexts.append(
            ContextDraft(self.task, index, context_type.name, purpose, self.root_node, node.id, **fields)
        )
        return index

    def _add_label(self, purpose: str, node: Node, *sources: int, **fields: Any) -> int:
        label = self._add_context(ContextType.LABEL, purpose, node, **fields)
        for source in sources:
            self._add_edge(source, label)
        return label

    def _add_edge(self, source: int, target: int, kind: EdgeKind = EdgeKind.PLAIN) -> None:
        self.builder.edges.append(ContextEdge(self.task, source, target, kind.value))

    def _lower_graph(
        self, ops: list[list[Node]], start: int | None = None, is_root: bool = False
    ) -> list[int]:
        """Return the contexts with no successor. Each of `ops` is the slices of one op, or a single node."""
        spans: dict[int, _Span] = {}
        sinks = {} if start is None else {start: None}
        for slices in ops:
            node = slices[0]
            if is_root:
                self.root_node = node.id
            span = spans[node.id] = self._lower_op(slices)
            sources = [spans[source].exit for source in self.builder.predecessors[node.id] if source in spans]
            for source in sources or ([] if start is None else [start]):
                self._add_edge(source, span.entry)
                sinks.pop(source, None)
            sinks[span.exit] = None
        for slices in ops:
            if slices[0].hints:
                if is_root:
                    self.root_node = slices[0].id
                sinks |= dict.fromkeys(self._add_cache_operations(slices, spans))
        return list(sinks)

    def _lower_subgraph(self, subgraph: int, start: int) -> list[int]:
        return self._lower_graph([[node] for node in list_task_nodes(self.graph, subgraph)], start)

    def _lower_op(self, slices: list[Node]) -> _Span:
        node = slices[0]
        if node.subgraphs:
            pseudo_op = get_pseudo_op(node.op)
            if pseudo_op.is_loop:
                return self._lower_loop(node)
            if pseudo_op.is_branch:
                return self._lower_branches(node)
            if pseudo_op.is_thread_scope:
                return self._lower_thread_scope(node)
        if node.engine == "hccl":
            return self._lower_collective(node)
        if node.engine == "rts":
            copy = self._add_context(ContextType.SDMA, "copy", node, tensors=node.inputs + node.outputs)
            return _Span(copy, copy)
        return self._lower_kernel(slices)

    def _get_args_request(self, slices: Sequence[Node], role: Role) -> int:
        """All lanes of an op share one block of args."""
        key = (slices[0].id, role)
        if key not in self._requests:
            self._requests[key] = self.builder.add_args_request(slices, role)
        return self._requests[key]

    def _lower_kernel(self, slices: list[Node]) -> _Span:
        node, memset = slices[0], None
        if self.builder.needs_memset(slices):
            args = self._get_args_request(slices, "clean")
            memset = self._add_context(ContextType.AIV, "memset", node, args=args)
        context_types = _MIXED_TYPES if node.scheduling_hints.mixed_context else _CORE_TYPES
        context_type = context_types.get(node.core, ContextType.AICPU)
        kernel = self._add_context(context_type, "kernel", node, args=self._get_args_request(slices, "main"))
        if memset is None:
            return _Span(kernel, kernel)
        self._add_edge(memset, kernel)
        return _Span(memset, kernel)

    def _lower_collective(self, node: Node) -> _Span:
        """The single rank copies to itself, waits for its own notify, and writes a completion flag."""
        begin, notify = self._add_label("collective begins", node), next(self.builder.signal_ids)
        copy = self._add_context(ContextType.SDMA, "copy", node, tensors=node.inputs + node.outputs)
        record = self._add_context(ContextType.NOTIFY_RECORD, "data sent", node, notify=notify)
        wait = self._add_context(ContextType.NOTIFY_WAIT, "data arrived", node, notify=notify)
        flag = self._add_context(ContextType.WRITE_VALUE, "done flag", node)
        for source, target in ((begin, copy), (copy, record), (begin, wait), (wait, flag)):
            self._add_edge(source, target)
        return _Span(begin, self._add_label("collective ends", node, record, flag))

    def _lower_branches(self, node: Node) -> _Span:
        begin = self._add_label("branch point", node)
        if get_pseudo_op(node.op).selects_by_index:
            switch = self._add_context(ContextType.CASE_SWITCH, "switch", node, tensors=node.inputs)
            default = self._add_context(ContextType.CASE_SWITCH, "default", node)
            self._add_edge(switch, default, EdgeKind.DEFAULT)
            exits = [*[(switch, EdgeKind.CASE)] * (len(node.subgraphs) - 1), (default, EdgeKind.CASE)]
        else:
            switch = self._add_context(ContextType.COND_SWITCH, "switch", node, tensors=node.inputs)
            exits = [(switch, EdgeKind.TRUE), (switch, EdgeKind.FALSE)]
        self._add_edge(begin, switch)
        gotos = []
        for (source, kind), branch in zip(exits, node.subgraphs, strict=True):
            label = self._add_label("branch", node)
            self._add_edge(source, label, kind)
            gotos.append(self._add_label("goto", node, *self._lower_subgraph(branch, label)))
        return _Span(begin, self._add_label("join", node, *gotos, or_join=True))

    def _lower_loop(self, node: Node) -> _Span:
        initializer, condition, body, update = node.subgraphs
        begin = self._add_label("loop begins", node)
        entry_goto = self._add_label("goto", node, *self._lower_subgraph(initializer, begin))
        head = self._add_label("loop head", node, entry_goto, or_join=True)
        condition_sinks = self._lower_subgraph(condition, head)
        switch = self._add_context(ContextType.COND_SWITCH, "switch", node, tensors=node.inputs)
        for source in condition_sinks:
            self._add_edge(source, switch)
        body_begin = self._add_label("loop body", node)
        body_end = self._add_label("next state", node, *self._lower_subgraph(body, body_begin))
        self._add_edge(self._add_label("goto", node, *self._lower_subgraph(update, body_end)), head)
        end = self._add_label("loop ends", node)
        self._add_edge(switch, body_begin, EdgeKind.TRUE)
        self._add_edge(switch, end, EdgeKind.FALSE)
        return _Span(begin, end)

    def _lower_thread_scope(self, node: Node) -> _Span:
        scope_name = node.scheduling_hints.thread_scope
        scope = next(row for row in self.graph.tables.read_rows(ThreadScope) if row.name == scope_name)
        members, window = list_task_nodes(self.graph, node.subgraphs[0]), min(scope.window, scope.slices)
        ops = [members[start : start + scope.slices] for start in range(0, len(members), scope.slices)]
        in_label, lane_ends = self._add_label("in label", node), []
        for lane in range(window):
            self.lane_fields = {"lane": lane, "slices": scope.slices, "window": window}
            lane_start = self._add_context(ContextType.AT_START, "slice begins", node)
            self._add_edge(in_label, lane_start)
            sinks = self._lower_graph(ops, lane_start)
            lane_ends.append(self._add_context(ContextType.AT_END, "slice ends", node))
            for source in sinks:
                self._add_edge(source, lane_ends[-1])
            self._add_edge(lane_ends[-1], lane_start, EdgeKind.REARM)
        self.lane_fields = {}
        out_label = self._add_label("out label", node, slices=scope.slices)
        for lane_end in lane_ends:
            self._add_edge(lane_end, out_label, EdgeKind.OUT)
        return _Span(in_label, out_label)

    def _add_cache_operations(self, slices: list[Node], spans: dict[int, _Span]) -> list[int]:
        """Return the write-backs and invalidations, which only the end of the task or lane waits for."""
        node, hints, sinks = slices[0], slices[0].scheduling_hints, []
        kernel = spans[node.id].exit

        def add_operation(context_type: ContextType, purpose: str, side: str, index: int) -> int | None:
            if node.engine != "aicore" or index >= len(getattr(node, side)):
                raise InvalidInputError(
                    ErrorCode.BAD_GRAPH_FILE,
                    f"Node {node.name!r} requests {purpose} {index}, but it is not an AI Core op with that "
                    f"many {side}. Correct the index.",
                )
            tensors = (getattr(node, side)[index], getattr(slices[-1], side)[index])
            is_scalar = not self.graph.tensors[tensors[0]].shape
            return None if is_scalar else self._add_context(context_type, purpose, node, tensors=tensors)

        for index in sorted(set(hints.prefetch))[:MAX_PREFETCHES]:
            if (prefetch := add_operation(ContextType.FLUSH_DATA, "prefetch", "inputs", index)) is not None:
                self._add_edge(prefetch, kernel, EdgeKind.PREFETCH)
        write_backs: dict[int, int] = {}
        for index in sorted(set(hints.write_back)):
            write_back = add_operation(ContextType.WRITEBACK_DATA, "write_back", "outputs", index)
            if write_back is not None:
                self._add_edge(kernel, write_back)
                write_backs[index] = write_back
                sinks.append(write_back)
        for index in sorted(set(hints.invalidate)):
            if not (sources := self._find_consumer_exits(slices, index, spans)):
                continue
            invalidation = add_operation(ContextType.INVALIDATE_DATA, "invalidate", "outputs", index)
            if invalidation is not None:
                for source in [*sources, write_backs[index]] if index in write_backs else sources:
                    self._add_edge(source, invalidation)
                sinks.append(invalidation)
        return sinks

    def _find_consumer_exits(self, slices: list[Node], index: int, spans: dict[int, _Span]) -> list[int]:
        """Return the last contexts that read output `index`; none if it is read outside the task or lane."""
        node = slices[0]
        if index >= len(node.outputs):
            return [spans[node.id].exit]
        readers = self.builder.readers[self.graph.tensors[node.outputs[index]].buffer]
        if len(slices) > 1:
            reader_nodes = (self.graph.nodes[reader] for reader in readers)
            readers = {
                reader.id for reader in reader_nodes if reader.graph != node.graph or not reader.thread
            }
        if readers <= spans.keys():
            return [spans[reader].exit for reader in sorted(readers)] or [spans[node.id].exit]
        if not self.lane_fields.get("lane"):
            message = f"Output {index} of {node.name!r} is read outside its FFTS+ task and not invalidated."
            self.builder.findings.append(Finding(ErrorCode.INVALIDATE_SKIPPED, "note", message, node.sources))
        return []
