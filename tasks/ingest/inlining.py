"""Replaces calls of functions with their bodies, whose nodes and tensors are named after the call.

`onnx.inliner` drops the default values of attributes. The inliner of onnx-ir omits the call's name, has no
limit on the number of nodes, and rejects a function that imports another opset version than the model.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_NESTING, MAX_NODES, check_limit
from ...data.storage.names import UniqueNames
from ...simulator.ops.registry import find_op

Functions = Mapping[tuple[str, str, str], FunctionProto]  # by domain, name and overload
_MAX_CALL_DEPTH = 4 * MAX_NESTING


def _iterate_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _bind_node(
    node: NodeProto, rename: Callable[[str], str], attributes: Mapping[str, AttributeProto]
) -> None:
    """Rename the tensors of `node`, and replace its attribute references with `attributes`."""
    node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
    for graph in _iterate_subgraphs(node):
        for tensor in (*graph.input, *graph.output, *graph.initializer):
            tensor.name = rename(tensor.name)
        for inner_node in graph.node:
            _bind_node(inner_node, rename, attributes)
    for reference in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
        if argument := attributes.get(reference.ref_attr_name):
            name = reference.name
            reference.CopyFrom(argument)
            reference.name = name
        else:
            node.attribute.remove(reference)


def _count_inlined_nodes(
    nodes: Iterable[NodeProto], functions: Functions, counts: dict[tuple[str, str, str], int], depth: int = 0
) -> int:
    """Return the number of `nodes` after inlining, without expanding a call. `counts` caches each body's."""
    total = 0
    for node in nodes if depth <= _MAX_CALL_DEPTH else ():  # `Inliner` rejects deeper calls
        key = (node.domain, node.op_type, node.overload)
        if key in functions and key not in counts:
            counts[key] = 0  # `Inliner` rejects recursion
            counts[key] = _count_inlined_nodes(functions[key].node, functions, counts, depth + 1)
        total += counts.get(key, 1)
        for graph in _iterate_subgraphs(node):
            total += _count_inlined_nodes(graph.node, functions, counts, depth + 1)
    return total


class Inliner:
    def __init__(self, functions: Functions) -> None:
        self.functions, self._prefixes, self._node_count = functions, UniqueNames(), 0

    def instantiate_function(
        self, call: NodeProto, function: FunctionProto, call_name: str
    ) -> list[NodeProto]:
        prefix = self._prefixes.reserve_name(call_name)
        self._node_count += len(function.node) + 1
        check_limit("The number of nodes in the model's function calls", self._node_count, MAX_NODES)
        actual_names = dict.fromkeys(("", *function.input), "")
        actual_names.update(zip(function.input, call.input, strict=False))
        # An output needs a copy if it is also an input or another output.
        copies = [
            NodeProto(op_type="Identity", input=[actual_names[formal]], output=[actual])
            for formal, actual in zip(function.output, call.output, strict=False)
            if actual and actual_names.setdefault(formal, actual) != actual
        ]
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in function.node]
        for node in nodes:
            _bind_node(node, lambda name: actual_names.get(name, f"{prefix}::{name}"), attributes)
        for node in nodes + copies:
            node.name = f"{prefix}/{node.name or node.op_type}"
        return nodes + copies

    def _expand_calls(self, nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        for node in nodes:
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                if depth > _MAX_CALL_DEPTH:
                    raise InvalidInputError(
                        ErrorCode.BAD_MODEL,
                        f"Function {node.op_type!r} calls itself, or is nested more than {depth - 1} calls "
                        "deep. Export the model without functions.",
                    )
                body = self.instantiate_function(node, function, node.name or node.op_type)
                yield from self._expand_calls(body, depth + 1)
                continue
            for graph in _iterate_subgraphs(node):
                self.inline_calls(graph, depth + 1)
            yield node

    def inline_calls(self, graph: GraphProto, depth: int = 0) -> None:
        expanded = GraphProto(node=list(self._expand_calls(graph.node, depth)))
        graph.ClearField("node")
        graph.MergeFrom(expanded)


def inline_functions(model: ModelProto) -> None:
    """Inline the functions of `model`, except those that the user has registered as ops."""
    functions = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
        if not find_op(f"{function.domain}.{function.name}")
    }
    node_count = _count_inlined_nodes(model.graph.node, functions, {})
    check_limit("The number of nodes after inlining the model's functions", node_count, MAX_NODES)
    Inliner(functions).inline_calls(model.graph)
    # A model whose graph only calls functions may omit the default opset.
    domains = {opset.domain for opset in model.opset_import}
    model.opset_import.extend(
        opset
        for function in functions.values()
        for opset in function.opset_import
        if opset.domain not in domains
    )
