"""Memoizes the import of a node, because a large model repeats a few nodes with different tensors."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ....data.tables.base import NONE
from ....data.tables.source import SourceNode
from ....data.tensors.formats import Shape
from ....simulator.ops.base import Attrs, Op
from ..ir import ConstantFolder, Node, Value


class NodeTemplate(NamedTuple):
    """An imported node without its names and inputs."""

    op: Op
    attrs: Attrs
    output_types: list[tuple[Shape, str]]

    def create_node(self, name: str, inputs: list[Any], output_names: list[str], sources: list[str]) -> Node:
        outputs = [
            Value(output_names[port], shape, dtype) for port, (shape, dtype) in enumerate(self.output_types)
        ]
        return Node(name, self.op, self.attrs.copy(), inputs, outputs, sources)


def build_template_key(source: SourceNode, inputs: Sequence[Any]) -> Hashable | None:
    """Return what the import of `source` depends on, besides the data of constants.

    Return None if it may also depend on the producers of `inputs`, as for host values and AMCT's int8 values.
    """
    key: list[Hashable] = [source.op, source.version, source.attributes, len(source.outputs)]
    for value in inputs:
        if value is None:
            key.append(None)
        elif type(value) is Value and not value.is_on_host and value.dtype != "int8":
            key.append((value.shape, value.dtype, value.recipe == NONE))
        else:
            return None
    return tuple(key)


class TemplateCache:
    def __init__(self) -> None:
        # By key: the ports of the constants that the op reads, and the template for each of their values.
        self._entries: dict[Hashable, tuple[list[int], dict[Hashable, NodeTemplate]]] = {}

    def find_template(
        self, key: Hashable, inputs: list[Any], constants: ConstantFolder
    ) -> NodeTemplate | None:
        if entry := self._entries.get(key):
            ports, templates = entry
            return templates.get(_read_data(inputs, ports, constants) if ports else ())
        return None

    def add_template(self, key: Hashable, node: Node, constants: ConstantFolder) -> None:
        """Record `node`, which was imported as one node with the inputs and outputs of its source node."""
        if (
            node.is_pinned
            or node.subgraphs
            or node.op.random
            or node.engine == "host"
            or node.has_dynamic_shape
        ):
            return
        ports, templates = self._entries.setdefault(key, (node.list_constant_value_ports(), {}))
        output_types = [(value.shape, value.dtype) for value in node.outputs]
        templates[_read_data(node.inputs, ports, constants)] = NodeTemplate(
            node.op, node.attrs.copy(), output_types
        )


def _read_data(inputs: list[Any], ports: list[int], constants: ConstantFolder) -> tuple[bytes, ...]:
    return tuple([constants.get_array(inputs[port]).tobytes() for port in ports])
