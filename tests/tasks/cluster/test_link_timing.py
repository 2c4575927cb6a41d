"""The link model: a cluster agrees with one rank alone, links are shared, and times match measurements."""

from statistics import median

import pytest

from benchmarks.collectives import compute_errors, read_a2_samples
from npuflow.data.options.job import Job
from npuflow.data.storage.store import Store
from npuflow.data.tables.results import Span
from npuflow.tasks.execution.runner import run_pipeline
from support.clusters import create_graph, create_node, run_ranks, save_rank_models
from support.runs import get_reference_file

SHAPE = (1024, 4096)  # 16 MiB


def measure_collectives(spans):
    return [span.end_us - span.start_us for span in spans if span.unit == "HCCL"]


@pytest.mark.parametrize(
    ("chip", "rank_count"), [("Ascend910B3", 16), ("Ascend910_9391", 8), ("Ascend310P3", 4)]
)
def test_cluster_agrees_with_one_rank_alone(tmp_path, chip, rank_count):
    ops = ("HcomAllReduce", "HcomAllGather", "HcomReduceScatter", "HcomAllToAll")
    graph = create_graph(*(create_node(op, op, "x") for op in ops), shape=SHAPE)
    job = Job(model=save_rank_models(tmp_path, [graph])[0], rank_size=rank_count, soc_version=chip)
    expected = measure_collectives(run_pipeline(job, Store(), until="simulate").tables.read_rows(Span))
    run = run_ranks(tmp_path, [graph] * rank_count, soc_version=chip)
    assert measure_collectives(run.read_rows(Span)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("topology", "peers", "expected"),
    [("a2_mesh", (1, 1), 2), ("a2_mesh", (1, 2), 1), ("a2_pcie", (1, 2), 2)],
)
def test_concurrent_transfers_share_a_link_or_port(tmp_path, topology, peers, expected):
    nodes = [[create_node("y", "Identity", "x")] for _ in range(3)]
    for group, peer in zip("ab", peers, strict=True):
        options = {"group": group, "hints": {"stream_label": group}}
        nodes[0].append(create_node(group, "HcomSend", "x", dest_rank=peer, **options))
        nodes[peer].append(create_node(group, "HcomReceive", "x", src_rank=0, **options))
    graphs = [create_graph(*rank_nodes, shape=SHAPE, outputs=["y"]) for rank_nodes in nodes]
    first, second = sorted(
        measure_collectives(run_ranks(tmp_path, graphs, topology=topology).read_rows(Span))
    )
    assert second / first == pytest.approx(expected, rel=0.1)


def test_median_error_on_left_out_sizes():
    _, samples = read_a2_samples(get_reference_file("llm").parent)
    assert median(compute_errors(samples, "Ascend910B3")) <= 0.15
