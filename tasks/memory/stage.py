"""Assigns every tensor and workspace an offset that is safe under every legal execution order."""

from itertools import accumulate

from ...data.layouts.addresses import BUFFER_ALIGNMENT
from ...data.tables.base import NONE
from ...data.tables.graph import ROOT, Buffer
from ...data.tables.program import Arena, TaskDraft
from ...data.tensors.formats import round_up
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..stage import StageContext
from .allocator import allocate
from .lifetimes import StepGraph, assign_slots


def assign_sequential_offsets(sizes: dict[int, int]) -> dict[int, int]:
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def assign_shared_offsets(steps: StepGraph, sizes: dict[int, int]) -> dict[int, int]:
    """Return an offset for each buffer in `sizes`, reusing memory where `steps` allows it."""
    slots = assign_slots(steps, {buffer: size for buffer, size in sizes.items() if buffer in steps.users})
    lower, upper, size = ([getattr(slot, name) for slot in slots] for name in ("lower", "upper", "size"))
    offsets = dict.fromkeys(sizes, 0)
    for slot, offset in zip(slots, map(int, allocate(lower, upper, size)), strict=True):
        for buffer in slot.buffers:
            offsets[buffer] = offset
    return offsets


def _compute_peak_live_bytes(graph: HostGraph, sizes: dict[int, int]) -> int:
    """In node order, a buffer is live from its producer to its last consumer. Inputs are always live."""
    nodes = graph.members[ROOT]
    if len(nodes) < len(graph.nodes):
        nodes = [node for root in nodes for node in graph.iterate_nested_nodes(root)]
    buffers = graph.tables.read_rows(Buffer)
    first_uses, last_uses = [NONE] * len(buffers), [NONE] * len(buffers)
    for index, node in enumerate(nodes):
        reads, writes = graph.list_accessed_buffers(node)
        if (pseudo_op := get_pseudo_op(node.op)).is_model_input or pseudo_op.is_model_output:
            writes = [graph.tensors[tensor].buffer for tensor in node.inputs + node.outputs]
        for buffer in reads + writes:
            last_uses[buffer] = index
            if first_uses[buffer] == NONE:
                first_uses[buffer] = index
    deltas = [0] * (len(nodes) + 1)
    for buffer, size in sizes.items():
        if first_uses[buffer] != NONE:
            is_input = buffers[buffer].space == "input"
            deltas[0 if is_input else first_uses[buffer]] += size
            deltas[-1 if is_input else last_uses[buffer] + 1] -= size
    return max(accumulate(deltas))


def run(context: StageContext) -> None:
    graph, job, buffers = HostGraph(context.tables), context.job, context.tables.read_rows(Buffer)
    weight_sizes, sizes = {}, {}
    for buffer in buffers:
        space_sizes = weight_sizes if buffer.space == "weight" else sizes
        space_sizes[buffer.id] = round_up(buffer.size, BUFFER_ALIGNMENT)
    is_pooled = job.executor == "dynamic"
    if is_pooled:
        offsets = {}
    elif job.disable_reuse_memory:
        offsets = assign_sequential_offsets(sizes)
    else:
        offsets = assign_shared_offsets(StepGraph(graph, context.tables.read_rows(TaskDraft)), sizes)
    arena_size = max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
    offsets |= assign_sequential_offsets(weight_sizes)
    rows = [
        Buffer(buffer, name, space, size, offsets.get(buffer, offset), gear)
        for buffer, name, space, size, offset, gear in buffers
    ]
    context.out.write_rows(Buffer, rows, share=True)
    arena = Arena(arena_size, _compute_peak_live_bytes(graph, sizes), sum(weight_sizes.values()), is_pooled)
    context.out.write_rows(Arena, [arena])
