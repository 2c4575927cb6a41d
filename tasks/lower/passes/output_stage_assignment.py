"""Finds the fused steps of a cube kernel that run as the sums leave the cube, and not on the vector unit."""

from ....simulator.ops.kernel.definition import OUTPUT_STAGE_ATTRIBUTE
from ..ir import Graph, Node
from ..pass_manager import PassContext
from ..quantization import is_integer_layer


def _classify_step(step: Node) -> str:
    if step.inputs[0].dtype == "int32":
        return "dequantize" if step.op.dequantizes or step.op.quantizes else ""
    if step.op.quantizes:
        return "quantize"
    return "activate" if step.op.in_cube_pipe else "add" if step.op.operator == "+" else ""


def _has_residual_add(node: Node) -> bool:
    """Return whether a fused step of `node` adds two tensors of the same shape."""
    return any(
        step.op.operator == "+" and step.inputs[0].shape == step.inputs[1].shape for step in node.fused_steps
    )


def assign_output_stages(root: Graph, context: PassContext) -> None:
    """Record in each cube kernel how many of its leading fused steps the cube's output stage applies.

    1. The steps must occur in the order of the chip's `cube_output_stages`. Stages may be skipped.
    2. The first step of an int8 kernel converts the sums, with a constant scale.
    3. The output stage gives one result, so a second output needs the vector unit.
    4. A float kernel is marked only if it is a convolution with a residual Add, and the chip has that stage.
       Its activations need no mark, because their ops declare `in_cube_pipe`.
    """
    has_add_stage = "add" in context.chip.cube_output_stages
    for node in root.list_all_nodes():
        if not node.fused_steps:
            continue
        first_step = node.fused_steps[0]
        if is_integer_layer(node):
            if _classify_step(first_step) != "dequantize" or not first_step.inputs[1].is_constant:  # rule 2
                continue
        elif not (has_add_stage and node.op.is_convolution and _has_residual_add(node)):  # rule 4
            continue
        stages, step_count = iter(context.chip.cube_output_stages), 0
        for step in node.fused_steps[: len(node.fused_steps) - len(node.extra_outputs)]:  # rule 3
            kind = _classify_step(step)
            if not any(stage == kind for stage in stages):  # rule 1: this consumes the stages up to the match
                break
            step_count += 1
        node.attrs = {**node.attrs, OUTPUT_STAGE_ATTRIBUTE: step_count}
