"""Inserts Cast and TransData nodes: each conversion once, directly before its first consumer."""

from ...data.graph.hints import NO_HINTS, Hints
from .ir import Graph, Node, Value, get_op


class Converter:
    """Rebuilds the node list of one graph. A subgraph reuses the conversions of its parent graphs."""

    def __init__(self, graph: Graph, parent: Converter | None = None) -> None:
        self.pending_nodes, graph.nodes = graph.nodes, []
        self.graph, self.parent = graph, parent
        self.producers: dict[Value, Node] = {}
        self._conversions: dict[tuple[object, ...], Value] = {}

    def append_node(self, node: Node) -> None:
        self.graph.nodes.append(node)
        for value in node.kernel_outputs:
            self.producers[value] = node

    def _find_conversion(self, key: tuple[object, ...]) -> Value | None:
        return self._conversions.get(key) or (self.parent._find_conversion(key) if self.parent else None)

    def get_sources(self, value: Value, consumer: Node | None = None) -> list[str]:
        """Return the source nodes for a new node that reads `value` on behalf of `consumer`."""
        owner = consumer or self.producers.get(value)
        return list(owner.sources) if owner else [value.name]

    def convert_value(
        self, value: Value, consumer: Node | None, dtype: str, format: str, groups: int = 1
    ) -> Value:
        """Return `value` in another dtype or format. `consumer` is None for an output of the graph."""
        if value.dtype == dtype and value.format == format and value.groups == groups:
            return value
        # With user-assigned streams, there is no event that would let two nodes share a conversion.
        is_exclusive = consumer and consumer.hints.stream is not None and not value.is_constant
        key = (value, dtype, format, groups, consumer if is_exclusive else None)
        if converted := self._find_conversion(key):
            return converted
        converted = Value(value.name, value.shape, dtype, format, groups, value.recipe)
        converted.origin_dtype, converted.is_on_host = value.origin_dtype, value.is_on_host
        self._conversions[key] = converted
        if not value.is_constant and value.size:
            is_cast = value.dtype != dtype
            op_name, attrs = ("Cast", {"to": dtype}) if is_cast else ("TransData", {})
            converted.name = f"{value.name}/{dtype if is_cast else format}"
            node = Node(
                f"{value.name}/{op_name}",
                get_op(op_name),
                attrs,
                inputs=[value],
                outputs=[converted],
                sources=self.get_sources(value, consumer),
                hints=self.derive_hints(value, consumer),
                is_pinned=True,
            )
            self.append_node(node)
        return converted

    def derive_hints(self, value: Value, consumer: Node | None) -> Hints:
        """Return the hints of a conversion: its owner's stream, and a scope that both its neighbors are in.

        The conversion also takes over the `waits` of `consumer`, because it now reads `value` first.
        """
        producer = self.producers.get(value)
        owner = consumer or producer
        if not owner or owner.hints is NO_HINTS:
            return NO_HINTS
        inherited: dict[str, object] = {"stream": owner.hints.stream}
        for scope in ("super_kernel", "thread_scope"):
            if consumer and producer and getattr(producer.hints, scope) == getattr(consumer.hints, scope):
                inherited[scope] = getattr(consumer.hints, scope)
        if consumer and consumer.hints.waits:
            inherited["waits"] = consumer.hints.waits
            consumer.hints = consumer.hints.model_copy(update={"waits": ()})
        return NO_HINTS.model_copy(update=inherited)
