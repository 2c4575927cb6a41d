"""How tokens reach experts on other ranks. The choice of exchange is that of vllm-ascend."""

from ...data.tensors.dtypes import ONNX_NUMBERS
from ..ingest.frontends.huggingface.graph import Axis, Node, StepGraph
from .placement import RankPlacement

MAX_DECODE_TOKENS = 512
_MIN_A2_DISPATCH_RANKS = 16
_MAX_A2_DISPATCH_EXPERTS = 24
_MAX_DISPATCH_EXPERTS = 256  # a row carries its expert's index as a float, and bfloat16 is exact up to here


class AllGatherExchange:
    """Every rank gets the tokens of all replicas, and applies its own experts or its own channels of them.

    Each method appends the replacement of one node to `graph`.
    """

    returns_partial_sum = True  # over the tensor group

    def __init__(self, graph: StepGraph, placement: RankPlacement, expert_count: int) -> None:
        self.graph, self.placement = graph, placement
        self.local_experts = placement.select_units(Axis("experts", expert_count))
        self.routed_token_count = graph.token_count * placement.parallelism.data_parallel_size

    def _select_tokens(self, tensor: str) -> str:
        """Return the rows of `tensor` for the tokens that this rank routes."""
        return self.placement.apply_collective(self.graph, "HcomAllGather", tensor, "data")

    def rewrite_gating(self, node: Node) -> None:
        self.graph.nodes.append(node._replace(inputs=(self._select_tokens(node.inputs[0]), *node.inputs[1:])))

    def rewrite_routing(self, node: Node) -> None:
        tokens, indices = node.inputs
        local_range = {
            "first_expert": self.local_experts.start,
            "local_expert_count": len(self.local_experts),
        }
        inputs = self._select_tokens(tokens), indices
        self.graph.nodes.append(node._replace(inputs=inputs, attributes=node.attributes | local_range))

    def rewrite_product(self, node: Node) -> None:
        self.graph.nodes.append(
            node._replace(attributes=node.attributes | {"token_count": self.routed_token_count})
        )

    def rewrite_combination(self, node: Node) -> str:
        """Return the tensor that replaces the output of `node`."""
        self.graph.nodes.append(node)
        return self.placement.apply_collective(self.graph, "HcomReduceScatter", node.outputs[0], "data")


class AllToAllExchange(AllGatherExchange):
    """Each shard takes a part of its replica's tokens, and sends each one only to the ranks of its experts.

    Messages have a static size: the worst case, or with `assumes_uniform_routing` the expected size.
    """

    returns_partial_sum = False

    def __init__(
        self,
        graph: StepGraph,
        placement: RankPlacement,
        expert_count: int,
        top_k: int,
        assumes_uniform_routing: bool,
    ) -> None:
        super().__init__(graph, placement, expert_count)
        self.rank_count = placement.parallelism.expert_rank_count
        self.local_token_count = -(-graph.token_count // placement.parallelism.tensor_parallel_size)
        self.rows_per_rank = self.local_token_count * min(top_k, len(self.local_experts))
        if assumes_uniform_routing:
            self.rows_per_rank = -(-self.local_token_count * top_k // self.rank_count)
        self._message_row_indices = ""

    def _select_tokens(self, tensor: str) -> str:
        if self.local_token_count == self.graph.token_count:
            return tensor
        start, last_row = self.placement.shard * self.local_token_count, self.graph.token_count - 1
        rows = (min(row, last_row) for row in range(start, start + self.local_token_count))
        return self.graph.gather_rows(f"{tensor}/shard", tensor, rows)

    def rewrite_routing(self, node: Node) -> None:
        graph, (tokens, indices), local_count = self.graph, node.inputs, len(self.local_experts)
        message, self._message_row_indices = graph.add_node(
            f"{node.name}/dispatch", "npuflow.MoeDispatch", self._select_tokens(tokens), indices,
            output_count=2, rank_count=self.rank_count, local_expert_count=local_count,
            rows_per_rank=self.rows_per_rank,
        )  # fmt: skip
        message = self.placement.apply_collective(graph, "HcomAllToAll", message, "expert")
        rows, experts = graph.split_tensor(f"{node.name}/unpack", message, 1, graph.hidden_size, 1)
        experts = graph.apply_op(f"{node.name}/experts", "Cast", experts, to=ONNX_NUMBERS["int32"])
        attributes = {
            "expert_count": local_count + 1,
            "local_expert_count": local_count,
        }  # the last is padding
        graph.nodes.append(node._replace(inputs=(rows, experts), attributes=attributes))

    def rewrite_combination(self, node: Node) -> str:
        graph, (rows, row_indices, weights) = self.graph, node.inputs
        ones = graph.add_constant(
            f"{node.name}/ones", [1.0], graph.dtype, (self.rank_count * self.rows_per_rank, 1)
        )
        message = graph.apply_op(f"{node.name}/message", node.op, rows, row_indices, ones)
        message = self.placement.apply_collective(graph, "HcomAllToAll", message, "expert")
        graph.nodes.append(node._replace(inputs=(message, self._message_row_indices, weights)))
        if self.local_token_count == graph.token_count:
            return node.outputs[0]
        output = self.placement.apply_collective(graph, "HcomAllGather", node.outputs[0], "tensor")
        if graph.token_count % self.placement.parallelism.tensor_parallel_size:
            return graph.slice_tensor(f"{node.name}/unpadded", output, 0, 0, graph.token_count)
        return output


def create_exchange(
    graph: StepGraph, placement: RankPlacement, product: Node, family: str, assumes_uniform_routing: bool
) -> AllGatherExchange:
    """`product` is any expert product of the graph. `family` is the chip's."""
    expert_count, top_k = product.attributes["expert_count"], product.attributes["top_k"]
    rank_count = placement.parallelism.expert_rank_count
    local_count = expert_count // rank_count
    dispatches_on_a2 = (
        rank_count >= _MIN_A2_DISPATCH_RANKS
        and local_count <= _MAX_A2_DISPATCH_EXPERTS
        and graph.token_count <= MAX_DECODE_TOKENS
    )
    has_remote_experts = placement.parallelism.enable_expert_parallel and rank_count > 1
    can_dispatch = family == "A3" or (family == "A2" and dispatches_on_a2)
    if has_remote_experts and can_dispatch and local_count <= _MAX_DISPATCH_EXPERTS:
        return AllToAllExchange(graph, placement, expert_count, top_k, assumes_uniform_routing)
    return AllGatherExchange(graph, placement, expert_count)
