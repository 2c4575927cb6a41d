"""Keeps the collectives of one rank in the model's order, so that no schedule makes the ranks disagree."""

from ....data.errors import ErrorCode, InvalidInputError
from ....simulator.ops.hccl.definition import get_communicator
from ..ir import Graph, Node
from ..pass_manager import PassContext


def _list_order_keys(node: Node) -> list[object]:
    """Return the keys that `node` shares with the nodes that it must stay in order with."""
    members = [node, *(inner for subgraph in node.subgraphs for inner in subgraph.list_all_nodes())]
    communicators = [communicator for member in members if (communicator := get_communicator(member.attrs))]
    if not communicators or node.hints.stream is not None:  # rule 3
        return []
    return [*communicators, (node.hints.stream_label, node.hints.user_stream_label)]  # rules 1 and 2


def order_collectives(root: Graph, context: PassContext) -> None:
    """Add control edges between the collectives of a cluster's model, and nodes that contain one.

    1. A collective follows the previous one of its communicator.
    2. It also follows the previous one that has the same stream labels, which by default are none.
    3. A node with an explicit stream gets no edge, because its events are explicit too.
    4. A rank of a cluster must have static shapes.
    """
    if context.job.rank_size is None:
        return
    if context.dynamic_shapes:  # rule 4
        name, reason = context.dynamic_shapes[0]
        raise InvalidInputError(
            ErrorCode.NEEDS_FIXED_SHAPES,
            f"The models of a cluster must have static shapes, but {name!r} has a dynamic one ({reason}). "
            "Set the inputs' dimensions with --input_shape or --dim NAME=SIZE, and replace any node whose "
            "output shape depends on data.",
        )
    last_nodes: dict[object, Node] = {}
    for node in root.nodes:  # a subgraph with a collective runs in order, on one stream
        keys = _list_order_keys(node)
        earlier_nodes = (last_nodes[key] for key in keys if key in last_nodes)
        node.control_inputs = list(dict.fromkeys((*node.control_inputs, *earlier_nodes)))
        last_nodes.update(dict.fromkeys(keys, node))
