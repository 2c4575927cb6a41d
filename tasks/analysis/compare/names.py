"""Finds the names of source nodes in the names that ATC gives to kernels."""

import re
from collections.abc import Iterable, Iterator

# An inserted conversion, the wrapper of a node that the parser expanded, or the subgraph of a FixPipe fusion.
_GENERATED_PREFIX = re.compile(r"trans_[A-Za-z]+_\d+|PartitionedCall_|function_graph_\d+/")
_GENERATED_SUFFIX = re.compile(r"_[A-Z][A-Za-z0-9]*?(?:_\d+|$)")  # such as _SplitV_2 or _BNInferenceD
_NUMBER_CONTINUATION = re.compile(r"[_.]?\d")  # Mul is not the node in Mul_1, nor Conv_1 the one in Conv_12
_NAME_START = re.compile(r"[/A-Z]")
_ROOT_SCOPE = re.compile(r"/[^/]+(?=/)")


class NodeNameIndex:
    """ATC names a fused kernel by joining the names of its nodes, with no separator."""

    def __init__(self, node_names: Iterable[str]) -> None:
        self._nodes = {name: name for name in node_names}
        # A model that was exported inside a wrapper module has one more scope in every name.
        scopes = {match and match[0] for match in map(_ROOT_SCOPE.match, self._nodes)}
        if len(scopes) == 1 and (scope := scopes.pop()):
            self._nodes = {name.removeprefix(scope): name for name in self._nodes} | self._nodes
        self._lengths = sorted({len(name) for name in self._nodes if name}, reverse=True)

    def _match_longest_name(self, text: str, start: int) -> str:
        for length in self._lengths:
            name = text[start : start + length]
            if name in self._nodes and not _NUMBER_CONTINUATION.match(text, start + len(name)):
                return name
        return ""

    def _iterate_nodes(self, text: str) -> Iterator[str]:
        index = 0
        while index < len(text):
            if name := self._match_longest_name(text, index):
                yield self._nodes[name]
                index += len(name)
                if suffix := _GENERATED_SUFFIX.match(text, index):
                    index = suffix.end()
            elif prefix := _GENERATED_PREFIX.match(text, index):
                index = prefix.end()
            else:
                start = _NAME_START.search(text, index + 1)
                index = start.start() if start else len(text)

    def find_nodes(self, kernel_name: str, original_ops: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the known nodes that `kernel_name` or one of its `original_ops` contains."""
        texts = (kernel_name, *original_ops)
        return tuple(dict.fromkeys(node for text in texts for node in self._iterate_nodes(text)))
