"""The kernels are those that ATC compiles for the same nodes, and the outputs match ONNX Runtime."""

import csv

import numpy as np
import pytest

from support.runs import assert_matches_onnx_runtime, make_noise, parse_model

FILTERS = {
    "v": make_noise(32, 32, 1, 1, seed=1, scale=0.2),
    "w": make_noise(16, 16, 3, 3, seed=2, scale=0.1),
}
IMAGE = (1, 32, 6, 6)


def list_tasks(tmp_path, body, shape=IMAGE, chip="Ascend310B4", **constants):
    """Return the profiler rows of the kernels that take time, without the Casts of the input and output."""
    constants = {name: np.asarray(value) for name, value in (FILTERS | constants).items()}
    used_constants = {name: value for name, value in constants.items() if f", {name}" in body}
    model = parse_model(f"g (float{list(shape)} x) => (float y) {{ {body} }}", **used_constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = assert_matches_onnx_runtime(tmp_path, model, [make_noise(*shape)], "fp16", soc_version=chip)
    with (result.directory / "op_summary.csv").open() as file:
        return [row for row in csv.DictReader(file) if float(row["Task Duration(us)"])][1:-1]


def list_ops(*arguments, **options):
    return " ".join(row["OP Type"] for row in list_tasks(*arguments, **options))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("s = Sigmoid(a) y = Mul(a, s)", ""),
        ("s = Sigmoid(a) m = Mul(a, s) y = Add(m, x)", "Add"),
        ("s = Softplus(a) t = Tanh(s) m = Mul(a, t) y = Add(m, x)", ""),
        ("s = Tanh(a) y = Mul(a, s)", "Tanh"),
        ("b = Add(a, x) s = Sigmoid(b) y = Mul(b, s)", "Sigmoid"),
        ("b = Relu(a) c = Neg(b) d = Exp(c) e = Neg(d) y = Tanh(e)", ""),
        ("b = Relu(a) c = Neg(b) d = Exp(c) e = Neg(d) f = Tanh(e) y = Abs(f)", "Abs"),
        ("b = Relu(a) y = BatchNormalization(b, ones, ones, ones, ones)", "BNInference"),
    ],
)
def test_steps_after_convolution(tmp_path, steps, expected):
    ops = list_ops(tmp_path, f"a = Conv(x, v) {steps}", ones=np.ones(32, np.float32))
    assert ops.replace("TransData", "").split() == ["Conv", *expected.split()]


@pytest.mark.parametrize(
    ("start", "end", "axis", "step", "expected"),
    [
        (16, 32, 1, 1, "Slice TransData"),
        (1, 5, 3, 2, "Slice TransData"),
        (8, 24, 1, 1, "TransData Slice"),
        (0, 32, 1, 2, "TransData Slice"),
        (0, 99, 1, 1, "TransData"),
        (-1, -99, 1, -1, "TransData Slice"),
    ],
)
def test_slice_of_whole_blocks_keeps_format(tmp_path, start, end, axis, step, expected):
    body = "a = Conv(x, v) y = Slice(a, starts, ends, axes, steps)"
    ops = list_ops(tmp_path, body, starts=[start], ends=[end], axes=[axis], steps=[step])
    assert ops == f"TransData Conv {expected}"


@pytest.mark.parametrize(
    ("batch", "tail", "expected"),
    [
        (1, "y = Concat<axis=1>(p, q, c)", "Split Conv"),
        (1, "y = Add(p, c)", "Conv"),
        (2, "y = Add(p, c)", "Split Conv"),
        (2, "y = Concat<axis=1>(p, q, c)", "Split Conv Concat"),
    ],
)
def test_split_of_whole_blocks_keeps_format(tmp_path, batch, tail, expected):
    body = f"a = Conv(x, v) p, q = Split<axis=1, num_outputs=2>(a) c = Conv<pads=[1,1,1,1]>(q, w) {tail}"
    assert list_ops(tmp_path, body, (batch, 32, 6, 6)) == f"TransData Conv {expected} TransData"


def test_unaligned_split_uses_nd(tmp_path):
    body = "a = Conv(x, v) p, q, r = Split<axis=1>(a, sizes) y = Add(p, r)"
    tasks = list_tasks(tmp_path, body, (2, 32, 6, 6), sizes=[12, 8, 12])
    assert [row["Input Formats"] for row in tasks if row["OP Type"] == "Split"] == ["ND;ND"]


def test_tensor_is_in_one_elided_concat(tmp_path):
    body = """a = Conv(x, v) b = Exp(a) c = Tanh(a) d = Concat<axis=1>(a, b) e = Concat<axis=1>(a, c)
        y = Mul(d, e)"""
    assert list_ops(tmp_path, body).split().count("Concat") == 1


