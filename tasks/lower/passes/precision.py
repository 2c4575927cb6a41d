"""Applies the precision mode: the float dtypes in which each node computes."""

from typing import NamedTuple

import numpy as np

from ....data.chips.profiles import BFLOAT16_FAMILIES
from ....data.errors import ErrorCode, InvalidInputError
from ....data.graph.hints import NO_HINTS
from ....data.options.job import Precision
from ....data.tables.findings import Finding
from ....data.tables.source import SourceNode
from ....simulator.ops.hccl.definition import get_communicator
from ..conversions import Converter
from ..custom_dtypes import CustomDtypes
from ..io_dtypes import narrow_inputs, resolve_output_dtypes
from ..ir import ConstantFolder, Graph, Node, Value, get_op, map_consumers
from ..pass_manager import PassContext
from ..precision_lists import KeepList, MixList, OpTypeIndex
from ..quantization import find_wide_range_nodes

DtypeMap = dict[str, str]
"""Maps a dtype in the model to the dtype that replaces it."""

_FLOAT_DTYPES = ("float32", "float16", "bfloat16")
_UNCHANGED: DtypeMap = {}
_TO_FP16: DtypeMap = dict.fromkeys(("float32", "bfloat16"), "float16")
_TO_FP32: DtypeMap = dict.fromkeys(("float16", "bfloat16"), "float32")
_FP32_TO_FP16: DtypeMap = {"float32": "float16"}
# These ONNX functions divide one sum over all elements by another. The sums overflow fp16; the mean does not.
_LOSS_FUNCTIONS = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


class _Mode(NamedTuple):
    vector: DtypeMap = _UNCHANGED
    cube_inputs: DtypeMap = _UNCHANGED
    cube_outputs: DtypeMap = _UNCHANGED
    mixed: DtypeMap = _UNCHANGED  # for the ops that the mixed-precision lists allow to be narrowed


_MODES: dict[Precision, _Mode] = {
    "fp16": _Mode(vector=_TO_FP16, cube_inputs=_TO_FP16, cube_outputs=_TO_FP16),
    "origin": _Mode(),
    "fp32": _Mode(vector=_TO_FP32, cube_inputs=_TO_FP32, cube_outputs=_TO_FP32),
    "cube_fp16in_fp32out": _Mode(vector=_TO_FP32, cube_inputs=_TO_FP16, cube_outputs=_TO_FP32),
    "allow_fp32_to_fp16": _Mode(cube_inputs=_FP32_TO_FP16, cube_outputs=_FP32_TO_FP16),
    # It narrows only ops with no float32 kernel, and the chips that have bfloat16 have float32 cubes.
    "allow_fp32_to_bf16": _Mode(),
    "mixed_float16": _Mode(mixed=_TO_FP16),
    "mixed_bfloat16": _Mode(mixed={"float32": "bfloat16"}),
}


def _find_caches(nodes: list[Node], model_inputs: set[Value]) -> set[Value]:
    """Return the model inputs that an op updates, and the results of those updates."""
    caches = set()
    for node in nodes:
        for port, output_port in node.list_updated_ports():
            if (cache := node.inputs[port]) in model_inputs or cache in caches:
                caches.update((cache, node.outputs[output_port]))
    return caches


