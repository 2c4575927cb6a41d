"""Copies that GE elides take no time, and the outputs stay correct."""

import csv

import pytest

from support.runs import assert_matches_onnx_runtime, make_noise, parse_model


def list_elided_ops(tmp_path, text, shape, **constants):
    model, inputs = parse_model(text, **constants), [make_noise(*shape)]
    result = assert_matches_onnx_runtime(tmp_path, model, inputs, "fp16", soc_version="Ascend310P3")
    with next(result.directory.rglob("op_summary.csv")).open() as file:
        return [row["OP Type"] for row in csv.DictReader(file) if not float(row["Task Duration(us)"])]


@pytest.mark.parametrize(
    ("batch", "activation", "other", "expected"),
    [
        (2, "Relu", "c", ["Concat"]),
        (2, "Sigmoid", "c", []),  # that kernel cannot write a strided output
        (1, "Sigmoid", "c", ["Concat"]),
        (1, "Relu", "b", []),  # one tensor cannot be at two offsets
        (1, "Relu", "a", ["Concat"]),  # the Relu reads a range of the result
        (2, "Relu", "a", []),  # the Relu cannot read a strided input
    ],
)
def test_concat_is_elided_if_producers_write_in_place(tmp_path, batch, activation, other, expected):
    text = f"""g (float[{batch},16,8,8] x) => (float[{batch},32,8,8] y) {{
        a = Conv(x, v)  b = {activation}(a)  c = Conv(x, w)  y = Concat<axis=1>(b, {other}) }}"""
    weights = {name: make_noise(16, 16, 1, 1, seed=seed) for seed, name in enumerate("vw")}
    assert list_elided_ops(tmp_path, text, (batch, 16, 8, 8), **weights) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(32, ["TransData", "Transpose", "TransData"]), (33, [])])
def test_head_split_is_elided_only_for_full_fractals(tmp_path, tokens, expected):
    text = f"""g (float[2,{tokens},64] x) => (float[2,2,{tokens},16] y) {{
        a = MatMul(x, v)  s = Constant<value_ints=[2,{tokens},2,32]>()  b = Reshape(a, s)
        c = Transpose<perm=[0,2,1,3]>(b)  y = MatMul(c, w) }}"""
    assert (
        list_elided_ops(tmp_path, text, (2, tokens, 64), v=make_noise(64, 64), w=make_noise(32, 16))
        == expected
    )
