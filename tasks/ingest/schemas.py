"""Checks nodes against ONNX's schemas, and looks up their versions and default attributes."""

from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, helper

from ...data.errors import ErrorCode, InvalidInputError

OLDEST_OPSET = 7
# A newer opset may change the semantics of an op, so it is rejected until the library is checked for it.
NEWEST_OPSET = 29
DEFAULT_DOMAINS = ("", "ai.onnx")


def get_default_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS]
    opset = max(versions, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InvalidInputError(
            ErrorCode.UNSUPPORTED_OPSET,
            f"The model uses opset {opset}; npuflow supports {OLDEST_OPSET} to {NEWEST_OPSET}. "
            "Export it with one of those, or convert it with onnx.version_converter.",
        )
    return opset


def decode_attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Schema:
    def __init__(self, schema: onnx.defs.OpSchema) -> None:
        self.version = schema.since_version
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        self.output_counts = range(schema.min_output, schema.max_output + 1)
        single = onnx.defs.OpSchema.FormalParameterOption.Single
        self.required_inputs = [port for port, formal in enumerate(schema.inputs) if formal.option == single]
        attributes: dict[str, Any] = schema.attributes  # the stubs do not say that a type is a number
        self.attribute_types = {name: int(attribute.type) for name, attribute in attributes.items()}
        self.required_names = {name for name, attribute in attributes.items() if attribute.required}
        defaults = {name: attribute.default_value for name, attribute in attributes.items()}
        self.defaults = {
            name: decode_attribute(default) for name, default in defaults.items() if default.name
        }

    def find_violation(self, node: onnx.NodeProto) -> str | None:
        """Return a description of the first rule of the schema that `node` breaks, if there is one."""
        port_violation = self.find_port_violation(node.input[:], len(node.output))
        return port_violation or self.find_attribute_violation(node.attribute[:])

    def find_port_violation(self, inputs: list[str], output_count: int) -> str | None:
        if len(inputs) not in self.input_counts or output_count not in self.output_counts:
            return f"it has {len(inputs)} inputs and {output_count} outputs"
        for port in self.required_inputs:
            if not inputs[port]:
                return f"required input {port} is missing"
        return None

    def find_attribute_violation(self, attributes: list[AttributeProto]) -> str | None:
        for attribute in attributes:
            expected_type = self.attribute_types.get(attribute.name)
            is_int_for_float = (attribute.type, expected_type) == (AttributeProto.INT, AttributeProto.FLOAT)
            if attribute.type != expected_type and not is_int_for_float:
                cause = "has the wrong type" if expected_type else "is unknown"
                return f"its attribute {attribute.name!r} {cause}"
        if missing_names := self.required_names - {attribute.name for attribute in attributes}:
            return f"required attribute {min(missing_names)!r} is missing"
        return None


@cache
def find_schema(op: str, opset: int) -> Schema | None:
    if onnx.defs.has(op, opset, ""):
        return Schema(onnx.defs.get_schema(op, opset, ""))
    # Runtimes accept a few ops, such as LayerNormalization, in opsets older than their schema.
    later_versions = (version for version in range(opset, NEWEST_OPSET + 1) if onnx.defs.has(op, version, ""))
    return next((Schema(onnx.defs.get_schema(op, version, "")) for version in later_versions), None)