class _PrecisionPolicy:
    def __init__(self, context: PassContext, nodes: list[Node], model_inputs: list[Value]) -> None:
        self.wide_range_nodes = find_wide_range_nodes(nodes, context.constants)
        job, family, source_nodes = context.job, context.chip.family, context.tables.read_rows(SourceNode)
        self.mode_name, self.mode = job.precision_mode_v2, _MODES[job.precision_mode_v2]
        if self.mode_name in ("mixed_bfloat16", "allow_fp32_to_bf16") and family not in BFLOAT16_FAMILIES:
            raise InvalidInputError(
                ErrorCode.NO_BFLOAT16,
                f"The precision mode {self.mode_name} requires bfloat16, which {family} chips do not "
                "support. Use mixed_float16, or a 310B, 910B or A3 chip.",
            )
        self.has_mixlist = job.modify_mixlist is not None
        has_lists = job.keep_dtype or job.customize_dtypes or self.has_mixlist
        self.op_types = OpTypeIndex(source_nodes if has_lists else [])
        self.custom_dtypes = job.customize_dtypes and CustomDtypes(
            job.customize_dtypes, self.op_types, family in BFLOAT16_FAMILIES
        )
        self.keep_list = job.keep_dtype and KeepList(job.keep_dtype, self.op_types)
        self.mixlist = MixList(job.modify_mixlist)
        self.loss_node_names = {node.name for node in source_nodes if node.op in _LOSS_FUNCTIONS}
        self.caches = set() if self.mode_name == "fp32" else _find_caches(nodes, set(model_inputs))

    def _is_narrowed_in_mixed_mode(self, node: Node) -> bool:
        # The copies of a branch or a loop must agree with each other, so they never follow their inputs.
        if node.subgraphs or node.op.unit == "copy":
            return False
        if (list_name := self.mixlist.classify_node(node)) != "gray":
            return list_name == "white"
        for value in node.inputs:
            if value and not value.is_constant and value.origin_dtype in self.mode.mixed:
                return value.dtype != value.origin_dtype
        return False

    def select_dtype_maps(self, node: Node) -> tuple[DtypeMap, DtypeMap]:
        """Return the map for the inputs of `node`, and the map for its outputs."""
        if node.op.unit == "collective" and get_communicator(node.attrs):  # rule 9
            dtype_map = {old: new for old, new in self.mode.vector.items() if old != "float32"}
            return dtype_map, dtype_map
        if custom := self.custom_dtypes and self.custom_dtypes.select_dtypes(node):  # rule 8
            return dict.fromkeys(_FLOAT_DTYPES, custom.input), dict.fromkeys(_FLOAT_DTYPES, custom.output)
        mode = self.mode
        if node in self.wide_range_nodes and self.mode_name != "fp32":  # rule 3
            return _UNCHANGED, _UNCHANGED
        is_in_loss = not self.loss_node_names.isdisjoint(node.sources) and self.mode_name != "fp32"
        if node.op.keeps_types or is_in_loss or (self.keep_list and node in self.keep_list):  # rule 3
            return _UNCHANGED, _UNCHANGED
        if mode.mixed and self._is_narrowed_in_mixed_mode(node):  # rule 2
            return mode.mixed, mode.mixed
        return (mode.cube_inputs, mode.cube_outputs) if node.op.unit == "cube" else (mode.vector, mode.vector)

    def collect_findings(self, nodes: list[Node]) -> list[Finding]:
        findings = self.op_types.report_unused_types("--modify_mixlist", self.mixlist.listed_types, nodes)
        if self.keep_list:
            findings += self.op_types.report_unused_types("--keep_dtype", self.keep_list.listed_types, nodes)
        if self.custom_dtypes:
            findings += self.custom_dtypes.iterate_findings()
        if self.keep_list and self.mode_name == "origin":
            message = "--keep_dtype has no effect in the precision mode origin."
            findings.append(Finding(ErrorCode.FLAG_WITHOUT_EFFECT, "note", message))
        if self.mode.mixed:
            message = (
                "CANN's mixed-precision op lists are not published, so ATC may narrow different ops than "
                "npuflow does. To make them agree, give both tools the same --modify_mixlist."
            )
            findings.append(Finding(ErrorCode.MIXLIST_ASSUMED, "note", message))
        elif self.has_mixlist:
            message = f"--modify_mixlist has no effect in the mode {self.mode_name}. Use a mixed mode."
            findings.append(Finding(ErrorCode.FLAG_WITHOUT_EFFECT, "warning", message))
        return findings


def _assign_node_dtypes(node: Node, converter: Converter, policy: _PrecisionPolicy) -> None:
    if node.engine == "host" or node.op.converts_dtype or node.op.preprocesses_images:  # rules 3 and 6
        return
    if node.op.unit == "view" and node.outputs[0].origin_dtype == node.inputs[0].origin_dtype:  # rule 5
        node.outputs[0].dtype = node.inputs[0].dtype
        return
    input_map, output_map = policy.select_dtype_maps(node)
    unchanged_names = node.op.value_inputs or node.op.wide_inputs
    for port, value in enumerate(node.inputs):
        if value and (dtype := value.origin_dtype) in _FLOAT_DTYPES:
            if value in policy.caches and node.op.input_name(port) in node.op.cache_inputs:  # rule 10
                continue
            if not unchanged_names or node.op.input_name(port) not in (
                *node.op.value_inputs,
                *node.op.wide_inputs,
            ):  # rule 4
                dtype = input_map.get(dtype, dtype)
            node.inputs[port] = converter.convert_value(value, node, dtype, value.format)
    for port, value in enumerate(node.outputs):
        if port not in node.op.wide_outputs:  # rule 4
            value.dtype = output_map.get(value.origin_dtype, value.origin_dtype)
        if value.base:
            value.base.dtype = value.dtype
    for port, output_port in node.list_updated_ports():
        node.outputs[output_port].dtype = node.inputs[port].dtype


