"""Repeated nodes share their import, formats and kernel only if nothing that those depend on differs."""

import numpy as np

from support.runs import assert_matches_onnx_runtime, make_noise, parse_model


def test_nodes_that_differ_only_in_constant_data(tmp_path):
    model = parse_model(
        """g (float[4, 6] x) => (float[?, ?] a, float[?, ?] b, float[?, ?] c) {
            a = ReduceSum(x, rows) b = ReduceSum(x, columns) c = ReduceSum(x, rows)
        }""",
        rows=np.array([0]),
        columns=np.array([1]),
    )
    assert_matches_onnx_runtime(tmp_path, model, [make_noise(4, 6)])


def test_folding_into_a_node_does_not_change_its_repetitions(tmp_path):
    model = parse_model(
        """g (float[4, 4] x, float[4, 4] y) => (float[4, 4] a, float[4, 4] b, float[4, 4] c) {
            t = Transpose(y) u = Transpose(x) a = Gemm(x, t) b = Gemm(u, y) c = Gemm(x, y)
        }"""
    )
    assert_matches_onnx_runtime(tmp_path, model, [make_noise(4, 4), make_noise(4, 4, seed=1)])


def test_fused_kernels_that_differ_only_in_operand_order(tmp_path):
    model = parse_model(
        """g (float[8] x, float[8] y) => (float[8] a, float[8] b, float[8] c) {
            p = Tanh(x) a = Sub(p, y) q = Tanh(x) b = Sub(y, q) r = Tanh(x) c = Sub(r, x)
        }"""
    )
    assert_matches_onnx_runtime(tmp_path, model, [make_noise(8), make_noise(8, seed=1)])
