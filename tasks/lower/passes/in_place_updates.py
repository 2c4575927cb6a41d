"""Lets a kernel update a cache in the buffer that already holds it."""

from ..ir import Graph, Value, create_copy_node, map_consumers
from ..pass_manager import PassContext


def assign_in_place_updates(root: Graph, context: PassContext) -> None:
    """Make an output share the buffer of the input that its op declares in `updated_inputs`.

    1. The node is an AI Core kernel of the root graph, with no scheduling hints. All shapes of the model are
       static, because with dynamic shapes the host allocates each output separately.
    2. The input is a model input, or the result of such a node. So it is no constant, view or slice.
    3. Nothing else reads the input, and the model does not return it. So no order needs to be added.
    4. If rule 2 or 3 does not hold, the input is copied, and the copy is updated.
    5. If the output is larger, the buffer has its size, and the input is at the start of the buffer.
    """
    if context.dynamic_shapes or not any(node.op.updated_inputs for node in root.nodes):
        return
    consumers, writable_values, nodes = map_consumers(root), set(root.inputs), []
    for node in root.nodes:
        if node.engine == "aicore" and not (node.is_pinned or node.subgraphs):
            for port, output_port in node.list_updated_ports():
                cache = node.inputs[port]
                if cache not in writable_values or consumers[cache] != [node]:  # rule 4
                    node.inputs[port] = Value(f"{cache.name}/copy", cache.shape, cache.dtype)
                    nodes.append(create_copy_node(node.name, cache, node.inputs[port], list(node.sources)))
                    nodes[-1].engine = "rts"
                node.outputs[output_port].base = node.inputs[port]
            writable_values.update(node.kernel_outputs)
        nodes.append(node)
    root.nodes = nodes