def _assign_graph_dtypes(graph: Graph, policy: _PrecisionPolicy, parent: Converter | None) -> Converter:
    converter = Converter(graph, parent)
    for node in converter.pending_nodes:
        _assign_node_dtypes(node, converter, policy)
        for subgraph in node.subgraphs:
            _assign_graph_dtypes(subgraph, policy, converter)
        converter.append_node(node)
    return converter


def _merge_casts(root: Graph, model_casts: set[Node]) -> None:
    consumers = map_consumers(root)
    for graph in root.iterate_graphs():
        kept_nodes = set(graph.nodes)
        for node in graph.nodes:
            if node not in model_casts or node.is_pinned or node.outputs[0].dtype != "float32":
                continue
            match consumers[node.outputs[0]]:
                case [Node() as consumer] if consumer in kept_nodes and consumer not in model_casts:
                    if consumer.op is node.op and consumer.hints is NO_HINTS:
                        consumer.outputs[0].name = node.outputs[0].name
                        node.outputs, node.attrs = consumer.outputs, {**node.attrs, **consumer.attrs}
                        kept_nodes.remove(consumer)
        graph.nodes = [node for node in graph.nodes if node in kept_nodes]


def _convert_output(value: Value, dtype: str, converter: Converter, constants: ConstantFolder) -> Value:
    if value.origin_dtype in _FLOAT_DTYPES and dtype in ("uint8", "int8", "uint16", "int16") and value.size:
        widened, limits = converter.convert_value(value, None, "float32", value.format), np.iinfo(dtype)
        bounds = [
            constants.add_literal("limit", np.array(bound, np.float32)) for bound in (limits.min, limits.max)
        ]
        sources = converter.get_sources(value) if value in converter.producers else [widened.name]
        value = Value(f"{value.name}/clipped", value.shape, "float32")
        converter.append_node(Node(value.name, get_op("Clip"), {}, [widened, *bounds], [value], sources))
    return converter.convert_value(value, None, dtype, value.format)


def _report_hf32_nodes(nodes: list[Node]) -> list[Finding]:
    names = [node.name for node in nodes if node.op.unit == "cube" and node.inputs[0].dtype == "float32"]
    if not names:
        return []
    message = (
        f"Not modelled: --allow_hf32 (cube ops with float32 inputs, such as {names[0]!r}, are exact here, "
        "and less accurate on a card that uses HF32)."
    )
    return [Finding(ErrorCode.FLAG_NOT_MODELLED, "warning", message, tuple(names))]


def apply_precision(root: Graph, context: PassContext) -> None:
    """Set `dtype` on every float value, and insert a Cast wherever two dtypes differ.

    1. The precision mode maps the dtypes of vector ops, of cube inputs and of cube outputs.
    2. A mixed mode narrows ops on the white list, and ops on the gray list whose first float input is narrow.
    3. These keep the model's dtypes: host nodes, ops with `keeps_types`, nodes in --keep_dtype, and loss
       functions (except in the mode fp32). So do the nodes around a quantized tensor whose range exceeds
       float16, such as an attention mask, which would otherwise be quantized to 0.
       AIPP keeps the dtypes that it was inserted with.
    4. An op's `value_inputs`, `wide_inputs` and `wide_outputs` keep the model's dtypes.
    5. A view has the dtype of its input.
    6. A Cast in the model accepts any dtype. If it casts to float32 and only an inserted Cast reads it,
       the two are merged.
    7. Model inputs and outputs keep their dtypes, unless --input_fp16_nodes or --output_type sets them.
       Conversion to an 8-bit or 16-bit integer output saturates, as on the vector unit.
    8. --customize_dtypes overrides the precision mode, --keep_dtype and the rule for loss functions.
    9. A collective of a cluster never narrows float32, and no list applies to it, so that all ranks agree.
    10. A model input that an op updates, such as a KV cache, keeps its dtype except in the mode fp32.
        Converting it would copy the whole cache.
    """
    model_nodes = root.list_all_nodes()
    policy = _PrecisionPolicy(context, model_nodes, root.inputs)
    output_dtypes = resolve_output_dtypes(root, context.tables, context.job.output_type)
    narrow_inputs(root, context.job.input_fp16_nodes)
    converter = _assign_graph_dtypes(root, policy, None)
    root.outputs = [
        _convert_output(value, dtype, converter, context.constants)
        for value, dtype in zip(root.outputs, output_dtypes, strict=True)
    ]
    if model_casts := {node for node in model_nodes if node.op.converts_dtype}:
        _merge_casts(root, model_casts)
    context.findings.extend(policy.collect_findings(model_nodes))
    if context.job.allow_hf32:
        context.findings.extend(_report_hf32_nodes(model_nodes))
