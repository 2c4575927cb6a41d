"""The intermediate representation (IR): a graph that the passes rewrite in place."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...data.graph.hints import NO_HINTS, Hints
from ...data.tables.base import NONE
from ...data.tables.graph import Engine
from ...data.tables.source import Recipe
from ...data.tensors.formats import ND, UNKNOWN, Shape
from ...simulator.ops.base import Attrs, Op, Operand
from ...simulator.ops.pseudo import PseudoOp, get_pseudo_op
from ...simulator.ops.registry import find_op
from .constants import ConstantEvaluator

MAX_STEPS = 16  # of one kernel; each step keeps a tile in the unified buffer


@dataclass(eq=False, slots=True)
class Value:
    name: str
    shape: Shape
    dtype: str
    format: str = ND
    groups: int = 1
    recipe: int = NONE  # set on constants
    base: Value | None = None  # the value whose storage a view, a slice or a branch's result shares
    offset: int = 0  # in bytes, from the start of `base`
    origin_dtype: str = ""  # the dtype in the model
    is_on_host: bool = False  # the host computes it from dynamic shapes

    def __post_init__(self) -> None:
        self.origin_dtype = self.origin_dtype or self.dtype

    @property
    def is_constant(self) -> bool:
        return self.recipe != NONE

    @property
    def has_dynamic_shape(self) -> bool:
        return UNKNOWN in self.shape

    @property
    def size(self) -> int:
        return UNKNOWN if self.has_dynamic_shape else prod(self.shape)

    @property
    def operand(self) -> Operand:
        return Operand(self.shape, self.dtype, self.format, self.groups)


class ControlFacts(NamedTuple):
    """The fields of a `ControlFlow` row, before nodes and tensors have ids."""

    branches: tuple[int, ...] = ()
    trip_count: int = NONE
    limits: tuple[Value, ...] = ()


@dataclass(eq=False, slots=True)
class Node:
    name: str
    op: Op
    attrs: Attrs
    inputs: list[Any]  # values, and None for an absent optional input
    outputs: list[Value]
    sources: list[str]  # the names of the model's nodes that it computes
    hints: Hints = NO_HINTS
    is_pinned: bool = False  # it is never fused, folded or eliminated, as when a graph file gives it hints
    engine: Engine = "aicore"
    fused_steps: list[Node] = field(default_factory=list)  # the nodes that follow it inside its kernel
    extra_outputs: Sequence[Value] = ()  # the input of its last fused step, if the kernel writes it too
    subgraphs: list[Graph] = field(default_factory=list)
    control_inputs: list[Node] = field(default_factory=list)
    thread: int = NONE
    dynamic_reason: str = ""  # why its output shapes are dynamic although its input shapes are static
    control_facts: ControlFacts | None = None  # set on loops and branches

    @property
    def has_dynamic_shape(self) -> bool:
        for value in self.inputs + self.outputs:
            if value and UNKNOWN in value.shape:
                return True
        return bool(self.dynamic_reason)

    @property
    def pseudo_op(self) -> PseudoOp:
        return self.op if isinstance(self.op, PseudoOp) else get_pseudo_op("")

    @property
    def is_fusable(self) -> bool:
        return self.engine == "aicore" and not self.is_pinned

    @property
    def steps(self) -> list[Node]:
        return [self, *self.fused_steps]

    @property
    def kernel_outputs(self) -> list[Value]:
        return [*self.fused_steps[-1].outputs, *self.extra_outputs] if self.fused_steps else self.outputs

    @property
    def kernel_inputs(self) -> list[Value]:
        """The node's inputs in port order, then the other values that its fused steps read."""
        inputs = [value for value in self.inputs if value]
        if self.fused_steps:
            results = [step.outputs[0] for step in (self, *self.fused_steps)]
            for step in self.fused_steps:
                for value in step.inputs:
                    if value and value not in results and value not in inputs:
                        inputs.append(value)
        return inputs

    def iterate_read_values(self) -> Iterator[Value]:
        """Yield the values that the kernel reads, and those that its subgraphs read or return."""
        yield from self.kernel_inputs
        for subgraph in self.subgraphs:
            yield from subgraph.outputs
            for node in subgraph.nodes:
                yield from node.iterate_read_values()

    def list_updated_ports(self) -> list[tuple[int, int]]:
        """Return the input port and the output port of each cache that the node has and updates."""
        ports = self.op.list_updated_ports() if self.op.updated_inputs else ()
        return [(port, output) for port, output in ports if any(self.inputs[port : port + 1])]

    def list_constant_value_ports(self) -> list[int]:
        """Return the ports of the constants whose data the op reads at compile time."""
        op = self.op
        return [
            port
            for port, value in enumerate(self.inputs if op.value_inputs else ())
            if value and value.recipe != NONE and op.input_name(port) in op.value_inputs
        ]


