"""The verifier finds the hangs and races between ranks, and names their ranks and tasks."""

import numpy as np
import pytest

from npuflow.data.tables.base import Tables, TableWriter
from npuflow.data.tables.cluster import CollectiveTask
from npuflow.data.tables.graph import Buffer
from npuflow.flows import Job, run_job
from npuflow.flows.cli.stored_plan import open_plan
from support.cluster_mutations import compare_mutated_plans
from support.clusters import create_graph, create_node, list_errors, run_ranks
from support.runs import make_noise, parse_model

REDUCE, GATHER = create_node("a", "HcomAllReduce", "x"), create_node("b", "HcomAllGather", "x")
IN_GROUPS = [create_node(name, "HcomAllReduce", "x", group=name) for name in "ab"]
SEND, RECEIVE = create_node("s", "HcomSend", "x"), create_node("r", "HcomReceive", "x")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (create_graph(REDUCE, GATHER), create_graph(GATHER, REDUCE), "collective_order"),
        (create_graph(REDUCE), create_graph(REDUCE, shape=(8, 4)), "collective_mismatch"),
        (create_graph(REDUCE), create_graph(GATHER), "collective_mismatch"),
        (create_graph(SEND), create_graph(RECEIVE, dtype="int32"), "collective_mismatch"),
        (create_graph(REDUCE, GATHER), create_graph(GATHER), "missing_collective"),
        (create_graph(REDUCE, GATHER), create_graph(REDUCE), "missing_collective"),
        (create_graph(*IN_GROUPS), create_graph(*IN_GROUPS[::-1]), "wait_cycle"),
        (create_graph(SEND, RECEIVE), create_graph(SEND, RECEIVE), "wait_cycle"),
    ],
)
def test_hang_names_ranks_and_tasks(tmp_path, first, second, expected):
    summary = run_ranks(tmp_path, [first, second], pure_data_type="zero").summary
    (error,) = list_errors(summary)
    assert (error["code"], set(error["ranks"])) == (expected, {0, 1})
    assert f"ank 0, task {error['tasks'][0]} " in error["message"]
    assert (summary["latency_us"], summary["outputs"]) == (None, [])


def test_exchange_in_opposite_orders_passes(tmp_path):
    graphs = [create_graph(SEND, RECEIVE), create_graph(RECEIVE, SEND)]
    assert run_ranks(tmp_path, graphs).summary["verdict"] == "passed"


def test_equal_collectives_with_swapped_names_get_warning(tmp_path):
    other = REDUCE | {"name": "b"}
    run = run_ranks(tmp_path, [create_graph(REDUCE, other), create_graph(other, REDUCE)])
    assert run.get_finding_codes("warning") == {"collective_order"}


@pytest.mark.parametrize(
    ("group", "mode", "expected"), [("a", "host", {"race"}), ("b", "host", set()), ("b", "AIV", {"hang"})]
)
def test_concurrent_collectives_need_own_groups_and_no_vector_cores(tmp_path, group, mode, expected):
    graph = create_graph(
        create_node("y", "Relu", "x", hints={"stream": 0, "sends": [0]}),
        create_node("a", "HcomAllReduce", "y", group="a", hints={"stream": 0}),
        create_node("b", "HcomAllGather", "y", group=group, hints={"stream": 1, "waits": [0], "sends": [1]}),
        create_node("z", "Relu", "b", hints={"stream": 0, "waits": [1]}),
        outputs=["a", "z"],
    )
    run = run_ranks(tmp_path, [graph] * 2, precision_mode_v2="origin", hccl_op_expansion_mode=mode)
    assert run.get_finding_codes() == expected


@pytest.mark.parametrize(
    ("selector", "otherwise", "expected"),
    [
        ("Identity", "Neg", {"missing_collective"}),
        ("Identity", "HcomAllReduce", set()),
        ("HcomBroadcast", "Neg", set()),
    ],
)
def test_branch_that_can_differ_between_ranks_may_not_skip_collective(
    tmp_path, selector, otherwise, expected
):
    model = parse_model(f"""g (float[4] x, bool flag) => (y) {{ c = {selector}(flag) y = If(c) <
        then_branch = t () => (a) {{ a = HcomAllReduce(x) }},
        else_branch = e () => (b) {{ b = {otherwise}(x) }}> }}""")
    run = run_ranks(
        tmp_path, [model] * 2, [values := make_noise(4), np.array(True)], precision_mode_v2="origin"
    )
    assert run.get_finding_codes() == expected
    assert all("rank 1 takes branch 1" in error["message"] for error in list_errors(run.summary))
    np.testing.assert_array_equal(run.outputs[1], 2 * values)


