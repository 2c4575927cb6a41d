"""The rules for a whole ONNX file: its domains, its node names and its functions."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx

from ....data.chips.atc_parsers import DEFAULT_DOMAIN, get_parser_opsets
from ....data.errors import ErrorCode, InvalidInputError
from ....data.tables.atc_issues import AtcIssue
from .rules import describe_nodes

_GE_EVIDENCE = "the ONNX parser in hicann/ge"


def read_opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {entry.domain or DEFAULT_DOMAIN: entry.version for entry in model.opset_import}


def _list_graph_nodes(model: onnx.ModelProto) -> list[list[onnx.NodeProto]]:
    """Return the nodes of the main graph, then those of each subgraph."""
    # A slice of a repeated field is several times faster than its iterator.
    graphs = [model.graph.node[:]]
    for nodes in graphs:
        graphs += [
            attribute.g.node[:]
            for node in nodes
            for attribute in node.attribute[:]
            if attribute.HasField("g")
        ]
    return graphs


def _report_duplicate_names(graphs: Iterable[list[onnx.NodeProto]]) -> Iterator[AtcIssue]:
    counters = (Counter([node.name for node in nodes]) for nodes in graphs)
    if names := [name for counter in counters for name, count in counter.items() if name and count > 1]:
        other_names = f", and so are {len(names) - 1:,} more names" if len(names) > 1 else ""
        yield AtcIssue(
            ErrorCode.ATC_REJECTS,
            "duplicate_name",
            f"ATC rejects duplicate node names (E13009): {names[0]!r} is used more than once{other_names}",
            "Give each node a unique name, or an empty one",
            _GE_EVIDENCE,
            tuple(names),
        )


def _report_domains(nodes: list[onnx.NodeProto], opsets: dict[str, int]) -> Iterator[AtcIssue]:
    node_domains = {node.domain for node in nodes if node.op_type != "Constant"}
    used_domains = {domain or DEFAULT_DOMAIN for domain in node_domains}
    for domain in sorted(used_domains - opsets.keys()):
        yield AtcIssue(
            ErrorCode.ATC_REJECTS,
            "missing_domain",
            f"ATC rejects the nodes of the domain {domain}, because the model does not import it",
            f"Add {domain} to opset_import",
            _GE_EVIDENCE,
            domain=domain,
        )
    if len(opsets) > 1 and "" in node_domains:
        extra_domains = [domain for domain in opsets if domain != DEFAULT_DOMAIN]
        yield AtcIssue(
            ErrorCode.EXTRA_OPSET_DOMAIN,
            "extra_domain",
            "ATC up to CANN 9.2.0-beta.1 rejects a model that imports more than one domain (E16005), and "
            f"this one also imports {', '.join(extra_domains)}",
            (
                f"Set the domain of every standard node to {DEFAULT_DOMAIN!r}"
                if used_domains.intersection(extra_domains)
                else "Remove the unused domains from opset_import"
            )
            + ", or use CANN 9.2.0-beta.2 or later",
            _GE_EVIDENCE,
        )


def _report_function_calls(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> Iterator[AtcIssue]:
    functions = {
        (function.domain, function.name)
        for function in model.functions
        if not get_parser_opsets(function.name, function.domain)
    }
    if functions and (calls := [node for node in nodes if (node.domain, node.op_type) in functions]):
        names = tuple(node.name or node.op_type for node in calls)
        yield AtcIssue(
            ErrorCode.ATC_NO_PARSER,
            "local_function",
            "ATC has no known parser for calls of the model's own functions: "
            + describe_nodes(f"{calls[0].domain}.{calls[0].op_type}", names),
            "Inline them with onnx.inliner.inline_local_functions",
            f"inferred from {_GE_EVIDENCE}, which looks up every node in its parser table",
            names,
        )


def _reject_invalid_names(nodes: list[onnx.NodeProto]) -> None:
    for node in nodes:
        for name in (node.name, *node.input[:], *node.output[:]):
            if isinstance(name, bytes):  # protobuf returns a string field as bytes if it is not UTF-8
                message = f"The name {name!r} at a {node.op_type} node is not UTF-8, which ONNX requires."
                raise InvalidInputError(ErrorCode.BAD_MODEL, f"{message} Export the model with UTF-8 names.")


def find_model_issues(model: onnx.ModelProto) -> list[AtcIssue]:
    """Return the issues of `model` as a whole. Its functions must not be inlined yet."""
    graphs = _list_graph_nodes(model)
    nodes = [node for graph_nodes in graphs for node in graph_nodes]
    _reject_invalid_names(nodes)
    return [
        *_report_domains(nodes, read_opsets(model)),
        *_report_duplicate_names(graphs),
        *_report_function_calls(model, nodes),
    ]
