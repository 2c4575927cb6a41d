"""Changes to the model that would make its plan faster, each with the time at stake."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...data.chips.profiles import Chip
from ...data.results import Advice, AdviceKind
from ...data.tables.base import Tables
from ...data.tables.graph import Buffer, Node
from ...data.tables.plan_kind import PlanKind
from ...data.tables.results import Outcome
from ...data.tensors.formats import FRACTAL, NC1HWC0, NC1HWC0_C04, ND, SMALL_C0, get_c0, round_up
from ...simulator.ops.pseudo import get_pseudo_op
from ...simulator.ops.registry import find_op
from .fallbacks import FallbackAnalyzer

MIN_PADDING_FRACTION = 0.1
"""A channel count is reported if at least this fraction of its padded size is padding."""


class _Cause(NamedTuple):
    kind: AdviceKind
    cause: str
    action: str
    evidence: str = ""


_NodeLoss = tuple[_Cause, str, float | None]
"""A cause, the name of a node that it affects, and the node's time at stake."""


def _list_fallback_losses(analyzer: FallbackAnalyzer) -> Iterator[_NodeLoss]:
    for row in analyzer.list_fallbacks():
        cause = f"{row.cause[0].upper()}{row.cause[1:]}"
        yield _Cause("aicpu_fallback", cause, row.advice, row.evidence), row.node, row.time_us


def _explain_conversion(plain_node: Node, cube_format: str) -> tuple[str, str]:
    """Return the cause and the action. `plain_node` is on the side of the conversion that is not tiled."""
    pseudo_op = get_pseudo_op(plain_node.op)
    if pseudo_op.is_model_input:
        action = "Pass a smaller input, or one in float16 with --input_fp16_nodes."
        if cube_format == NC1HWC0:
            action = f"For an image, use AIPP (--insert_op_conf), which writes {NC1HWC0} directly."
        return f"The model's input is converted to {cube_format}", action
    if pseudo_op.is_model_output:
        action = "Return only the outputs that you need (--out_nodes), or reduce them inside the model."
        return f"The model's output is converted from {cube_format}", action
    return (
        f"{plain_node.op} forces a conversion from or to {cube_format}",
        f"Move {plain_node.op} out of the chain of ops that use {cube_format}, or to a smaller tensor.",
    )


def _list_conversion_losses(analyzer: FallbackAnalyzer) -> Iterator[_NodeLoss]:
    if not (conversions := analyzer.list_conversions()):
        return
    nodes = {node.name: node for node in analyzer.graph.nodes}
    # A view that only gives a tensor to the model's output is not the cause of its conversion.
    outputs = [node for node in nodes.values() if not node.outputs and get_pseudo_op(node.op).is_model_output]
    output_nodes = {tensor: node for node in outputs for tensor in node.inputs}
    for row in conversions:
        if row.source_format in (ND, "NCHW", "NHWC"):
            name, cube_format = row.made_by, row.target_format
        else:
            name, cube_format = row.forced_by, row.source_format
            if (op := find_op(nodes[name].op)) and op.unit == "view" and nodes[name].outputs:
                name = output_nodes.get(nodes[name].outputs[0], nodes[name]).name
        yield _Cause("format_conversion", *_explain_conversion(nodes[name], cube_format)), name, row.time_us


def _list_channel_counts(analyzer: FallbackAnalyzer, node: Node) -> list[tuple[int, int]]:
    """Return the input and output channel counts of a cube node, each with its alignment."""
    op, tensors = find_op(node.op), analyzer.graph.tensors
    if op is None or op.unit != "cube" or len(node.inputs) < 2:
        return []
    source, weight, target = tensors[node.inputs[0]], tensors[node.inputs[1]], tensors[node.outputs[0]]
    if op.is_convolution:
        multiple = SMALL_C0 if source.format == NC1HWC0_C04 else get_c0(source.dtype)
        # Each output channel of a grouped convolution reads only the input channels of its group.
        inputs = [(source.shape[1], multiple)] if source.shape[1] == weight.shape[1] else []
        return [*inputs, (target.shape[1], FRACTAL)]
    is_constant = analyzer.graph.tables.read_rows(Buffer)[weight.buffer].space == "weight"
    if is_constant and len(weight.shape) == 2 and target.shape and target.shape[-1] in weight.shape:
        return [(sum(weight.shape) - target.shape[-1], get_c0(source.dtype)), (target.shape[-1], FRACTAL)]
    return []


def _explain_padding(count: int, multiple: int, is_image: bool) -> _Cause:
    padded_count = round_up(count, multiple)
    action = f"Use {padded_count:,} channels, which cost no more"
    if count > multiple:
        action = f"Use {padded_count - multiple:,} channels to save time, or {padded_count:,} at no more cost"
    if is_image:
        action = f"For an image, use AIPP with --enable_small_channel 1, which pads to {SMALL_C0} channels"
    cause = f"A channel count of {count:,} is padded to {padded_count:,}"
    evidence = "The padded fraction of each kernel's time on the cores"
    return _Cause("unaligned_channels", cause, f"{action}.", evidence)


def _list_padding_losses(analyzer: FallbackAnalyzer) -> Iterator[_NodeLoss]:
    for node in analyzer.graph.nodes:
        if node.core not in ("cube", "mix"):
            continue
        remaining_us, channel_counts = analyzer.get_cost(node)[0], _list_channel_counts(analyzer, node)
        if remaining_us and (tiling := analyzer.graph.tilings[node.id]).core_us:
            remaining_us *= tiling.core_us / tiling.estimate_us  # padding does not lengthen the launch
        for index, (count, multiple) in enumerate(channel_counts):
            fraction = 1 - count / round_up(count, multiple) if count > 0 else 0
            if fraction < MIN_PADDING_FRACTION or multiple == SMALL_C0:
                continue
            is_input = index < len(channel_counts) - 1
            is_image = is_input and count <= SMALL_C0 and analyzer.graph.get_kernel(node).head.is_convolution
            # The second count applies to the time that the first one leaves, so no time counts twice.
            time_us = None if remaining_us is None else remaining_us * fraction
            remaining_us = None if remaining_us is None else remaining_us * (1 - fraction)
            yield _explain_padding(count, multiple, is_image), node.name, time_us


def list_model_advice(tables: Tables, chip: Chip) -> list[Advice]:
    """Return the advice for the plan in `tables`, which include those of `simulate`. Largest time first."""
    outcome = tables.read_rows(Outcome)[0]
    analyzer = FallbackAnalyzer(tables, chip, outcome.latency_us if outcome.ended else None)
    losses = [*_list_fallback_losses(analyzer), *_list_conversion_losses(analyzer)]
    if tables.plan_kind is not PlanKind.VENDOR:  # its operands have the vendor's order and axes
        losses += _list_padding_losses(analyzer)
    node_times: dict[_Cause, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    untimed_causes = {cause for cause, _, time_us in losses if time_us is None}
    for cause, name, time_us in losses:
        node_times[cause][name] += time_us or 0
    advice = []
    for cause, times in sorted(node_times.items(), key=lambda item: -sum(item[1].values())):
        time_us = None if cause in untimed_causes else sum(times.values())
        share = time_us / analyzer.latency_us if time_us is not None and analyzer.latency_us else None
        nodes = tuple(sorted(times, key=times.__getitem__, reverse=True))
        advice.append(Advice(**cause._asdict(), nodes=nodes, time_us=time_us, share=share))
    return advice