@pytest.mark.parametrize(
    ("pads", "fill", "attributes", "is_folded"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 1], 0, "strides=[2,2]", True),
        ([0, 0, 0, 1, 0, 0, 1, 0], 0, 'auto_pad="SAME_UPPER", strides=[2,2]', True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "pads=[1,0,0,2]", True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 1, "strides=[1,1]", False),
        ([0, 0, 3, 0, 0, 0, 0, 0], 0, "strides=[1,1]", False),
        ([0, 0, -1, 0, 0, 0, 1, 0], 0, "strides=[1,1]", False),
        ([1, 0, 0, 0, 0, 0, 0, 0], 0, "strides=[1,1]", False),
    ],
)
def test_zero_padding_is_folded_into_convolution(tmp_path, pads, fill, attributes, is_folded):
    body = f"a = Pad(x, pads, fill) y = Conv<{attributes}>(a, w)"
    ops = list_ops(tmp_path, body, (1, 16, 7, 6), pads=pads, fill=np.float32(fill))
    assert ("Pad" not in ops) == is_folded


def test_softmax_takes_format_of_convolution(tmp_path):
    ops = list_ops(tmp_path, "a = Softmax<axis=1>(x) y = Conv(a, filter)", (1, 20, 4, 9),
                   filter=make_noise(1, 20, 1, 1))  # fmt: skip
    assert ops == "TransData Softmax Conv TransData"


@pytest.mark.parametrize(
    ("chip", "tail", "expected"),
    [
        ("Ascend310B4", "y = Identity(a)", "MatMul"),
        ("Ascend310B4", "y = Tanh(a)", "TransData MatMul TransData"),
        ("Ascend310P3", "y = Identity(a)", "TransData MatMul TransData"),
    ],
)
def test_matmul_converts_formats_with_fixpipe(tmp_path, chip, tail, expected):
    body = f"a = MatMul(x, matrix) {tail}"
    assert list_ops(tmp_path, body, (2, 5, 24), chip, matrix=make_noise(24, 40, scale=0.2)) == expected


@pytest.mark.parametrize(("activation", "expected"), [("Relu", ""), ("Tanh", " Tanh")])
def test_steps_after_transposed_convolution(tmp_path, activation, expected):
    ops = list_ops(tmp_path, f"a = ConvTranspose(x, v) y = {activation}(a)")
    assert ops == f"TransData ConvTranspose{expected} TransData"


@pytest.mark.parametrize(
    ("channel_counts", "expected"),
    [
        ((8, 8), "Concat TransData"),
        ((4, 4), "Concat TransData"),
        ((3, 9), "Concat TransData"),
        ((12, 12), "TransData TransData"),
    ],
)
def test_concat_within_one_block_keeps_format(tmp_path, channel_counts, expected):
    first, second = (make_noise(count, 32, 1, 1, seed=seed) for seed, count in enumerate(channel_counts))
    body = "a = Conv(x, first) b = Conv(x, second) c = Concat<axis=1>(a, b) y = Neg(c)"
    ops = list_ops(tmp_path, body, first=first, second=second)
    assert ops.replace(" Neg", "") == f"TransData Conv Conv {expected}"


@pytest.mark.parametrize(("channel_count", "expected"), [(32, []), (16, ["Quantize"])])
def test_quantizer_moves_into_producers_of_concat(tmp_path, channel_count, expected):
    body = """a = Conv(x, first) b = Conv(x, second) c = Concat<axis=1>(a, b)
        q = QuantizeLinear(c, step, zero) y = DequantizeLinear(q, step, zero)"""
    first, second = (make_noise(channel_count, 32, 1, 1, seed=seed, scale=0.2) for seed in range(2))
    ops = list_ops(tmp_path, body, first=first, second=second, step=np.float32(0.04), zero=np.int8(3))
    assert [op for op in ops.split() if op == "Quantize"] == expected


def test_head_transpose_has_priority_over_format_conversion(tmp_path):
    body = "a = MatMul(x, first) b = Reshape(a, heads) c = Transpose<perm=[0,2,1,3]>(b) y = MatMul(c, second)"
    matrices = {"first": make_noise(64, 64, scale=0.1), "second": make_noise(32, 16)}
    assert list_ops(tmp_path, body, (2, 32, 64), heads=[2, 32, 2, 32], **matrices) == "MatMul MatMul"


@pytest.mark.parametrize(("shape", "expected"), [([2, 3, 5, 24], ""), ([2, 15, 24], "TransData TransData ")])
def test_reshape_of_batch_axes_keeps_fractals(tmp_path, shape, expected):
    body = "a = MatMul(x, matrix) b = Reshape(a, dims) y = MatMul(b, matrix)"
    ops = list_ops(
        tmp_path, body, (6, 5, 24), "Ascend310P3", matrix=make_noise(24, 24, scale=0.2), dims=shape
    )
    assert ops == f"TransData MatMul {expected}MatMul TransData"
