"""Assigns an engine to each node."""

from collections.abc import Sequence
from typing import Any

from ....data.chips.profiles import Chip, Placement
from ....data.errors import ErrorCode, InvalidInputError
from ....data.tables.findings import Finding
from ....data.tables.graph import Engine
from ....simulator.ops.base import Op
from ....simulator.ops.placement import match_placement_rules
from ....simulator.ops.user_ops import NodeErrorContext
from ..ir import Graph, Node
from ..pass_manager import PassContext

_ENGINES_BY_UNIT: dict[str, Engine] = {"aicpu": "aicpu", "copy": "rts", "collective": "hccl"}
_AICPU_HINTS = ("blocking", "timeout_ms", "force_unknown_shape", "custom_kernel", "ops_json_path")


def find_placement_rule(
    op: Op, inputs: Sequence[Any], outputs: Sequence[Any], rules: Sequence[Placement]
) -> Placement | None:
    """Return the first rule that matches. Shapes, axes and the scales of a cube op are ignored.

    So are the inputs of a cube op that its vector unit converts: caches, scales and masks.
    """
    parameters = (*op.value_inputs, *op.tiling_inputs, *(op.wide_inputs if op.unit == "cube" else ()))
    if op.unit == "cube":
        parameters += (*op.cache_inputs, *op.wide_inputs)
    dtypes = {
        value.dtype for port, value in enumerate(inputs) if value and op.input_name(port) not in parameters
    }
    output_dtypes = {value.dtype for value in outputs if op.unit != "cube"}
    return match_placement_rules(rules, (op.name, op.unit), dtypes, output_dtypes)


def _is_view(node: Node, context: PassContext) -> bool:
    op = node.op
    if type(op).is_view is Op.is_view:  # the default reads no operand, and they are costly to build
        return op.unit == "view"
    with NodeErrorContext(node.name):
        return op.is_view(node.attrs, context.constants.get_operands(node), node.outputs[0].operand)


def _select_engine(node: Node, context: PassContext, cache: dict[object, Engine]) -> Engine:
    op = node.op
    if node.subgraphs:  # rule 1
        return "ffts"
    if node.engine == "host":  # rule 1
        return "host"
    # Two dynamic dimensions may differ at run time, so with those the op must be a view for every size.
    is_dynamic = node.has_dynamic_shape
    can_be_view = not is_dynamic or op.unit == "view" or op.converts_dtype
    if can_be_view and _is_view(node, context):
        return "host" if is_dynamic else "local"  # rule 2
    if op.unit in ("copy", "collective"):  # rule 3
        return _ENGINES_BY_UNIT[op.unit]
    if node.hints.engine:  # rule 4
        return node.hints.engine
    key = (op, len(node.inputs), *[value and value.dtype for value in node.inputs + node.outputs])
    if key not in cache:
        rule = find_placement_rule(op, node.inputs, node.outputs, context.chip.placement)  # rule 5
        cache[key] = rule.engine if rule else _ENGINES_BY_UNIT.get(op.unit, "aicore")
    return cache[key]


def _check_hints(node: Node, is_in_subgraph: bool) -> None:
    hints = node.hints
    aicpu_hints = [name for name in _AICPU_HINTS if getattr(hints, name)]
    if aicpu_hints and node.engine not in ("aicpu", "aicpu_tf"):
        raise InvalidInputError(
            ErrorCode.BAD_GRAPH_FILE,
            f'Node {node.name!r} sets {aicpu_hints[0]}, which only AI CPU ops have. Add "engine": "aicpu".',
        )
    if hints.engine == "aicore" and node.op.unit == "aicpu" and not node.op.shape_from_data:
        message = f'Node {node.name!r}: {node.op.name} has no AI Core kernel. Remove its "engine".'
        raise InvalidInputError(ErrorCode.BAD_GRAPH_FILE, message)
    needs_task = (
        hints.blocking or hints.sends or hints.waits or hints.stream is not None or hints.super_kernel
    )
    if is_in_subgraph and (needs_task or node.engine == "host_cpu"):
        raise InvalidInputError(
            ErrorCode.BAD_GRAPH_FILE,
            f"Node {node.name!r} needs its own stream task, so it cannot be in a subgraph. "
            "Move it to the main graph.",
        )


def _report_unused_rules(nodes: list[Node], chip: Chip) -> list[Finding]:
    unused_rules = [
        " ".join((rule.op, *rule.dtypes))
        for rule in chip.placement
        if rule.from_user
        and not any(find_placement_rule(node.op, node.inputs, node.outputs, [rule]) for node in nodes)
    ]
    message = (
        f"These --placement rules match no node: {'; '.join(unused_rules)}. Ops have their ONNX names, and "
        "dtypes are those after the precision mode, such as float16 or int64."
    )
    return [Finding(ErrorCode.UNUSED_PLACEMENT, "warning", message)] if unused_rules else []


def assign_engines(root: Graph, context: PassContext) -> None:
    """Set `engine` on every node, by the first rule that applies. Warn about user rules that match no node.

    1. Control flow runs on FFTS+, and shape arithmetic stays on the host.
    2. A view has no task and keeps only its first input. With dynamic shapes, the host resolves it.
    3. Copies and collectives have fixed engines.
    4. The graph file may name the engine.
    5. Otherwise the chip's first matching placement rule decides, and then the op's unit.
    """
    cache = {}
    for graph in root.iterate_graphs():
        for node in graph.nodes:
            node.engine = _select_engine(node, context, cache)
            if node.engine == "local":
                del node.inputs[1:]
            if node.is_pinned:
                _check_hints(node, is_in_subgraph=graph is not root)
    context.findings.extend(_report_unused_rules(root.list_all_nodes(), context.chip))
