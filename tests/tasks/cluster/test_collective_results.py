"""Collectives on a simulated cluster give the results that NumPy gives."""

import json

import numpy as np
import onnx
import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.data.tables.cluster import RankSpan, Transfer
from support.clusters import create_graph, create_node, list_errors, run_ranks
from support.runs import make_noise, parse_model, run_model


def create_integers(rank_count, shape, dtype):
    return [np.random.default_rng(rank).integers(-3, 4, shape).astype(dtype) for rank in range(rank_count)]


def group_outputs(run):
    outputs = [[] for _ in run.summary["ranks"]]
    for entry, array in zip(run.summary["outputs"], run.outputs, strict=True):
        outputs[entry["rank"]].append(array)
    return outputs


@pytest.mark.parametrize(
    ("rank_count", "dtype", "options"),
    [
        (2, "float32", {"schedule": "ffts"}),
        (3, "int32", {"soc_version": "Ascend310P3", "schedule": "parallel"}),
        (5, "float16", {"soc_version": "Ascend910_9391", "executor": "dynamic"}),
        (16, "float32", {"shuffle": 1}),  # two servers
    ],
)
def test_collectives_equal_numpy(tmp_path, rank_count, dtype, options):
    nodes = [
        create_node("sum", "HcomAllReduce", "x"),
        create_node("max", "HcomAllReduce", "x", reduction="max"),
        create_node("gathered", "HcomAllGather", "x"),
        create_node("scattered", "HcomReduceScatter", "x"),
        create_node("exchanged", "HcomAllToAll", "x"),
        create_node("broadcast", "HcomBroadcast", "x", root_rank=1),
        create_node("reduced", "HcomReduce", "x", reduction="min", root_rank=1),
    ]
    inputs = create_integers(rank_count, (2 * rank_count, 3), dtype)
    graph = create_graph(*nodes, shape=inputs[0].shape, dtype=dtype)
    run = run_ranks(tmp_path, [graph] * rank_count, inputs, **options)
    assert run.summary["verdict"] == "passed", run.summary["findings"]
    assert [stage["name"] for stage in run.summary["stages"]].count("lower") == 1
    total = np.sum(inputs, 0, dtype)
    for rank, outputs in enumerate(group_outputs(run)):
        rows = slice(2 * rank, 2 * rank + 2)
        exchanged, reduced = np.concatenate([part[rows] for part in inputs]), np.min(inputs, 0)
        expected = [total, np.max(inputs, 0), np.concatenate(inputs), total[rows], exchanged, inputs[1]]
        for actual, array in zip(outputs, [*expected, reduced if rank == 1 else inputs[rank]], strict=True):
            np.testing.assert_array_equal(actual, array, strict=True)


def test_message_larger_than_buffer_takes_several_rounds(tmp_path):
    inputs = [make_noise(700_001, seed=rank) for rank in range(3)]
    graph = create_graph(create_node("y", "HcomAllReduce", "x"), shape=inputs[0].shape)
    run = run_ranks(tmp_path, [graph] * 3, inputs, hccl_buffsize=1)
    assert len(run.read_rows(Transfer)) == 3 * 2 * 2 * 2  # ranks, peers, stages and rounds
    assert run.summary["communication_bytes"] == 2 << 20 < run.summary["memory_bytes"]
    for output in run.outputs:
        np.testing.assert_array_equal(output, inputs[0] + inputs[1] + inputs[2])


@pytest.mark.parametrize("domain", ["", "com.huawei."])
def test_onnx_collective_of_constant_is_not_folded(tmp_path, domain):
    text = f"g (float[2] x) => (y) {{ gathered = {domain}HcomAllGather(w) y = MatMul(gathered, x) }}"
    weights = create_integers(2, (3, 2), "float32")
    models = [parse_model(text, w=array) for array in weights]
    run = run_ranks(tmp_path, models, [vector := np.float32([1, 2])])
    assert (run.summary["verdict"], run.summary["findings"]) == ("passed", [])
    for output in run.outputs:
        np.testing.assert_array_equal(output, np.concatenate(weights) @ vector)


def test_pipeline_with_default_peers_and_no_output_on_first_rank(tmp_path):
    first = parse_model("g (float[N,4] x) => (y) { y = Neg(x) sent = HcomSend(y) }")
    del first.graph.output[:], first.graph.node[1].output[:]
    second = parse_model(
        f"g () => (y) {{ x = HcomReceive<shape=[2,4], dtype={onnx.TensorProto.FLOAT}>() y = Relu(x) }}"
    )
    run = run_ranks(tmp_path, [first, second], inputs := create_integers(1, (2, 4), "float32"))
    assert [entry["rank"] for entry in run.summary["outputs"]] == [1]
    np.testing.assert_array_equal(run.outputs[0], np.maximum(-inputs[0], 0))
    spans = {(span.rank, span.op): span for span in run.read_rows(RankSpan)}
    assert spans[1, "HcomReceive"].start_us < spans[0, "Neg"].end_us < spans[1, "Relu"].start_us
    events = json.loads((run.directory / "trace.json").read_text())["traceEvents"]
    assert {"Ascend Hardware, rank 0", "Ascend Hardware, rank 1"} <= {
        event["args"].get("name") for event in events
    }


