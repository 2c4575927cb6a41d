"""Data parallelism: each replica computes an equal share of the requests, and all gather the results."""

from ..ingest.frontends.huggingface.decoder import INPUT_NAME
from ..ingest.frontends.huggingface.graph import StepGraph
from .placement import RankPlacement


def count_replica_requests(request_count: int, replica_count: int) -> int:
    return -(-request_count // replica_count)


def select_requests(graph: StepGraph, placement: RankPlacement, token_ids: str, request_count: int) -> str:
    """Return this replica's rows of `token_ids`. A replica with too few requests repeats the last one.

    An idle replica must still run, because the collectives for experts include it.
    """
    if (replica_count := placement.parallelism.data_parallel_size) == 1:
        return token_ids
    share = count_replica_requests(request_count, replica_count)
    rows = (min(placement.replica * share + index, request_count - 1) for index in range(share))
    return graph.gather_rows(f"{INPUT_NAME}/replica", token_ids, rows)


def gather_results(graph: StepGraph, placement: RankPlacement, result: str, request_count: int) -> str:
    """Return `result` for all requests. Its axis 0 has this replica's."""
    result = placement.apply_collective(graph, "HcomAllGather", result, "data")
    if request_count % placement.parallelism.data_parallel_size:
        return graph.slice_tensor(f"{result}/unpadded", result, 0, 0, request_count)
    return result
