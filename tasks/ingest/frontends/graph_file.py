"""Reads a JSON graph file as an ONNX model, with the hints of its nodes."""

import json
import re
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from pydantic import ValidationError

from ....data.errors import ErrorCode, InvalidInputError
from ....data.graph.file_schema import ConstantSpec, GraphFile, NodeSpec
from ....data.graph.hints import Hints
from ....data.limits import MAX_NODES, check_limit
from ....data.tables.declared_counts import DeclaredCount
from ....data.tables.source import Catalogue, ThreadScope
from ....data.tensors.dtypes import ONNX_NUMBERS
from .onnx_file import ParsedModel

MAX_CONSTANT_ELEMENTS = 1 << 27
_MAX_LISTED_ERRORS = 8
_OP_KEY = re.compile(r'"op"\s*(:)')
_SUBGRAPH_NAMES = {"If": ("then_branch", "else_branch"), "While": ("cond", "body")}


def _build_constant(spec: ConstantSpec) -> onnx.TensorProto:
    shape = tuple(map(int, spec.shape))
    if spec.shape_only:
        return onnx.TensorProto(name=spec.name, data_type=ONNX_NUMBERS[spec.dtype], dims=shape)
    check_limit(f"The size of constant {spec.name!r}", prod(shape), MAX_CONSTANT_ELEMENTS)
    try:
        if spec.seed is not None:
            array = (np.random.default_rng(spec.seed).standard_normal(shape) * spec.scale).astype(spec.dtype)
        else:
            array = np.array(spec.values, spec.dtype)
            array = array.reshape(shape) if array.ndim else np.full(shape, array)
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(
            ErrorCode.BAD_GRAPH_FILE, f"Constant {spec.name!r}: {error}. Correct its values."
        ) from error
    return numpy_helper.from_array(array, spec.name)


def _build_graph(
    nodes: Sequence[NodeSpec], inputs: Sequence[str], outputs: Sequence[str], hints: dict[str, Hints]
) -> onnx.GraphProto:
    graph = onnx.GraphProto(
        input=map(helper.make_empty_tensor_value_info, inputs),
        output=map(helper.make_empty_tensor_value_info, outputs),
    )
    for spec in nodes:
        if spec.name in hints:
            raise InvalidInputError(
                ErrorCode.BAD_GRAPH_FILE, f"Two nodes are named {spec.name!r}. Rename one."
            )
        hint_names = spec.model_fields_set & Hints.model_fields.keys()
        hints[spec.name] = Hints(**{name: getattr(spec, name) for name in hint_names})
        output_names = spec.outputs or [spec.name]
        node = graph.node.add(name=spec.name, op_type=spec.op, input=spec.inputs, output=output_names)
        for name, value in spec.attributes.items():
            attribute_type = onnx.AttributeProto.INTS if value == [] else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=attribute_type))
        names = _SUBGRAPH_NAMES.get(spec.op) or [f"branch_{index:03}" for index in range(len(spec.subgraphs))]
        if len(names) != len(spec.subgraphs):
            raise InvalidInputError(
                ErrorCode.BAD_GRAPH_FILE, f"Node {spec.name!r} needs two subgraphs: {' and '.join(names)}."
            )
        for name, body in zip(names, spec.subgraphs, strict=True):
            subgraph = _build_graph(body.nodes, body.inputs, body.outputs, hints)
            node.attribute.append(helper.make_attribute(name, subgraph))
    return graph


def read_graph_file(path: Path) -> ParsedModel:
    try:
        text = path.read_text("utf-8-sig")
        # Counting is much faster than validation. Each node has one key "op".
        check_limit("The number of nodes", len(_OP_KEY.findall(text)), MAX_NODES)
        spec = GraphFile.model_validate_json(text)
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            ErrorCode.BAD_GRAPH_FILE, f"{path} is not UTF-8 text. Save it as UTF-8."
        ) from error
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, detail['loc'])) or 'file'}: {detail['msg']}"
            for detail in error.errors()[:_MAX_LISTED_ERRORS]
        ]
        raise InvalidInputError(
            ErrorCode.BAD_GRAPH_FILE,
            f"{path} is not a valid graph file (see docs/graph-file.md):\n  " + "\n  ".join(problems),
        ) from error
    return convert_graph_file(spec)


def convert_graph_file(spec: GraphFile) -> ParsedModel:
    hints: dict[str, Hints] = {}
    graph = _build_graph(spec.nodes, (), spec.outputs, hints)
    graph.input.extend(
        helper.make_tensor_value_info(tensor.name, ONNX_NUMBERS[tensor.dtype], tensor.shape)
        for tensor in spec.inputs
    )
    graph.initializer.extend(map(_build_constant, spec.constants))
    for name, node_hints in hints.items():
        if node_hints.thread_scope is not None and node_hints.thread_scope not in spec.thread_scopes:
            raise InvalidInputError(
                ErrorCode.BAD_GRAPH_FILE, f"Node {name!r}: add {node_hints.thread_scope!r} to thread_scopes."
            )
        if unknown_names := [other for other in node_hints.after if other not in hints]:
            raise InvalidInputError(
                ErrorCode.BAD_GRAPH_FILE,
                f"Node {name!r} comes after {unknown_names[0]!r}, but no node has that name.",
            )
    scopes = [
        ThreadScope(name, scope.mode, scope.slices, scope.window)
        for name, scope in spec.thread_scopes.items()
    ]
    proto = onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", spec.opset)])
    catalogues = [Catalogue(path, json.dumps(kernels)) for path, kernels in spec.catalogues.items()]
    counts = [
        DeclaredCount(name, value)
        for name in ("stream_count", "event_count")
        if (value := getattr(spec, name)) is not None
    ]
    shape_only_names = {constant.name for constant in spec.constants if constant.shape_only}
    return ParsedModel(
        proto,
        hints=hints,
        thread_scopes=scopes,
        catalogues=catalogues,
        declared_counts=counts,
        shape_only_names=shape_only_names,
    )