def test_sends_in_loop_without_used_output_reach_receives_of_declared_type(tmp_path):
    first = parse_model(
        """g (int32[3] x) => (y) { y = Identity(x)
        unused = Loop(count, , x) <body = b (int64 i, bool c, int32[3] v) => (d, w) {
            d = Identity(c) w = Add(v, v) sent = HcomSend(w) }> }""",
        count=np.array(2),
    )
    second = parse_model("g () => (int32[3] a, int32[3] b) { a = HcomReceive() b = HcomReceive() }")
    run = run_ranks(tmp_path, [first, second], [values := np.int32([1, 2, 3])])
    assert run.summary["verdict"] == "passed", run.summary["findings"]
    np.testing.assert_array_equal(run.outputs, [values, 2 * values, 4 * values])


def test_groups_select_ranks_and_index_their_root(tmp_path):
    groups, inputs = [[2, 0], [1, 3], [2, 0], [1, 3]], create_integers(4, (16, 4), "float32")
    ops = ("HcomAllGather", "HcomBroadcast")
    graphs = [create_graph(*(create_node(op, op, "x", group_ranks=group) for op in ops)) for group in groups]
    for group, outputs in zip(groups, group_outputs(run_ranks(tmp_path, graphs, inputs)), strict=True):
        np.testing.assert_array_equal(outputs[0], np.concatenate([inputs[rank] for rank in group]))
        np.testing.assert_array_equal(outputs[1], inputs[group[0]])


def test_collective_in_loop_runs_every_iteration(tmp_path):
    text = """g (float[4] x) => (y) { y = Loop(count, , x) <body = b (int64 i, bool c, float[4] v) => (d, w) {
        d = Identity(c) w = HcomAllReduce(v) }> }"""
    inputs = create_integers(2, (4,), "float32")
    run = run_ranks(tmp_path, [parse_model(text, count=np.array(5))] * 2, inputs)
    assert run.summary["verdict"] == "passed", run.summary["findings"]
    np.testing.assert_array_equal(run.outputs[1], 16 * (inputs[0] + inputs[1]))


def test_single_model_returns_input_of_collective(tmp_path):
    graph = create_graph(create_node("y", "HcomAllGather", "x", rank_size=8))
    run = run_model(tmp_path, graph, inputs := create_integers(1, (16, 4), "float32"))
    np.testing.assert_array_equal(run.outputs[0], inputs[0])
    assert "rank" not in run.summary["outputs"][0]


def test_communication_buffers_count_against_memory_budget(tmp_path):
    graph = create_graph(create_node("y", "HcomAllReduce", "x"))
    (error,) = list_errors(run_ranks(tmp_path, [graph] * 2, max_memory=300 << 20).summary)
    assert (error["code"], error["ranks"]) == ("out_of_memory", [0, 1])
    assert "--hccl_buffsize" in error["message"]


@pytest.mark.parametrize(
    ("node", "options", "expected"),
    [
        (create_node("y", "HcomReduceScatter", "x"), {}, "not divisible by its 3 ranks"),
        (create_node("y", "HcomAllGather", "x", axis=1), {}, "axis 0 only"),
        (create_node("y", "HcomAllGather", "x", rank_size=2), {}, "'rank_size' is 2"),
        (create_node("y", "HcomAllReduce", "x", reduction="mean"), {}, "sum, prod, max, min"),
        (create_node("y", "HcomAllReduce", "x", group_ranks=[0, 1]), {}, "Rank 2: node 'y' has group_ranks"),
        (create_node("y", "HcomSend", "x", dest_rank=0), {}, "its own rank as its peer"),
        (create_node("y", "HcomReceive", src_rank=3), {}, "'src_rank' is 3"),
        (create_node("y", "HcomAllReduce", "x"), {"topology": "a3_roce"}, "a2_mesh, a2_pcie"),
        (create_node("y", "HcomAllReduce", "x"), {"input_shape": "x:1~8,4"}, "static shapes"),
        (create_node("y", "HcomAllReduce", "x"), {"rank_size": 2}, "--rank_models lists 3"),
    ],
)
def test_invalid_cluster_is_rejected(tmp_path, node, options, expected):
    shape = ("N", 4) if "input_shape" in options else (16, 4)
    with pytest.raises(InvalidInputError, match=expected):
        run_ranks(tmp_path, [create_graph(node, shape=shape)] * 3, **options)


def test_rank_limit_and_input_count_are_checked(tmp_path):
    graph = create_graph(create_node("y", "HcomAllReduce", "x"))
    with pytest.raises(InvalidInputError, match="at most 64"):
        run_model(tmp_path, graph, rank_size=65)
    with pytest.raises(InvalidInputError, match="lists 2 files, but the 3 ranks have 3 inputs"):
        run_ranks(tmp_path, [graph] * 3, [make_noise(16, 4)] * 2)
