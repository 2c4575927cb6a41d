"""Applies all kinds of parallelism to the graph of a whole model, for one rank."""

from math import prod

from ...data.tensors.dtypes import ONNX_NUMBERS
from ..ingest.frontends.huggingface.decoder import INPUT_NAME, OUTPUT_NAME, TOKEN_IDS_NAME
from ..ingest.frontends.huggingface.graph import Input, StepGraph, get_size
from .placement import RankPlacement
from .replicas import gather_results, select_requests
from .stages import select_stage
from .tensor import shard_graph


def partition_graph(
    source: StepGraph,
    placement: RankPlacement,
    token_ids: Input,
    layer_count: int,
    family: str,
    assumes_uniform_routing: bool,
) -> StepGraph:
    """`source` computes the requests of one replica on one device. `token_ids` has those of all replicas.

    Every rank has the input `token_ids`. The ranks of the last stage return the logits of all requests.
    """
    *batch_shape, length = map(get_size, token_ids.shape)
    request_count, graph = prod(batch_shape), shard_graph(source, placement, family, assumes_uniform_routing)
    graph.layer_index = layer_count - 1
    logits = gather_results(graph, placement, graph.outputs[0], request_count)
    graph.outputs = [graph.reshape_tensor(OUTPUT_NAME, logits, *batch_shape, length, -1)]

    model_nodes, graph.nodes, graph.layer_index = graph.nodes, [], 0
    graph.inputs = {INPUT_NAME: token_ids}
    rows = graph.apply_op(f"{INPUT_NAME}/int32", "Cast", INPUT_NAME, to=ONNX_NUMBERS["int32"])
    rows = graph.reshape_tensor(f"{INPUT_NAME}/requests", rows, request_count, length)
    graph.reshape_tensor(TOKEN_IDS_NAME, select_requests(graph, placement, rows, request_count), -1)
    graph.nodes += model_nodes
    return select_stage(graph, placement, layer_count)
