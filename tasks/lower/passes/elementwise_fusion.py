"""Fuses elementwise nodes into the kernel of their producer."""

from ..fusion_switches import Fusion
from ..ir import MAX_STEPS, Consumers, Graph, Node, Value, map_consumers
from ..pass_manager import PassContext
from ..quantization import is_convolution, is_matrix_product

_MAX_CONVOLUTION_STEPS = 5
_SILU_PATTERN = ["Sigmoid", "Mul"]
_GATED_PATTERNS = (_SILU_PATTERN, ["Softplus", "Tanh", "Mul"], ["Mul", "Sigmoid", "Mul"])


def _classify_fusion(producer: Node) -> Fusion:
    if producer.op.unit != "cube":
        return Fusion.ELEMENTWISE_CHAIN
    return Fusion.MATMUL_ELEMENTWISE if is_matrix_product(producer) else Fusion.CONV_ELEMENTWISE


def _list_float_steps(steps: list[Node]) -> list[Node]:
    return [step for step in steps if not (step.op.quantizes or step.op.dequantizes)]


def _count_tensor_inputs(step: Node) -> int:
    return sum(value.size != 1 for value in step.inputs if value)


def _can_follow_cube(producer: Node, value: Value, steps: list[Node]) -> bool:
    """Return whether one of the vendor's buffer fusions appends `steps` to the kernel of a cube op."""
    if not all(step.op.fuses_after_cube for step in steps):  # rule 5
        return False
    old_steps, new_steps = _list_float_steps(producer.fused_steps), _list_float_steps(steps)
    if not new_steps:
        return True
    if is_convolution(producer) and not producer.op.is_convolution:  # rule 13
        return all(step.op.in_cube_pipe or step.op.operator == "+" for step in new_steps)
    if sum(value in step.inputs for step in steps) > 1:  # rule 10
        return not old_steps and [step.op.builtin_name for step in new_steps] in _GATED_PATTERNS
    if is_matrix_product(producer):
        return True
    if [step.op.builtin_name for step in old_steps] == _SILU_PATTERN and (
        old_steps[0].inputs[0] in old_steps[1].inputs
    ):  # rule 11
        return False
    chain = [*old_steps, *new_steps]
    has_binary_steps = all(_count_tensor_inputs(step) <= 2 for step in chain[1:])
    return has_binary_steps and len(chain) <= _MAX_CONVOLUTION_STEPS  # rule 12


def _can_fuse(producer: Node, value: Value, node: Node, consumers: Consumers) -> bool:
    """Return whether the kernel of `node` can be appended to that of `producer`, whose output is `value`."""
    steps = node.steps
    if value.shape != node.kernel_outputs[0].shape:  # rule 3
        return False
    if value.has_dynamic_shape and any(
        other is not value and other.has_dynamic_shape for other in node.kernel_inputs
    ):  # rule 3
        return False
    if len(producer.fused_steps) + len(steps) >= MAX_STEPS:  # rule 4
        return False
    if producer.op.unit == "cube" and not _can_follow_cube(producer, value, steps):
        return False
    if producer.op.fuses_quantizer and (producer.fused_steps or not all(step.op.quantizes for step in steps)):
        return False  # rule 9
    if not producer.op.fuses_vector_steps and not all(
        step.op.in_cube_pipe or step.op.quantizes or step.op.dequantizes for step in steps
    ):  # rule 5
        return False
    return all(consumer in steps for consumer in consumers[value])  # rule 2


def _rank_producer(producer: Node) -> tuple[bool, bool]:
    return all(step.op.dequantizes for step in producer.steps), producer.op.unit == "cube"


def _is_extensible(node: Node) -> bool:
    can_be_head = node.op.elementwise or node.op.unit == "cube" or node.op.fuses_quantizer
    return can_be_head and node.is_fusable and len(node.kernel_outputs) == 1


def fuse_elementwise_ops(root: Graph, context: PassContext) -> None:
    """Append elementwise nodes to the kernel of a cube op or of another elementwise op, as fused steps.

    1. Both nodes run on the AI Core and are not pinned.
    2. The producer has one output, and no other node reads it.
    3. That output is not broadcast. If its shape is dynamic, no other input may have a dynamic shape.
    4. A kernel has at most `MAX_STEPS` steps.
    5. A step follows a cube op only if its op declares `fuses_after_cube`. Without `fuses_vector_steps`,
       the cube op takes only the steps of its output stage.
    6. Of several producers, a lone dequantizer is fused first, so that a cube op can take both. Then a cube
       op is preferred, and then the latest.
    7. The fused kernel runs at the position of its last step.
    8. --fusion_switch_file can disable fusion after convolutions, matrix products or elementwise ops.
    9. One quantizer can follow an op that declares `fuses_quantizer`.
    10. Several steps can read the result of a cube op only as its SiLU, Mish or sigmoid form of GELU.
    11. Only a quantizer follows the SiLU of a convolution, so a residual Add is a kernel of its own.
    12. A convolution takes at most five steps besides quantization. Only the first can have more than two
        inputs that are not scalars.
    13. A transposed convolution takes only Add and the activations of the cube's output stage.
    """
    consumers = map_consumers(root)
    for graph in list(root.iterate_graphs()):
        extensible_kernels: dict[Value, Node] = {}  # by output
        positions: dict[Node, int] = {}
        for index, node in enumerate(graph.nodes):
            while node.op.elementwise and node.is_fusable:  # rule 1
                producers: list[Node] = [
                    producer
                    for value in node.kernel_inputs
                    if (producer := extensible_kernels.get(value))
                    and _classify_fusion(producer) not in context.disabled_fusions  # rule 8
                    and _can_fuse(producer, value, node, consumers)
                ]
                if not producers:
                    break
                head = max(producers, key=lambda other: (_rank_producer(other), positions[other]))  # rule 6
                del extensible_kernels[head.kernel_outputs[0]]
                positions.pop(node, None)
                head.fused_steps += node.steps
                node.fused_steps, node = [], head
            positions[node] = index  # rule 7
            if _is_extensible(node):
                extensible_kernels[node.kernel_outputs[0]] = node
        graph.nodes = sorted(positions, key=positions.__getitem__)
