"""Finds the collectives of one rank's model, and binds them to their communicators."""

import json

from ....data.chips.profiles import Chip
from ....data.chips.topologies import resolve_topology
from ....data.layouts.collectives import WORLD_GROUP, Communicator
from ....data.options.job import Job
from ....data.tables.source import SourceNode
from ....simulator.ops.base import UnsupportedOpError
from ....simulator.ops.hccl.definition import CollectiveOp
from ....simulator.ops.registry import find_op
from ..ir import Node
from .huawei_ops import resolve_op_name

_BUFFERS_PER_COMMUNICATOR = 2


def create_world_communicator(job: Job, chip: Chip) -> Communicator | None:
    """Return the communicator of all ranks, or None if `job` runs on one device."""
    if job.rank_size is None:
        return None
    topology, expansion_mode = resolve_topology(chip.family, job.topology, job.hccl_op_expansion_mode)
    buffer_bytes = _BUFFERS_PER_COMMUNICATOR * job.hccl_buffsize << 20
    return Communicator(WORLD_GROUP, tuple(range(job.rank_size)), topology.name, expansion_mode, buffer_bytes)


def find_communicating_nodes(nodes: list[SourceNode]) -> set[int]:
    """Return the ids of the collectives, and of the nodes that have one in a subgraph."""
    ops = {
        name
        for name in {node.op for node in nodes}
        if isinstance(find_op(resolve_op_name(name)), CollectiveOp)
    }
    node_ids, graph_ids = set(), set()
    for node in nodes:  # a subgraph's nodes precede the node that owns it
        attributes = json.loads(node.attributes).values() if '"graph"' in node.attributes else ()
        subgraphs = {attribute.get("graph") for attribute in attributes if isinstance(attribute, dict)}
        if node.op in ops or not graph_ids.isdisjoint(subgraphs):
            node_ids.add(node.id)
            graph_ids.add(node.graph)
    return node_ids


def bind_collective(node: Node, world: Communicator) -> None:
    """Pin `node` if it is a collective: its peers wait for it even if nothing reads its result."""
    if isinstance(node.op, CollectiveOp):
        if node.has_dynamic_shape:
            raise UnsupportedOpError(
                "a collective requires static shapes; set them with --input_shape or --dim"
            )
        node.attrs, node.is_pinned = node.op.bind_attributes(node.attrs, world), True
