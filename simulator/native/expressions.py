"""Elementwise expressions, whose leaves are views and scalars."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...data.tensors.formats import Shape
from .views import View


@dataclass(eq=False, slots=True)
class Expression:
    shape: Shape
    operation: tuple[str, ...] = ()  # a key of OPCODES; empty for a leaf
    operands: tuple[Expression, ...] = ()
    view: View | None = None
    scalar: float = 0
    range_index: int = 0

    def replace_with_view(self, view: View) -> None:
        """Make every expression that uses this one read its stored values."""
        self.operation, self.operands, self.view = (), (), view

    def list_nodes(self) -> list[Expression]:
        """Return each node once, after its operands."""
        nodes: dict[Expression, None] = {}

        def visit_node(node: Expression) -> None:
            if node not in nodes:
                for operand in node.operands:
                    visit_node(operand)
                nodes[node] = None

        visit_node(self)
        return list(nodes)

    def transform_views(self, shape: Shape, transform: Callable[[View], View | None]) -> Expression | None:
        """Apply `transform`, which results in `shape`, to each leaf. Return None if it fails for one."""
        results: dict[Expression, Expression] = {}
        for node in self.list_nodes():
            view = node.view and transform(node.view.broadcast_to(self.shape))
            if node.view and not view:
                return None
            operands = tuple(results[operand] for operand in node.operands)
            results[node] = replace(node, shape=shape, operands=operands, view=view)
        return results[self]


def load_view(view: View) -> Expression:
    return Expression(view.shape, view=view)
