"""Lowers the host program of waits, launches and sends to stream tasks."""

from collections.abc import Iterator

from ...data.chips.profiles import Chip
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.tables.base import NONE
from ...data.tables.graph import Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.program import TaskKind
from ...data.tables.sync import Event, Issue
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..common.dependencies import list_task_nodes
from .builder import TaskDefBuilder
from .contexts import ContextBuilder, estimate_context_count
from .pool_calls import PoolCallEmitter

# Legalization adds labels, so this is well below the limit of 65,535 ids.
CONTEXTS_PER_TASK = 50_000

_SIGNAL_TASKS: dict[tuple[str, str], tuple[TaskKind, ...]] = {
    ("event", "send"): ("record",),
    ("event", "wait"): ("wait", "reset"),
    ("notify", "send"): ("notify_record",),
    ("notify", "wait"): ("notify_wait",),
    ("host", "send"): ("host_record",),
    ("host", "wait"): ("host_wait",),
}


def _requires_contexts(node: Node) -> bool:
    if not (node.hints or node.subgraphs):
        return False
    hints = node.scheduling_hints
    has_cache_operations = bool(hints.prefetch or hints.invalidate or hints.write_back)
    return has_cache_operations or hints.mixed_context or get_pseudo_op(node.op).is_thread_scope


def _requires_stream_task(graph: HostGraph, node: Node) -> bool:
    if node.engine == "aicore" and not (node.hints or node.subgraphs):
        return False
    if any(map(graph.get_collective, graph.iterate_nested_nodes(node))):
        return True
    is_super_kernel = get_pseudo_op(node.op).is_super_kernel
    return is_super_kernel or node.engine == "host_cpu" or node.scheduling_hints.blocking


