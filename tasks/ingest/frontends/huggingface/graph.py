"""The graph of one step. Its sizes name the model's axes, so that `tasks.partition` can divide them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, NamedTuple

OPSET = 23
SLICE_END = 1 << 62
EXPERT_PLACEHOLDER = "{expert}"
_ITEM_SIZES = {"int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}


def _count_groups(size: int, group_size: int) -> int:
    """Return the number of equal groups in `size` elements. They grow if `group_size` does not divide it."""
    return next(count for count in range(-(-size // group_size), -1, -1) if not size or size % count == 0)


class Axis(NamedTuple):
    """A set of equal units that can be on different ranks, such as attention heads."""

    kind: Literal["heads", "kv_heads", "channels", "vocabulary", "experts", "expert_channels"]
    unit_count: int


class Extent(NamedTuple):
    """A size that is proportional to the units of `axis` that a rank holds."""

    axis: Axis
    unit_size: int = 1
    divisor: int = 1  # for packed elements, and for groups of elements

    def compute_size(self, unit_count: int) -> int:
        return _count_groups(unit_count * self.unit_size, self.divisor)


class Interval(NamedTuple):
    """The part of a dimension that one rank holds. Elements from `full_size` on are zero padding."""

    start: int
    stop: int
    full_size: int


Dim = int | Extent | Interval


def get_size(dim: Dim) -> int:
    if isinstance(dim, Extent):
        return dim.compute_size(dim.axis.unit_count)
    return dim.stop - dim.start if isinstance(dim, Interval) else dim


def divide_dim(dim: int | Extent, divisor: int) -> int | Extent:
    return dim._replace(divisor=divisor) if isinstance(dim, Extent) else _count_groups(dim, divisor)


class Parameter(NamedTuple):
    """A tensor of the checkpoint. With EXPERT_PLACEHOLDER in `name`, axis 0 stacks one for each expert."""

    name: str
    shape: tuple[Dim, ...]


class Weight(NamedTuple):
    """The concatenation of `parameters` along `axis`."""

    name: str
    dtype: str
    parameters: tuple[Parameter, ...]
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = list(map(get_size, self.parameters[0].shape))
        sizes[self.axis] = sum(get_size(parameter.shape[self.axis]) for parameter in self.parameters)
        return tuple(sizes)

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * _ITEM_SIZES[self.dtype]


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[Dim, ...]
    kind: Literal["activation", "cache", "state"] = "activation"

    @property
    def byte_count(self) -> int:
        return prod(map(get_size, self.shape)) * _ITEM_SIZES[self.dtype]


class Constant(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: tuple[Dim | float, ...]


Role = Literal["", "lookup", "sum", "linear", "logits", "gating", "routing", "expert_product", "combination"]
"""What partitioning must know about a node. Any other node computes its own part from its own inputs.

