"""Checks the dtypes of each standard node against the type constraints of its ONNX schema."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ....data.chips.atc_parsers import DEFAULT_DOMAIN
from ....data.errors import ErrorCode
from ....data.tables.atc_issues import AtcIssue
from ....data.tables.base import NONE
from ....data.tables.source import SourceNode
from ....data.tensors.dtypes import ONNX_NUMBERS
from ...ingest.atc.rules import Opsets, describe_nodes

_AMCT_OPS = ("AscendQuant", "AscendDequant", "AscendAntiQuant", "AscendRequant", "AscendWeightQuant")
_AMCT_DTYPES = frozenset({"int4", "int8", "int16", "int32"})
_AMCT_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "AveragePool", "Add"})


@cache
def _get_dtypes_by_type_string() -> dict[str, str]:
    from onnx import TensorProto

    return {
        f"tensor({TensorProto.DataType.Name(number).lower()})": dtype
        for dtype, number in ONNX_NUMBERS.items()
    }


@cache
def _find_violation(op: str, version: int, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> str:
    """Describe the first constraint that the dtypes break. An empty dtype is unknown or not a tensor."""
    from onnx import defs

    schema: Any = defs.get_schema(op, version)
    dtypes_by_string, bindings = _get_dtypes_by_type_string(), {}
    for direction, formals, dtypes in (("input", schema.inputs, inputs), ("output", schema.outputs, outputs)):
        for port, dtype in enumerate(dtypes):
            formal = formals[min(port, len(formals) - 1)]
            # An optional that has a value is imported as that value.
            type_strings = {text[9:-1] if text.startswith("optional(") else text for text in formal.types}
            allowed = sorted(dtypes_by_string[text] for text in type_strings & dtypes_by_string.keys())
            if not (dtype and allowed):
                continue
            description = f"{direction} {port} ({formal.name!r}) is {dtype}"
            if dtype not in allowed:
                return f"{description}, but must be {' or '.join(allowed)}"
            if formal.is_homogeneous:
                bound_dtype, bound_description = bindings.setdefault(formal.type_str, (dtype, description))
                if bound_dtype != dtype:
                    return f"{bound_description} and {description}, but they must have the same type"
    return ""


def find_type_issues(
    nodes: Sequence[SourceNode], get_dtype: Callable[[int], str], opsets: Opsets
) -> list[AtcIssue]:
    """Return one issue for each op type and violation. `get_dtype` takes a tensor id."""
    is_amct_model = any(op.endswith(_AMCT_OPS) for op in {node.op for node in nodes})
    names_by_violation: dict[tuple[str, str], list[str]] = {}
    for node in nodes:
        if not node.version:
            continue
        # The importer may give a later output the dtype of a newer opset, as for the mask of Dropout.
        inputs, outputs = tuple(map(get_dtype, node.inputs)), tuple(map(get_dtype, node.outputs[:1]))
        is_amct_layer = is_amct_model and node.op in _AMCT_LAYERS and not _AMCT_DTYPES.isdisjoint(inputs)
        if not is_amct_layer and (violation := _find_violation(node.op, node.version, inputs, outputs)):
            names_by_violation.setdefault((node.op, violation), []).append(node.name)
    opset = opsets.get(DEFAULT_DOMAIN, NONE)
    return [
        AtcIssue(
            ErrorCode.INVALID_ONNX,
            "type_constraint",
            f"The model is not valid ONNX: in {describe_nodes(op, names)}, {violation}",
            "Insert a Cast, or export the model again",
            f"ONNX's type constraints for {op} at opset {opset}",
            tuple(names),
            op,
            DEFAULT_DOMAIN,
            opset,
        )
        for (op, violation), names in names_by_violation.items()
    ]
