"""Input past a limit of docs/limits.md is rejected before the stage that would be slow on it."""

import json
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

from npuflow.data import limits
from support.runs import parse_model

RELU = "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"


def build_nested_model(depth):
    body = "y0 = Relu(x)"
    for level in range(depth):
        branches = f"then_branch = t () => (float[4] y{level}) {{ {body} }}, "
        branches += "else_branch = e () => (float[4] z) { z = Neg(x) }"
        body = f"y{level + 1} = If(c) <{branches}>"
    return parse_model(f"g (float[4] x, bool c) => (float[4] y{depth}) {{ {body} }}")


def test_onnx_file_with_too_many_nodes(shell):
    shell.save_model(RELU)
    # Protobuf merges concatenated messages. The nodes are empty, so reading one would give another error.
    nodes = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto()] * 1000)).SerializeToString()
    with (shell.directory / "m.onnx").open("ab") as file:
        file.write(nodes * (limits.MAX_NODES // 1000))
    assert "too_large: The number of nodes is 2,000,001" in shell.expect_invalid_input()


def test_graph_file_with_too_many_nodes(shell):
    nodes = ", ".join(['{"op": "Relu"}'] * (limits.MAX_NODES + 1))
    (shell.directory / "g.json").write_text(f'{{"npuflow_graph": 1, "nodes": [{nodes}]}}')
    (finding,) = shell.run_json("run", "g.json", exit_code=2)["findings"]
    assert "The number of nodes is 2,000,001" in finding["message"]


def test_function_calls_are_counted_before_inlining(shell):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    functions = [
        helper.make_function("local", "f0", ["x"], ["y"], [helper.make_node("Relu", ["x"], ["y"])], opsets)
    ]
    for level in range(30):
        calls = [
            helper.make_node(f"f{level}", [source], [target], domain="local")
            for source, target in ("xt", "ty")
        ]
        functions.append(helper.make_function("local", f"f{level + 1}", ["x"], ["y"], calls, opsets))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("f30", ["x"], ["y"], domain="local")], "g", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=opsets, functions=functions), shell.directory / "m.onnx")
    assert f"functions is {2**30:,}" in shell.expect_invalid_input()


def test_nesting_at_the_limit_and_past_it(shell):
    onnx.save(build_nested_model(limits.MAX_NESTING + 1), shell.directory / "m.onnx")
    assert "too_large: The depth of nested subgraphs is 17" in shell.expect_invalid_input()
    onnx.save(build_nested_model(limits.MAX_NESTING), shell.directory / "m.onnx")
    assert shell.run_model()["latency_us"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--rank_size", limits.MAX_SIMULATED_RANKS + 1], "at most 64"),
        (["--rank_size", limits.MAX_WORLD_SIZE + 1], "4096"),
        (
            ["--input_shape", "x:-1,4", "--dynamic_batch_size", ",".join(map(str, range(1, 102)))],
            "2 to 100 gears",
        ),
    ],
    ids=["simulated ranks", "ranks", "gears"],
)
def test_flag_past_its_limit_runs_no_stage(shell, empty_home, arguments, expected):
    shell.save_model(RELU)
    assert expected in shell.expect_invalid_input(*arguments)
    assert not list(empty_home.glob("cache/ingest-*"))


def test_too_many_requests(shell):
    (shell.directory / "config.json").write_text(json.dumps({"model_type": "llama"}))
    result = shell.run_json("llm", ".", "--request_count", limits.MAX_REQUESTS + 1, "--direct", exit_code=2)
    assert "100000" in result["findings"][0]["message"]


def test_manual_states_the_limits():
    text = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    names = (
        "NODES",
        "NESTING",
        "SIMULATED_RANKS",
        "WORLD_SIZE",
        "REQUESTS",
        "REQUEST_TOKENS",
        "PROMPT_CHUNKS",
    )
    assert [name for name in names if f"| {getattr(limits, f'MAX_{name}'):,} |" not in text] == []
