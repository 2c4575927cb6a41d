"""Moves a quantizer from the result of a concatenation to its parts."""

from dataclasses import replace

from ....data.tensors.formats import get_c0
from ..fusion_switches import Fusion
from ..ir import Graph, Node, Value, map_consumers
from ..pass_manager import PassContext
from ..quantization import read_quantization


def _has_whole_block_parts(node: Node, dtype: str) -> bool:
    if node.is_pinned or node.has_dynamic_shape or len(node.outputs[0].shape) != 4:
        return False
    has_aligned_parts = all(
        value.size and not value.is_constant and not value.shape[1] % get_c0(dtype) for value in node.inputs
    )
    return node.attrs["axis"] % 4 == 1 and has_aligned_parts


def _quantize_parts(concat: Node, quantizer: Node) -> list[Node]:
    """Return a copy of `quantizer` for each input of `concat`, which then joins their results."""
    result, nodes = quantizer.outputs[0], []
    for index, part in enumerate(concat.inputs):
        output = Value(f"{result.name}/part{index}", part.shape, result.dtype)
        node = replace(
            quantizer,
            name=f"{quantizer.name}/part{index}",
            attrs=dict(quantizer.attrs),
            inputs=[part, *quantizer.inputs[1:]],
            outputs=[output],
            sources=list(quantizer.sources),
            fused_steps=[],
        )
        nodes.append(node)
    concat.inputs, concat.outputs = [node.outputs[0] for node in nodes], [result]
    return nodes


def hoist_quantizers(root: Graph, context: PassContext) -> None:
    """Quantize the parts of a concatenation, as ATC's ConcatQuantFusionPass does.

    The kernels that produce the parts can then fuse the quantizers.

    1. The quantizer has constant scalar parameters, and is the only consumer of the concatenation.
    2. The concatenation joins the channels of static images, and each part consists of whole int8 blocks.
    3. --fusion_switch_file can disable it.
    """
    if Fusion.CONCAT_QUANTIZER in context.disabled_fusions:  # rule 3
        return
    consumers = None
    for graph in list(root.iterate_graphs()):
        quantizers = {node.inputs[0]: node for node in graph.nodes if node.op.quantizes}
        if not quantizers:
            continue
        consumers, nodes, hoisted_nodes = consumers or map_consumers(root), [], set()
        for node in graph.nodes:
            if (
                node.op.concatenates
                and (quantizer := quantizers.get(node.outputs[0]))
                and len(consumers[node.outputs[0]]) == 1
                and read_quantization(quantizer, context.constants)  # rule 1
                and _has_whole_block_parts(node, quantizer.outputs[0].dtype)  # rule 2
            ):
                nodes += _quantize_parts(node, quantizer)
                hoisted_nodes.add(quantizer)
            if node not in hoisted_nodes:
                nodes.append(node)
        graph.nodes = nodes