lookup: input 1 indexes the vocabulary axis of input 0.
sum: it sums over a divisible axis, then adds the input that `bias` names.
linear: an Add, or a Mul by input 1. It can precede the reduction of a partial sum.
logits: the last axis of its output is the vocabulary.
gating, routing, expert_product, combination: the steps of a mixture of experts, in this order.
"""


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    layer_index: int  # the embedding belongs to the first layer, and the head to the last
    role: Role = ""
    bias: str = ""


@dataclass
class StepGraph:
    """`nodes` are in execution order. A node's first output has the node's name."""

    dtype: str
    token_count: int
    hidden_size: int
    logit_row_count: int = 0
    inputs: dict[str, Input] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    layer_index: int = 0  # of the nodes that `add_node` appends
    _node_names: set[str] = field(default_factory=set, repr=False)

    def add_node(
        self,
        name: str,
        op: str,
        *inputs: str,
        output_count: int = 1,
        role: Role = "",
        bias: str = "",
        **attributes: Any,
    ) -> tuple[str, ...]:
        """Return the names of the outputs. A `name` that is in use gets a suffix."""
        while name in self._node_names:
            name += "_"
        self._node_names.add(name)
        outputs = (name, *(f"{name}:{index}" for index in range(1, output_count)))
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        self.nodes.append(Node(name, op, inputs, outputs, attributes, self.layer_index, role, bias))
        return outputs

    def apply_op(self, name: str, op: str, *inputs: str, **arguments: Any) -> str:
        """Like `add_node`, for a node with one output."""
        return self.add_node(name, op, *inputs, **arguments)[0]

    def add_constant(
        self,
        name: str,
        values: Iterable[Dim | float],
        dtype: str = "int64",
        shape: tuple[int, ...] | None = None,
    ) -> str:
        """`shape` is that of a vector by default. One value fills any shape."""
        values = tuple(values)
        self.constants[name] = Constant(name, dtype, (len(values),) if shape is None else shape, values)
        return name

    def reshape_tensor(self, name: str, tensor: str, *shape: Dim) -> str:
        return self.apply_op(name, "Reshape", tensor, self.add_constant(f"{name}/shape", shape))

    def slice_tensor(self, name: str, tensor: str, axis: int, start: Dim, stop: Dim) -> str:
        arguments = {"starts": start, "ends": stop, "axes": axis}
        constants = (self.add_constant(f"{name}/{key}", [value]) for key, value in arguments.items())
        return self.apply_op(name, "Slice", tensor, *constants)

    def split_tensor(self, name: str, tensor: str, axis: int, *sizes: Dim) -> tuple[str, ...]:
        sizes_name = self.add_constant(f"{name}/sizes", sizes)
        return self.add_node(name, "Split", tensor, sizes_name, output_count=len(sizes), axis=axis)

    def gather_rows(self, name: str, tensor: str, indices: Iterable[int]) -> str:
        return self.apply_op(name, "Gather", tensor, self.add_constant(f"{name}/indices", indices, "int32"))

    def remove_unused_constants(self) -> None:
        used_names = {name for node in self.nodes for name in node.inputs}
        self.weights = {name: weight for name, weight in self.weights.items() if name in used_names}
        self.constants = {name: constant for name, constant in self.constants.items() if name in used_names}


def merge_graphs(graphs: Iterable[StepGraph]) -> StepGraph:
    """Join partitioned graphs whose names have different prefixes. The result cannot be partitioned."""
    merged = StepGraph("", 0, 0)
    for graph in graphs:
        merged.inputs |= graph.inputs
        merged.weights |= graph.weights
        merged.constants |= graph.constants
        merged.nodes += graph.nodes
        merged.outputs += graph.outputs
    return merged


def _resolve_value(value: Any) -> Any:
    return get_size(value) if isinstance(value, Extent | Interval) else value


def convert_to_graph_file(graph: StepGraph) -> dict[str, Any]:
    """Return the JSON object of a graph file. Its weights have shapes, but no values."""
    constants: list[dict[str, Any]] = [
        {"name": weight.name, "dtype": weight.dtype, "shape": weight.shape, "shape_only": True}
        for weight in graph.weights.values()
    ]
    for name, dtype, shape, values in graph.constants.values():
        numbers = list(map(_resolve_value, values))
        constants.append(
            {
                "name": name,
                "dtype": dtype,
                "shape": shape,
                "values": numbers[0] if len(numbers) == 1 else numbers,
            }
        )
    return {
        "npuflow_graph": 1,
        "opset": OPSET,
        "inputs": [
            {"name": name, "dtype": dtype, "shape": list(map(get_size, shape))}
            for name, dtype, shape, _ in graph.inputs.values()
        ],
        "constants": constants,
        "nodes": [
            {
                "name": node.name,
                "op": node.op,
                "inputs": node.inputs,
                "outputs": node.outputs,
                "attributes": {name: _resolve_value(value) for name, value in node.attributes.items()},
            }
            for node in graph.nodes
        ],
        "outputs": graph.outputs,
    }


def format_graph_file(graph: StepGraph) -> str:
    return json.dumps(convert_to_graph_file(graph))
