"""Adds memory-reuse edges to each FFTS+ task, then legalizes, numbers and packs its contexts."""

from collections import defaultdict
from collections.abc import Iterator

from ...data.errors import DeviceFaultError, InvalidInputError
from ...data.layouts.addresses import ARGS_BASE
from ...data.layouts.ffts import CONTEXT_BYTES, MAX_PRELOAD, Sqe, get_address_offset, pack_context
from ...data.tables.base import NONE
from ...data.tables.graph import Buffer
from ...data.tables.program import Args, ContextDraft, ContextEdge, PackedContext, Relocation, Task, TaskDraft
from ...data.tensors.formats import round_up
from ...simulator.host.graph import HostGraph
from ..stage import StageContext
from .fields import ContextFiller
from .legalization import Edge, EdgeKind, legalize_task

_MAX_UINT16 = 0xFFFF
_EDGE_KINDS = {kind.value: kind for kind in EdgeKind}


def _find_reuse_edges(graph: HostGraph, drafts: list[ContextDraft]) -> Iterator[Edge]:
    """Order later writers of a tensor's bytes after its cache operations, which outlast its consumers."""
    operations = [
        draft for draft in drafts if draft.purpose in ("write_back", "invalidate") and draft.lane == NONE
    ]
    if not operations:
        return
    buffers = graph.tables.read_rows(Buffer)
    entries = {draft.root: draft.draft for draft in reversed(drafts)}
    for operation in operations:
        buffer = buffers[graph.tensors[operation.tensors[0]].buffer]
        for root, entry in entries.items() if buffer.offset != NONE else ():
            writes = (
                write
                for node in graph.iterate_nested_nodes(graph.nodes[root])
                for write in graph.list_accessed_buffers(node)[1]
            )
            if entry > entries[operation.root] and any(
                _are_overlapping(buffer, buffers[write]) for write in writes
            ):
                yield operation.draft, entry, EdgeKind.PLAIN


def _are_overlapping(first: Buffer, second: Buffer) -> bool:
    return first.id != second.id and -first.size < first.offset - second.offset < second.size


def _compute_priorities(graph: HostGraph, drafts: list[ContextDraft], edges: list[Edge]) -> dict[int, int]:
    """Return the longest path from each context to the end of the task, in microseconds."""
    remaining_us = [0.0] * len(drafts)
    for source, target, _ in sorted(edges, reverse=True):
        if source < target:
            draft = drafts[target]
            target_us = graph.tilings[draft.node].estimate_us if draft.purpose == "kernel" else 0
            remaining_us[source] = max(remaining_us[source], remaining_us[target] + target_us)
    return {index: min(int(time), _MAX_UINT16) for index, time in enumerate(remaining_us)}


class _Linker:
    def __init__(self, context: StageContext) -> None:
        tables = context.tables
        self.graph = HostGraph(tables)
        self.filler = ContextFiller(self.graph, context.chip)
        self.drafts: dict[int, list[ContextDraft]] = defaultdict(list)
        self.edges: dict[int, list[Edge]] = defaultdict(list)
        for draft in tables.read_rows(ContextDraft):
            self.drafts[draft.task].append(draft)
        for task, source, target, kind in tables.read_rows(ContextEdge):
            self.edges[task].append((source, target, _EDGE_KINDS[kind]))
        self.packed_contexts: list[PackedContext] = []
        self.relocations = list(tables.read_rows(Relocation))
        args = tables.read_rows(Args)
        args_end = args[-1].offset + len(args[-1].data) if args else 0
        self.context_base = ARGS_BASE + round_up(args_end, CONTEXT_BYTES)

    def link_task(self, task: TaskDraft) -> bytes:
        """Append the contexts and relocations of the FFTS+ `task`, and return its submission queue entry."""
        drafts = self.drafts[task.id]
        edges = [*self.edges[task.id], *_find_reuse_edges(self.graph, drafts)]
        filled = [self.filler.fill_context(draft) for draft in drafts]
        or_joins = [draft.draft for draft in drafts if draft.or_join]
        priorities = _compute_priorities(self.graph, drafts, edges)
        templates = [context for context, _ in filled]
        contexts, ids, ready_count = legalize_task(templates, edges, or_joins, priorities)
        nodes = [NONE] * len(contexts)
        for index, context_id in ids.items():
            nodes[context_id] = drafts[index].node
            for name, buffer in filled[index].buffers.items():
                offset = get_address_offset(filled[index].context.type, name)
                self.relocations.append(Relocation(NONE, offset, "buffer", buffer, task.id, context_id))
        address = self.context_base + CONTEXT_BYTES * len(self.packed_contexts)
        self.packed_contexts += (
            PackedContext(task.id, index, nodes[index], pack_context(context))
            for index, context in enumerate(contexts)
        )
        counts = (len(contexts), ready_count, min(ready_count, MAX_PRELOAD))
        return Sqe(
            *counts, address, stream_id=task.stream & _MAX_UINT16, task_id=task.id & _MAX_UINT16
        ).to_bytes()


def run(context: StageContext) -> None:
    linker, tasks = _Linker(context), []
    for draft in context.tables.read_rows(TaskDraft):
        try:
            sqe = linker.link_task(draft) if draft.kind == "ffts" else b""
        except DeviceFaultError as error:
            name = linker.graph.nodes[draft.starts[0]].name
            message = f"The FFTS+ task that starts at node {name!r} exceeds a hardware limit. {error}"
            raise InvalidInputError(error.code, f"{message} Make that part of the model smaller.") from error
        task_id, stream, kind, node, _, args, event, timeout_ms, labels, buffer, phase, _ = draft
        tasks.append(Task(task_id, stream, kind, node, args, event, timeout_ms, labels, buffer, sqe, phase))
    context.out.write_rows(Task, tasks, share=True)
    context.out.write_rows(PackedContext, linker.packed_contexts, share=True)
    if len(linker.relocations) > context.tables.count_rows(Relocation):
        context.out.write_rows(Relocation, linker.relocations, share=True)