class StreamLowering:
    def __init__(self, builder: TaskDefBuilder, job: Job, chip: Chip) -> None:
        self.builder, self.graph, self.chip = builder, builder.graph, chip
        self.host_driven = job.executor == "dynamic"
        # With dynamic shapes the host launches every node and follows every jump, so no args are prebuilt.
        self.has_dynamic_shapes = self.graph.tables.plan_kind is PlanKind.DYNAMIC_SHAPES
        self.merges_launches = job.schedule == "ffts" and not self.has_dynamic_shapes
        self.signal_kind = "host" if self.host_driven else job.event

    def lower_program(self) -> None:
        builder, tables = self.builder, self.graph.tables
        program, events = list(self._group_launches(tables.read_rows(Issue))), tables.read_rows(Event)
        launches = [(issue.stream, nodes) for issue, nodes in program if nodes]
        pool_calls = PoolCallEmitter(builder, launches) if self.host_driven else None
        active_streams = {stream for stream, _ in launches}
        for issue, nodes in program:
            if nodes:
                if pool_calls:
                    pool_calls.emit_allocations(issue.stream, nodes[0].id)
                builder.starting_nodes = tuple([node.id for node in nodes])
                self._lower_launch(issue.stream, nodes)
                if pool_calls:
                    pool_calls.emit_frees(issue.stream, nodes[0].id)
            for index in issue.events:
                event = events[index]
                # A stream with no launch is never forked, so its signal would be unordered.
                if event.block != "clean" or event.src_stream in active_streams or self.host_driven:
                    for kind in _SIGNAL_TASKS[self.signal_kind, issue.op]:
                        builder.add_task(
                            issue.stream, kind, issue.node, event=event.handle, phase=issue.phase
                        )

    def _group_launches(self, program: list[Issue]) -> Iterator[tuple[Issue, list[Node]]]:
        """Yield each issue with its nodes. The ffts schedule merges consecutive launches on one stream."""
        group: tuple[Issue, list[Node]] | None = None
        group_size = 0
        for issue in program:
            nodes = [self.graph.nodes[issue.node]] if issue.op == "launch" else []
            can_merge = (
                self.merges_launches and bool(nodes) and not _requires_stream_task(self.graph, nodes[0])
            )
            size = estimate_context_count(self.builder, nodes[0]) if can_merge else 0
            has_capacity = group_size + size <= CONTEXTS_PER_TASK
            if group and not (can_merge and has_capacity and group[0].stream == issue.stream):
                yield group
                group = None
            if not can_merge:
                yield issue, nodes
            elif group:
                group[1].extend(nodes)
                group_size += size
            else:
                group, group_size = (issue, nodes), size
        if group:
            yield group

    def _lower_launch(self, stream: int, nodes: list[Node]) -> None:
        node = nodes[0]
        if node.kernel == NONE and not node.subgraphs:  # a vendor kernel
            self.builder.add_task(stream, "described", node.id)
            return
        supports_contexts = self.chip.ffts_plus and not _requires_stream_task(self.graph, node)
        requires_contexts = _requires_contexts(node)
        if requires_contexts and not supports_contexts:
            raise InvalidInputError(
                ErrorCode.NEEDS_FFTS_PLUS,
                f"Node {node.name!r} has auto threads, cache operations or a mixed context, which require an "
                "FFTS+ task. Remove them, or use a chip such as Ascend910B3 and a non-blocking node.",
            )
        prefers_contexts = node.engine in ("ffts", "hccl") or (node.core == "mix" and not self.host_driven)
        uses_contexts = supports_contexts and (requires_contexts or self.merges_launches or prefers_contexts)
        if uses_contexts and not self.has_dynamic_shapes:
            task = self.builder.add_task(stream, "ffts", node.id if len(nodes) == 1 else NONE)
            ContextBuilder(self.builder, task).build_contexts(nodes)
        else:
            self._lower_node(stream, node, self.host_driven or self.has_dynamic_shapes)

    def _lower_node(self, stream: int, node: Node, host_launch: bool) -> None:
        builder, hints, pseudo_op = self.builder, node.scheduling_hints, get_pseudo_op(node.op)
        event = next(builder.signal_ids) if hints.blocking else NONE
        if pseudo_op.is_loop:
            self._lower_loop(stream, node)
        elif pseudo_op.is_branch:
            self._lower_branches(stream, node)
        elif pseudo_op.is_super_kernel:
            members = list_task_nodes(self.graph, node.subgraphs[0])
            kernels = tuple(request for member in members for request in self._add_kernel_requests(member))
            builder.add_task(stream, "kernel", node.id, kernels=kernels)
        elif self.graph.get_collective(node):
            builder.add_task(stream, "hccl", node.id, kernels=(builder.add_args_request([node]),))
        elif node.engine in ("rts", "hccl") and not self.has_dynamic_shapes:
            builder.add_task(stream, "memcpy", node.id, kernels=(builder.add_args_request([node]),))
        elif host_launch:
            builder.add_task(stream, "launch", node.id, event=event)
        elif node.engine == "aicore":
            for request in self._add_kernel_requests(node):
                builder.add_task(stream, "kernel", node.id, kernels=(request,))
        else:
            request = builder.add_args_request([node], event=event)
            builder.add_task(stream, "aicpu", node.id, kernels=(request,))
        if hints.blocking:
            builder.add_task(stream, "wait", node.id, event=event, timeout_ms=hints.timeout_ms or NONE)
            builder.add_task(stream, "reset", node.id, event=event)

    def _add_kernel_requests(self, node: Node) -> list[int]:
        roles = ("clean", "main") if self.builder.needs_memset([node]) else ("main",)
        return [self.builder.add_args_request([node], role) for role in roles]

    def _lower_subgraph(self, stream: int, subgraph: int) -> None:
        for node in list_task_nodes(self.graph, subgraph):
            self._lower_node(stream, node, host_launch=self.has_dynamic_shapes)

    def _add_control_task(self, stream: int, kind: TaskKind, node: Node, *labels: int) -> None:
        has_args = kind == "switch" and not self.has_dynamic_shapes
        kernels = (self.builder.add_args_request([node]),) if has_args else ()
        self.builder.add_task(stream, kind, node.id, kernels=kernels, labels=labels)

    def _lower_branches(self, stream: int, node: Node) -> None:
        *branch_labels, end_label = (next(self.builder.label_ids) for _ in range(len(node.subgraphs) + 1))
        self._add_control_task(stream, "switch", node, *branch_labels)
        for label, branch in zip(branch_labels, node.subgraphs, strict=True):
            self._add_control_task(stream, "label", node, label)
            self._lower_subgraph(stream, branch)
            self._add_control_task(stream, "goto", node, end_label)
        self._add_control_task(stream, "label", node, end_label)

    def _lower_loop(self, stream: int, node: Node) -> None:
        initializer, condition, body, update = node.subgraphs
        head_label, body_label, end_label = (next(self.builder.label_ids) for _ in range(3))
        self._lower_subgraph(stream, initializer)
        self._add_control_task(stream, "label", node, head_label)
        self._lower_subgraph(stream, condition)
        self._add_control_task(stream, "switch", node, body_label, end_label)
        self._add_control_task(stream, "label", node, body_label)
        self._lower_subgraph(stream, body)
        self._lower_subgraph(stream, update)
        self._add_control_task(stream, "goto", node, head_label)
        self._add_control_task(stream, "label", node, end_label)
