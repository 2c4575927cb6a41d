"""Fuses the TransData before and after a matrix product into its kernel."""

from ....data.graph.hints import NO_HINTS
from ....data.tensors.formats import ND
from ....simulator.ops.cost.kernels import NO_TASK_ATTRIBUTE
from ..fusion_switches import Fusion
from ..ir import Graph, Node, map_consumers
from ..pass_manager import PassContext
from ..quantization import is_matrix_product


def _list_fusable_conversions(graph: Graph) -> list[Node]:
    """Return the format conversions that have a task, and neither hints nor control edges."""
    control_sources = {source for node in graph.nodes for source in node.control_inputs}
    return [
        node
        for node in graph.nodes
        if node.op.converts_format
        and node.hints is NO_HINTS
        and NO_TASK_ATTRIBUTE not in node.attrs
        and not (node.control_inputs or node in control_sources)
    ]


def _is_plain_product(node: Node) -> bool:
    if node.op.unit != "cube" or not is_matrix_product(node) or node.fused_steps:
        return False
    return node.is_fusable and not node.has_dynamic_shape and node.inputs[0].dtype == "float16"


def fuse_format_conversions(root: Graph, context: PassContext) -> None:
    """Make a matrix product read or write ND, on a chip that converts formats as it loads and stores.

    1. The chip has a FixPipe, and its cube otherwise works on FRACTAL_NZ.
    2. The product is static and in float16, and has no fused step. A conversion that is elided, or that
       has hints or control edges, stays as it is.
    3. It takes over the conversion of its first input, if it is the only consumer of that conversion.
    4. It takes over the conversion of its result, if that is the only consumer of the result.
    5. --fusion_switch_file disables it together with the other fusions of matrix products.
    """
    if not context.chip.has_fixpipe or context.chip.cube_reads_nd:  # rule 1
        return
    if Fusion.MATMUL_ELEMENTWISE in context.disabled_fusions:  # rule 5
        return
    consumers = map_consumers(root)
    for graph in root.iterate_graphs():
        conversions, fused_nodes = _list_fusable_conversions(graph), set[Node]()
        packs = {node.outputs[0]: node for node in conversions if node.inputs[0].format == ND}
        unpacks = {node.inputs[0]: node for node in conversions if node.outputs[0].format == ND}
        for node in filter(_is_plain_product, graph.nodes):  # rule 2
            if (pack := packs.get(node.inputs[0])) and len(consumers[node.inputs[0]]) == 1:  # rule 3
                node.inputs[0] = pack.inputs[0]
                fused_nodes.add(pack)
            if (unpack := unpacks.get(node.outputs[0])) and len(consumers[node.outputs[0]]) == 1:  # rule 4
                node.outputs = unpack.outputs
                fused_nodes.add(unpack)
        graph.nodes = [node for node in graph.nodes if node not in fused_nodes]
