"""Assigns a storage format to each tensor."""

from itertools import dropwhile

from ....data.tables.base import NONE
from ....data.tensors.formats import FRACTAL_NZ, FRACTAL_Z, NC1HWC0, ND
from ....simulator.ops.base import ANY_FORMAT, Formats
from ....simulator.ops.library.elementwise import propagate_formats
from ....simulator.ops.user_ops import NodeErrorContext
from ..conversions import Converter
from ..ir import Graph, Node, Value, create_copy_node
from ..pass_manager import PassContext


def _get_fused_inputs(node: Node) -> list[Value]:
    """Return the kernel inputs that only the fused steps read."""
    return node.kernel_inputs[len(node.inputs) - node.inputs.count(None) :] if node.fused_steps else []


def _select_formats(node: Node, context: PassContext) -> Formats:
    """Return the formats of the node's inputs, then of its fused inputs, and of its outputs."""
    output = node.kernel_outputs[0].operand
    operands = [
        operand and operand._replace(format=ANY_FORMAT) if value and value.is_constant else operand
        for value, operand in zip(node.inputs, context.constants.get_operands(node), strict=True)
    ]
    fused_operands = [value.operand for value in _get_fused_inputs(node)]
    if node.op.elementwise:
        return propagate_formats([*operands, *fused_operands], output)
    with NodeErrorContext(node.name):
        formats = node.op.formats(node.attrs, operands, output, context.chip.cube_reads_nd)
    input_formats = [*formats.inputs, *[ND] * len(operands)][: len(operands)]
    head_output = output._replace(format=formats.outputs[0] if formats.outputs else ND)
    fused_operands = [operand._replace(format=ANY_FORMAT) for operand in fused_operands]
    fused_formats = propagate_formats([head_output, *fused_operands], output).inputs[1:]
    return formats._replace(inputs=[*input_formats, *fused_formats])


def _has_same_storage(value: Value, view: Value) -> bool:
    """Return whether `view`, in the format of `value`, has the same bytes as `value`."""
    has_same_matrices = len(view.shape) >= 2 and value.shape[-2:] == view.shape[-2:]
    return value.shape == view.shape or (value.format == FRACTAL_NZ and has_same_matrices)


def _resolve_formats(
    node: Node, inputs: list[Value], context: PassContext, cache: dict[object, Formats]
) -> Formats:
    if node.engine == "local" and _has_same_storage(node.inputs[0], node.outputs[0]):  # rule 2
        return Formats([node.inputs[0].format], [node.inputs[0].format])
    if node.op.reads_shapes_only:  # rule 2
        return Formats([node.inputs[0].format])
    if node.engine != "aicore":
        return Formats()
    operands = [
        value and (value.shape, value.dtype, value.format, value.groups, value.recipe == NONE)
        for value in (*inputs, node.kernel_outputs[0])
    ]
    if node.op.value_inputs:
        operands += context.constants.get_operands(node)  # they include the data that the op reads
    key = (node.op, repr(node.attrs) if node.attrs else "", len(node.inputs), *operands)
    if key not in cache:
        cache[key] = _select_formats(node, context)
    return cache[key]


def _select_consumer_format(node: Node, context: PassContext) -> Formats | None:
    """Return the formats of `node` for a first input in NC1HWC0, if it would then write NC1HWC0."""
    if node.engine != "aicore" or node.op.elementwise or node.op.unit != "vector" or node.op.concatenates:
        return None
    first, *others = context.constants.get_operands(node)
    output = node.kernel_outputs[0].operand
    if not first or first.format != ND or first.shape != output.shape or node.fused_steps:
        return None
    with NodeErrorContext(node.name):
        inputs = [first._replace(format=NC1HWC0), *others]
        formats = node.op.formats(node.attrs, inputs, output, context.chip.cube_reads_nd)
    return formats if NC1HWC0 in formats.outputs else None