@pytest.mark.parametrize(("selector", "verdict"), [("Neg", "incomplete"), ("HcomBroadcast", "passed")])
def test_random_branch_is_not_proved_equal_on_all_ranks(tmp_path, selector, verdict):
    model = parse_model(f"""g (float[4] x) => (y) <float half = {{0.5}}> {{
        r = RandomUniform<shape=[1]>()  s = {selector}(r)  c = Less(s, half)  y = If(c) <
        then_branch = t () => (a) {{ a = HcomAllReduce(x) }},
        else_branch = e () => (b) {{ b = Neg(x) }}> }}""")
    assert run_ranks(tmp_path, [model] * 2).summary["verdict"] == verdict


@pytest.mark.parametrize(("threshold", "verdict"), [(0.5, "passed"), (1.5, "incomplete")])
def test_models_are_compared_by_content_in_run_and_verify(tmp_path, threshold, verdict):
    text = """g (float[1] x) => (y) { s = HcomAllReduce(x)  c = Less(s, threshold)  y = If(c) <
        then_branch = t () => (a) { a = HcomAllReduce(x) }, else_branch = e () => (b) { b = Neg(x) }> }"""
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path, value in zip(paths, (0.5, threshold), strict=True):
        path.write_bytes(parse_model(text, threshold=np.float32([value])).SerializeToString())
    assert run_job(Job(rank_models=paths, output=tmp_path / "run"))["verdict"] == verdict
    assert open_plan(tmp_path / "run", output=tmp_path / "again").simulate_plan().verdict == verdict
    assert open_plan(tmp_path / "again").verify_plan().verdict == verdict


def test_stored_cluster_is_verified_and_simulated_with_its_edits(tmp_path):
    run = run_ranks(tmp_path, [create_graph(REDUCE)] * 2, [make_noise(16, 4, seed=rank) for rank in range(2)])
    repeated = open_plan(run.directory, output=tmp_path / "repeated", shuffle=2).simulate_plan()
    assert (repeated.verdict, repeated.latency_us) == ("passed", run.summary["latency_us"])
    assert open_plan(tmp_path / "repeated").get_overview().memory_bytes == run.summary["memory_bytes"]
    # Rank 0 no longer waits until rank 1 has written to its buffer.
    for directory, kind in ((run.directory / "tables", "wait"), (run.directory / "ranks/1/tables", "record")):
        rows = Tables([directory]).read_rows(CollectiveTask)
        TableWriter(directory).write_rows(
            CollectiveTask, [row for row in rows if (row.kind, row.notify) != (kind, "done")]
        )
    (error,) = open_plan(run.directory).verify_plan().errors
    assert (error.code, set(error.ranks)) == ("race", {0, 1})
    assert "communication buffer of rank 0" in error.message
    assert open_plan(run.directory, output=tmp_path / "edited").simulate_plan().errors[0].code == "race"


def test_collective_outside_arena_faults_its_rank(tmp_path):
    run = run_ranks(
        tmp_path,
        [create_graph(REDUCE, REDUCE | {"name": "b", "inputs": ["a"]}, outputs=["b"])] * 2,
        [make_noise(16, 4)],
    )
    run.write_rows(
        Buffer, [row._replace(offset=1 << 30) if row.name == "a" else row for row in run.read_rows(Buffer)]
    )
    result = open_plan(run.directory, output=tmp_path / "edited", shuffle=1).simulate_plan()
    assert {("bad_address", 0), ("out_of_bounds", 0)} == {
        (error.code, *set(error.ranks)) for error in result.errors
    }
    assert result.latency_us is None


@pytest.mark.parametrize("seed", [0, 4])
def test_verifier_agrees_with_oracle(tmp_path, seed):
    counts, disagreements = compare_mutated_plans(tmp_path, seed, 60)
    assert not disagreements
    assert counts["safe"]
    assert counts["race"]
