"""The blocks that the host's pools gave to the buffers of a run."""

from ...data.layouts.addresses import ARENA_BASE, BUFFER_ALIGNMENT
from ...data.tables.base import NONE
from ...data.tables.results import Allocation
from ...data.tensors.formats import round_up
from ...simulator.host.program import Program
from ...simulator.timing.timeline import Timeline


def list_allocations(program: Program, timeline: Timeline) -> list[Allocation]:
    """Return each block with the first and the last access of the device to it."""
    starts, ends = timeline.times.starts, timeline.times.ends
    lifetimes: dict[int, list] = {}  # by buffer instance: the last four fields of `Allocation`
    for index, step in enumerate(timeline.trace.steps):
        if not step.work:
            continue
        node = timeline.diagnosis.get_node(step.location) if step.entry >= 0 else None
        node_id = node.id if node else NONE
        for slot in filter(program.slot_buffers.__contains__, step.work.slots):
            instance = program.slot_buffers[slot]
            lifetime = lifetimes.setdefault(instance, [starts[index], ends[index], node_id, node_id])
            if starts[index] < lifetime[0]:
                lifetime[0], lifetime[2] = starts[index], node_id
            if node and ends[index] >= lifetime[1]:
                lifetime[1], lifetime[3] = ends[index], node_id
    return [
        Allocation(
            program.declared_buffers.get(instance, instance),
            program.bases[instance] - ARENA_BASE,
            round_up(program.sizes[instance], BUFFER_ALIGNMENT),
            *lifetime,
        )
        for instance, lifetime in lifetimes.items()
        if program.bases[instance] >= ARENA_BASE and program.sizes[instance] > 0
    ]
