"""The form of a rule for one node, and the evaluation of a list of such rules."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ....data.chips.atc_parsers import DEFAULT_DOMAIN
from ....data.errors import ErrorCode
from ....data.tables.atc_issues import AtcIssue
from ....data.tables.base import NONE
from ....data.tables.source import SourceNode

Opsets = Mapping[str, int]  # by domain; the default domain is "ai.onnx"
NodesByOp = Mapping[str, Sequence[str]]  # node names by `SourceNode.op`

_CAUSE_TEMPLATES = {
    ErrorCode.ATC_REJECTS: "ATC rejects {nodes}: {detail}",
    ErrorCode.ATC_CRASH: "ATC crashes or fails on {nodes}: {detail}",
    ErrorCode.ATC_DROPS_ATTRIBUTE: "ATC ignores {detail} in {nodes}, so the outputs on a card may be wrong",
    ErrorCode.ATC_DOCUMENTED_LIMIT: "ATC may not support {nodes}: {detail}",
}


@lru_cache(maxsize=1024)
def _decode_attributes(text: str) -> Mapping[str, Any]:
    return json.loads(text)


class NodeView:
    """A source node with its decoded attributes, which include the defaults of its schema."""

    def __init__(self, source: SourceNode) -> None:
        self.source, self.attrs = source, _decode_attributes(source.attributes)

    def has_input(self, port: int) -> bool:
        return port < len(self.source.inputs) and self.source.inputs[port] != NONE


class NodeRule[View: NodeView](NamedTuple):
    code: ErrorCode
    name: str
    ops: str  # separated by spaces
    find_violation: Callable[[View], Any]  # returns a description, or a false value if the node complies
    remedy: str
    evidence: str


def split_op(qualified_op: str) -> tuple[str, str]:
    """Return the op type and the domain of a `SourceNode.op`."""
    domain, _, op = qualified_op.rpartition(".")
    return op, domain or DEFAULT_DOMAIN


def describe_nodes(op: str, names: Sequence[str]) -> str:
    return f"node {names[0]!r} ({op})" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def group_node_names(nodes: Iterable[SourceNode]) -> dict[str, list[str]]:
    names_by_op = defaultdict(list)
    for node in nodes:
        names_by_op[node.op].append(node.name)
    return names_by_op


def apply_node_rules[View: NodeView](
    rules: Sequence[NodeRule[View]],
    nodes: Iterable[SourceNode],
    create_view: Callable[[SourceNode], View],
    opsets: Opsets,
) -> list[AtcIssue]:
    """Return one issue for each rule and op type with a violation. It describes the first such node."""
    rules_by_op, violations = defaultdict(list), {}
    for rule in rules:
        for op in rule.ops.split():
            rules_by_op[op].append(rule)
    for node in nodes:
        if node.op in rules_by_op:
            view = create_view(node)
            for rule in rules_by_op[node.op]:
                if detail := rule.find_violation(view):
                    violations.setdefault((rule, node.op), (detail, []))[1].append(node.name)
    return [
        AtcIssue(
            rule.code,
            rule.name,
            _CAUSE_TEMPLATES[rule.code].format(nodes=describe_nodes(op, names), detail=detail),
            rule.remedy,
            rule.evidence,
            tuple(names),
            op,
            DEFAULT_DOMAIN,
            opsets.get(DEFAULT_DOMAIN, NONE),
        )
        for (rule, op), (detail, names) in violations.items()
    ]