@dataclass(eq=False, slots=True)
class Graph:
    nodes: list[Node] = field(default_factory=list)  # in topological order
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def iterate_graphs(self) -> Iterator[Graph]:
        """Yield this graph, then all its subgraphs, depth first."""
        yield self
        for node in self.nodes:
            if node.subgraphs:  # faster than an empty loop
                for subgraph in node.subgraphs:
                    yield from subgraph.iterate_graphs()

    def list_all_nodes(self) -> list[Node]:
        """Return the nodes of this graph and of all its subgraphs."""
        return list(chain.from_iterable(graph.nodes for graph in self.iterate_graphs()))


class LoopSubgraphs(NamedTuple):
    """The subgraphs of a loop node, whose outputs are the loop's state."""

    initializer: Graph  # copies the initial values into the state
    condition: Graph
    body: Graph  # computes the next state
    carry: Graph  # copies the next state into the state


Consumers = dict[Value, list[Node | Graph]]


def get_op(name: str) -> Op:
    """Return an op that the compiler inserts, and that is therefore always registered."""
    op = find_op(name)
    assert op, name
    return op


def create_copy_node(owner_name: str, value: Value, copy: Value, sources: list[str]) -> Node:
    return Node(f"{owner_name}/copy", get_op("MemcpyAsync"), {}, [value], [copy], sources)


def map_consumers(root: Graph) -> Consumers:
    """Map each value to the nodes that read it, once per use, and to the graphs that return it."""
    consumers: Consumers = defaultdict(list)
    for graph in root.iterate_graphs():
        for node in graph.nodes:
            for value in node.kernel_inputs if node.fused_steps else node.inputs:
                if value:
                    consumers[value].append(node)
        for value in graph.outputs:
            consumers[value].append(graph)
    return consumers


def _contains_collective(node: Node) -> bool:
    nested_nodes = (inner for subgraph in node.subgraphs for inner in subgraph.list_all_nodes())
    return any(inner.is_pinned and inner.op.unit == "collective" for inner in nested_nodes)


def remove_dead_nodes(graph: Graph, live_values: set[Value]) -> None:
    """Keep the nodes that are pinned or communicate, and those that they or a live value depend on."""
    live_values.update(graph.outputs)
    live_nodes = []
    for node in reversed(graph.nodes):
        if node.is_pinned or not live_values.isdisjoint(node.outputs) or _contains_collective(node):
            live_values.update(node.inputs)
            for subgraph in node.subgraphs[::-1]:
                remove_dead_nodes(subgraph, live_values)
            live_nodes.append(node)
    graph.nodes = live_nodes[::-1]


class ConstantFolder:
    """Creates constants as recipes. Their data is computed only when a shape or a pass depends on it."""

    def __init__(self, evaluator: ConstantEvaluator) -> None:
        self.evaluator, self.recipes = evaluator, evaluator.recipes
        self._literals: dict[tuple[str, Shape, bytes], Value] = {}

    def add_recipe(self, name: str, shape: Shape, dtype: str, *fields: Any, **named_fields: Any) -> Value:
        """`fields` and `named_fields` are those of `Recipe` from `source` on."""
        recipe_id = len(self.recipes)
        self.recipes.append(Recipe(recipe_id, dtype, shape, *fields, **named_fields))
        return Value(name, shape, dtype, ND, 1, recipe_id)

    def add_literal(self, name: str, array: np.ndarray) -> Value:
        """Return a constant that holds `array`. Equal arrays share one constant, and its first `name`."""
        dtype, data = array.dtype.name, array.tobytes()
        key = (dtype, array.shape, data)
        if key not in self._literals:
            self._literals[key] = self.add_recipe(name, array.shape, dtype, data=data)
        return self._literals[key]

    def fold_output(self, name: str, node: Node, port: int, operand: Operand) -> Value:
        """Return a constant for output `port` of `node`, whose inputs are all constant."""
        return self.add_recipe(
            name,
            operand.shape,
            operand.dtype,
            op=node.op.name,
            attributes=json.dumps(node.attrs, sort_keys=True),
            inputs=tuple(value.recipe if value else NONE for value in node.inputs),
            output=port,
            node=node.name,
        )

    def apply_op(self, op_name: str, first: Value, *others: Value | None, **attrs: Any) -> Value:
        node = Node(first.name, get_op(op_name), attrs, [first, *others], outputs=[], sources=[])
        return self.fold_output(node.name, node, 0, node.op.infer(attrs, *self.get_operands(node))[0])

    def apply_reshape(self, value: Value, *shape: int) -> Value:
        return self.apply_op("Reshape", value, self.add_literal("shape", np.array(shape, np.int64)))

    def get_array(self, value: Value) -> np.ndarray:
        return self.evaluator.evaluate_recipe(value.recipe)

    def get_operands(self, node: Node) -> list[Operand | None]:
        """Return the inputs of `node` as operands, with data for the constants among its `value_inputs`."""
        operands = [value and value.operand for value in node.inputs]
        for port in node.list_constant_value_ports():
            value = node.inputs[port]
            data = self.get_array(value).tobytes()
            operands[port] = Operand(value.shape, value.dtype, value.format, value.groups, data)
        return operands
