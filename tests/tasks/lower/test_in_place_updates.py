"""A KV cache is held once, and only if that is safe."""

import numpy as np
import pytest

from npuflow.data.tables.graph import Binding, Node
from support.runs import (
    EXECUTORS,
    SCHEDULES,
    assert_matches_onnx_runtime,
    make_noise,
    parse_model,
    run_model,
)

ATTENTION = """g (float[1,2,1,16] x, float[1,2,500,16] k, float[1,2,500,16] v)
    => (float y, float pk, float pv{}) {{
    y, pk, pv = Attention<is_causal=1>(x, x, x, "", k, v)  {}
}}"""
INPUTS = [make_noise(1, 2, 1, 16), make_noise(1, 2, 500, 16), make_noise(1, 2, 500, 16, seed=1)]


def get_binding_buffers(result):
    return {binding.name: binding.buffer for binding in result.read_rows(Binding)}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("precision", ["origin", "fp16"])
def test_past_and_present_share_a_buffer(tmp_path, precision, executor):
    model = parse_model(ATTENTION.format("", ""), 23)
    result = assert_matches_onnx_runtime(
        tmp_path, model, INPUTS, precision, executor=executor, soc_version="Ascend910B3"
    )
    buffers, cache_bytes = get_binding_buffers(result), INPUTS[1].nbytes + INPUTS[2].nbytes
    assert (buffers["k"], buffers["v"]) == (buffers["pk"], buffers["pv"])
    assert cache_bytes < result.summary["memory_bytes"] < 1.1 * cache_bytes


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_past_with_another_reader_is_copied(tmp_path, schedule):
    model = parse_model(ATTENTION.format(", float z", "t = Mul(y, k)  z = Neg(t)"), 23)
    result = assert_matches_onnx_runtime(
        tmp_path, model, INPUTS, schedule=schedule, soc_version="Ascend910B3"
    )
    buffers = get_binding_buffers(result)
    assert (buffers["k"] == buffers["pk"], buffers["v"] == buffers["pv"]) == (False, True)


def test_constant_cache_is_not_overwritten(tmp_path):
    text = "g (float[2,1,4] x, int64[2] i) => (float y) { y = TensorScatter(cache, x, i) }"
    model = parse_model(text, 24, cache=make_noise(2, 6, 4))
    assert_matches_onnx_runtime(tmp_path, model, [make_noise(2, 1, 4), np.array([5, 2])])


def test_consecutive_updates_share_a_buffer(tmp_path):
    text = """g (float[2,6,4] cache, float[2,1,4] x, int64[2] i) => (float y) {
        t = TensorScatter(cache, x, i)  y = TensorScatter(t, x)
    }"""
    inputs = [make_noise(2, 6, 4), make_noise(2, 1, 4), np.array([5, 2])]
    buffers = get_binding_buffers(assert_matches_onnx_runtime(tmp_path, parse_model(text, 24), inputs))
    assert buffers["cache"] == buffers["y"]


def test_float32_cache_stays_on_the_ai_core_of_a_310p(tmp_path):
    result = run_model(tmp_path, parse_model(ATTENTION.format("", ""), 23), soc_version="Ascend310P3")
    assert {node.engine for node in result.read_rows(Node)} == {"aicore", "local"}


def test_dynamic_past_length(tmp_path):
    model = parse_model(ATTENTION.format("", "").replace("500", "P").replace("2,1,16", "2,3,16"), 23)
    shapes = "k:1,2,1~600,16;v:1,2,1~600,16"
    assert_matches_onnx_runtime(tmp_path, model, [make_noise(1, 2, 3, 16), *INPUTS[1:]], input_shape=shapes)
