"""Tensor and expert parallelism: divides the axes of a graph, and inserts the required collectives."""

from ...data.tensors.dtypes import ONNX_NUMBERS
from ..ingest.frontends.huggingface.graph import Interval, Node, StepGraph
from .experts import create_exchange
from .placement import RankPlacement

_MAX_INT32 = (1 << 31) - 1


class _Sharder:
    def __init__(
        self, source: StepGraph, placement: RankPlacement, family: str, assumes_uniform_routing: bool
    ) -> None:
        self.placement, self.shard_count = placement, placement.parallelism.tensor_parallel_size
        self.graph = graph = StepGraph(
            source.dtype, source.token_count, source.hidden_size, source.logit_row_count
        )
        for name, tensor in source.inputs.items():
            graph.inputs[name] = tensor._replace(shape=self._resolve_dims(tensor.shape))
        for name, constant in source.constants.items():
            graph.constants[name] = constant._replace(values=self._resolve_dims(constant.values))
        for name, weight in source.weights.items():
            parameters = (part._replace(shape=self._resolve_dims(part.shape)) for part in weight.parameters)
            graph.weights[name] = weight._replace(parameters=tuple(parameters))
        product = next((node for node in source.nodes if node.role == "expert_product"), None)
        self.exchange = product and create_exchange(
            graph, placement, product, family, assumes_uniform_routing
        )
        self._replacements: dict[str, str] = {}
        self._partial_layers: dict[str, int] = {}  # the layer of each tensor that is a partial sum

    def _resolve_dims(self, dims: tuple) -> tuple:
        return tuple(map(self.placement.resolve_dim, dims))

    def get_complete_tensor(self, name: str) -> str:
        """Return the tensor that has the whole value of `name`. A partial sum is reduced at its first use."""
        tensor = self._replacements.get(name, name)
        if tensor in self._partial_layers:
            self.graph.layer_index = self._partial_layers.pop(tensor)
            tensor = self.placement.apply_collective(self.graph, "HcomAllReduce", tensor, "tensor")
            self._replacements[name] = tensor
        return tensor

    def _get_vocabulary(self, weight_name: str) -> Interval:
        interval = self.graph.weights[weight_name].parameters[0].shape[0]
        assert isinstance(interval, Interval)
        return interval

    def _rewrite_lookup(self, node: Node) -> str:
        """Each rank looks up the ids in its own part of the vocabulary, and returns zeros for the others.

        The last rank has no upper bound, so an id beyond the padded vocabulary faults, as on one device.
        """
        graph, name, (weight, token_ids) = self.graph, node.name, node.inputs
        start, stop, _ = self._get_vocabulary(weight)
        first_id = graph.add_constant(f"{name}/first_id", [start], "int32", ())
        is_last = self.placement.shard == self.shard_count - 1
        last_id = graph.add_constant(f"{name}/last_id", [_MAX_INT32 if is_last else stop - 1], "int32", ())
        clipped_ids = graph.apply_op(f"{name}/clipped_ids", "Clip", token_ids, first_id, last_id)
        mask = graph.apply_op(f"{name}/is_local", "Equal", token_ids, clipped_ids)
        mask = graph.apply_op(f"{name}/mask", "Cast", mask, to=ONNX_NUMBERS[graph.dtype])
        local_ids = graph.apply_op(f"{name}/local_ids", "Sub", clipped_ids, first_id)
        graph.nodes.append(node._replace(inputs=(weight, local_ids)))
        return graph.apply_op(
            f"{name}/masked", "Mul", name, graph.reshape_tensor(f"{name}/mask_rows", mask, -1, 1)
        )

    def _gather_logits(self, node: Node) -> str:
        graph, name, row_count = self.graph, node.name, self.graph.logit_row_count
        start, stop, vocab_size = self._get_vocabulary(node.inputs[1])
        graph.nodes.append(node)
        logits = self.placement.apply_collective(graph, "HcomAllGather", name, "tensor")
        logits = graph.reshape_tensor(f"{name}/shards", logits, self.shard_count, row_count, -1)
        logits = graph.apply_op(f"{name}/rows", "Transpose", logits, perm=[1, 0, 2])
        logits = graph.reshape_tensor(f"{name}/vocabulary", logits, row_count, -1)
        if (stop - start) * self.shard_count > vocab_size:
            return graph.slice_tensor(f"{name}/unpadded", logits, 1, 0, vocab_size)
        return logits

    def _rewrite_node(self, node: Node) -> tuple[str, bool]:
        """Append the replacement of `node`. Return its first output, and whether that is a partial sum."""
        match node.role:
            case "lookup" if self.shard_count > 1:
                return self._rewrite_lookup(node), True
            case "logits" if self.shard_count > 1:
                return self._gather_logits(node), False
            case "combination" if self.exchange:
                return self.exchange.rewrite_combination(node), self.exchange.returns_partial_sum
            case "gating" if self.exchange:
                self.exchange.rewrite_gating(node)
            case "routing" if self.exchange:
                self.exchange.rewrite_routing(node)
            case "expert_product" if self.exchange:
                self.exchange.rewrite_product(node)
            case "sum" if node.bias and self.placement.shard:  # the first shard adds the bias for all
                self.graph.nodes.append(node._replace(inputs=node.inputs[:-1]))
            case _:
                self.graph.nodes.append(node)
        return node.name, node.role == "sum"

    def append_node(self, node: Node) -> None:
        inputs = tuple(self._replacements.get(name, name) for name in node.inputs)
        terms = inputs[:1] if node.op == "Mul" else inputs
        keeps_partial_sum = node.role == "linear" and all(term in self._partial_layers for term in terms)
        if not keeps_partial_sum:
            inputs = tuple(map(self.get_complete_tensor, node.inputs))
        self.graph.layer_index = node.layer_index
        attributes = {name: self.placement.resolve_dim(value) for name, value in node.attributes.items()}
        output, is_partial = self._rewrite_node(node._replace(inputs=inputs, attributes=attributes))
        self._replacements[node.name] = output
        if is_partial or keeps_partial_sum:
            self._partial_layers[output] = node.layer_index


def shard_graph(
    source: StepGraph, placement: RankPlacement, family: str, assumes_uniform_routing: bool = False
) -> StepGraph:
    """Return one rank's part of `source`, with the same outputs. `family` selects the exchange for experts.

    With `assumes_uniform_routing`, messages between experts have their expected sizes, for timing only.
    """
    sharder = _Sharder(source, placement, family, assumes_uniform_routing)
    for node in source.nodes:
        sharder.append_node(node)
    sharder.graph.outputs = list(map(sharder.get_complete_tensor, source.outputs))
    sharder.graph.remove_unused_constants()
    return sharder.graph
