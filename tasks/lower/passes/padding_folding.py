"""Folds an explicit zero padding into the convolution that reads it."""

import numpy as np

from ....simulator.ops.library.slicing import Pad
from ....simulator.ops.library.windows import compute_window_geometry
from ..fusion_switches import Fusion
from ..ir import ConstantFolder, Graph, Node, map_consumers
from ..pass_manager import PassContext

_MAX_PADDING = 255  # of one side; the load instruction has 8 bits for it


def _read_zero_padding(node: Node, constants: ConstantFolder) -> np.ndarray | None:
    """Return the widths [before, after] of the two spatial axes, if `node` satisfies rule 2."""
    tensor, *parameters = node.inputs
    if not isinstance(node.op, Pad) or node.attrs["mode"] != "constant" or len(tensor.shape) != 4:
        return None
    if not all(value.is_constant for value in parameters if value):
        return None
    pads, fill, axes, *_ = *(value and constants.get_array(value) for value in parameters), None, None
    widths = node.op.compute_pad_widths(4, pads, axes)
    if (fill is not None and fill.any()) or widths[:2].any() or (widths < 0).any():
        return None
    return widths[2:].T


def _fold_into_convolution(pad: Node, convolution: Node, widths: np.ndarray) -> bool:
    """Return False if `convolution` is left unchanged."""
    tensor, filter = convolution.inputs[:2]
    window = compute_window_geometry(convolution.attrs, tensor.shape[2:], filter.shape[2:])
    total_widths = widths + np.array([window.before, window.after])
    if total_widths.max() > _MAX_PADDING or total_widths[:, 0].max() >= window.kernel[0]:  # rule 3
        return False
    convolution.attrs = {**convolution.attrs, "auto_pad": "NOTSET", "pads": total_widths.ravel().tolist()}
    convolution.inputs[0] = pad.inputs[0]
    convolution.sources = pad.sources + convolution.sources
    return True


def fold_padding(root: Graph, context: PassContext) -> None:
    """Add the widths of a Pad to those of a 2-D Conv, as ATC's PadConv2dFusionPass does.

    1. The Conv is the only consumer of the Pad. Both have static shapes, and neither is pinned.
    2. The Pad adds zeros to the height and the width only, and removes nothing.
    3. No total width exceeds 255, and those of the top and the bottom are below the kernel's height.
    4. --fusion_switch_file can disable it.
    """
    if Fusion.CONV_PADDING in context.disabled_fusions:  # rule 4
        return
    consumers = None
    for graph in list(root.iterate_graphs()):
        pads = {node.outputs[0]: node for node in graph.nodes if node.op.builtin_name == "Pad"}
        if not pads:
            continue
        consumers, folded_nodes = consumers or map_consumers(root), set()
        for node in graph.nodes:
            if node.op.builtin_name != "Conv" or not (pad := pads.get(node.inputs[0])):
                continue
            is_static = not any(member.is_pinned or member.has_dynamic_shape for member in (pad, node))
            if is_static and len(consumers[node.inputs[0]]) == 1:  # rule 1
                widths = _read_zero_padding(pad, context.constants)
                if widths is not None and _fold_into_convolution(pad, node, widths):
                    folded_nodes.add(pad)
        graph.nodes = [node for node in graph.nodes if node not in folded_nodes]
