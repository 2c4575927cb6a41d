"""Distinguishes the harmless overflow of an attention mask from other overflows."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from ...data.tables.graph import Binding, Node
from ...simulator.host.graph import HostGraph
from ..common.step_names import iterate_step_inputs

_LOWEST_SCORE = -1000.0  # a row with a score above this gives no weight to one at fp16's lower end


def has_unmasked_score_in_every_row(scores: np.ndarray, axes: tuple[int, ...]) -> bool:
    """Return whether each row has an unmasked score, so that masked values do not affect a Softmax."""
    return bool((scores.max(axes) > _LOWEST_SCORE).all())


class MaskTracer:
    def __init__(self, graph: HostGraph) -> None:
        self.graph = graph

    @cached_property
    def _readers(self) -> dict[int, list[tuple[Node, int] | None]]:
        """The (node, step) pairs that read each buffer. None is a reader that depends on exact values."""
        readers: dict[int, list[tuple[Node, int] | None]] = defaultdict(list)
        for node, step, tensor in iterate_step_inputs(self.graph):
            mask_port = self.graph.get_kernel(node).ops[step].mask_port
            is_other_input = mask_port and node.inputs[mask_port:][:1] != (tensor.id,)
            readers[tensor.buffer].append(None if is_other_input else (node, step))
        for binding in self.graph.tables.read_rows(Binding):
            if binding.direction == "output":
                readers[binding.buffer].append(None)
        return readers

    def _list_consumers(self, node: Node, step: int) -> list[tuple[Node, int] | None]:
        steps = self.graph.get_kernel(node).steps
        if step == len(steps) - 1:
            return self._readers[self.graph.tensors[node.outputs[0]].buffer]
        return [(node, index) for index, later in enumerate(steps) if len(node.inputs) + step in later.args]

    def find_softmax_consumers(self, node: Node, step: int) -> set[int]:
        """Return the Softmax nodes that the result of `step` reaches; none if it reaches any other op."""
        pending, seen, softmaxes = list(self._list_consumers(node, step)), set(), set()
        while pending:
            if (reader := pending.pop()) is None:
                return set()
            consumer, consumer_step = reader
            op = self.graph.get_kernel(consumer).ops[consumer_step]
            if op.ignores_masked_scores:
                softmaxes.add(consumer.id)
            elif not op.preserves_mask:
                return set()
            elif (consumer.id, consumer_step) not in seen:
                seen.add((consumer.id, consumer_step))
                pending += self._list_consumers(consumer, consumer_step)
        return softmaxes