def _find_output_casts(graph: Graph) -> set[Node]:
    """Return the unfused Casts whose results only `graph` returns, and no node reads."""
    outputs = set(graph.outputs)
    casts = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.op.converts_dtype and not node.fused_steps and node.outputs[0] in outputs
    }
    # The nodes are in topological order, so only the later ones can read a Cast's result.
    for node in dropwhile(
        lambda node: not node.op.converts_dtype or node.outputs[0] not in outputs, graph.nodes
    ):
        for value in node.iterate_read_values():
            casts.pop(value, None)
    return set(casts.values())


def _convert_inputs(node: Node, inputs: list[Value], formats: Formats, converter: Converter) -> None:
    converted_inputs, input_formats = inputs.copy(), formats.inputs
    for port, value in enumerate(inputs):
        if value:
            format = input_formats[port] if port < len(input_formats) else ND
            groups = formats.groups if format == FRACTAL_Z else 1
            converted_inputs[port] = converter.convert_value(value, node, value.dtype, format, groups)
    if converted_inputs != inputs:
        node.inputs = converted_inputs[: len(node.inputs)]
        replacements = dict(zip(inputs, converted_inputs, strict=True))
        for step in node.fused_steps:
            step.inputs = [replacements.get(value, value) for value in step.inputs]


def _assign_graph_formats(graph: Graph, context: PassContext, parent: Converter | None) -> Converter:
    output_casts = set() if parent else _find_output_casts(graph)
    converter, cache = Converter(graph, parent), {}
    feature_maps = {node.inputs[0] for node in converter.pending_nodes if node.op.is_convolution}
    for node in converter.pending_nodes:
        inputs = node.inputs + _get_fused_inputs(node) if node.fused_steps else node.inputs
        formats = (
            Formats() if node in output_casts else _resolve_formats(node, inputs, context, cache)
        )  # rule 7
        if not formats.outputs and not feature_maps.isdisjoint(node.outputs):  # rule 8
            formats = _select_consumer_format(node, context) or formats
        _convert_inputs(node, inputs, formats, converter)
        if formats.outputs:
            for value, format in zip(node.kernel_outputs, formats.outputs, strict=False):
                value.format = format
        for value in node.extra_outputs:
            value.format = node.kernel_outputs[0].format
        if node.engine == "local" or (node.engine == "host" and not node.outputs[0].is_on_host):  # rule 4
            node.outputs[0].base = node.inputs[0]
        for subgraph in node.subgraphs:
            convert_value = _assign_graph_formats(subgraph, context, converter).convert_value
            subgraph.outputs = [convert_value(value, None, value.dtype, ND) for value in subgraph.outputs]
        converter.append_node(node)
    return converter


def _find_storage_owner(value: Value) -> Value:
    while value.base:
        value = value.base
    return value


def _copy_output(value: Value, converter: Converter) -> Value:
    copy = Value(value.name, value.shape, value.dtype)
    if value.size:
        node = create_copy_node(value.name, value, copy, converter.get_sources(value))
        node.hints, node.engine = converter.derive_hints(value, None), "rts"
        converter.append_node(node)
    return copy


def assign_formats(root: Graph, context: PassContext) -> None:
    """Set `format` on every value, and insert a TransData wherever two formats differ.

    1. An AI Core op selects its formats, and its fused steps follow. Other engines use ND.
    2. A view that keeps the shape, or an op that reads only shapes, accepts the format of its input.
       So does a view that changes only the batch axes of a FRACTAL_NZ tensor.
    3. A constant is packed at compile time, so it needs no TransData.
    4. The output of a view shares the storage of its input.
    5. The outputs of every graph are ND.
    6. Each model output has a buffer of its own. It is copied if it shares storage with an input, a constant,
       a host value or another output.
    7. A Cast that only produces a model output uses ND, so the format is converted before the dtype.
    8. An op that keeps the shape and is not elementwise, such as Softmax, takes NC1HWC0 from a convolution
       that reads its result, if it supports that format.
    """
    converter = _assign_graph_formats(root, context, None)
    bound_values = set(root.inputs)
    for index, output in enumerate(root.outputs):
        value = converter.convert_value(output, None, output.dtype, ND)
        owner = _find_storage_owner(value)
        if owner.is_constant or owner.is_on_host or owner in bound_values:  # rule 6
            value = owner = _copy_output(value, converter)
        bound_values.add(owner)
        root.outputs[index] = value
