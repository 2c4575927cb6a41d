"""ONNX's attention ops and ONNX Runtime's LLM ops, against ONNX Runtime with seeded random attributes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from npuflow.data.errors import InvalidInputError
from support.runs import (
    assert_close,
    assert_matches_onnx_runtime,
    make_noise,
    parse_model,
    run_model,
    run_onnx_runtime,
)
from support.single_nodes import make_node_model, run_node, select_model_inputs

SEEDS = range(6)
GROUP_QUERY, HEADS = "com.microsoft.GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2}


class Case:
    """Draws the operands and attributes of one node."""

    def __init__(self, seed):
        self.rng, self.attributes = np.random.default_rng(seed), {}

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def draw_optional(self, *shape):
        return self.choose(None, self.draw_floats(*shape))

    def add_optional_attributes(self, **attributes):
        self.attributes |= {name: value for name, value in attributes.items() if self.choose(False, True)}

    def check_node(self, tmp_path, op, inputs, outputs=1, constants=(), **options):
        model = make_node_model(op, inputs, outputs, constants, **self.attributes | options)
        arrays = select_model_inputs(inputs, constants)
        for value in model.graph.output:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
        expected = run_onnx_runtime(model, arrays)
        if self.choose(False, False, True):
            for value in model.graph.input[:1]:
                value.type.tensor_type.shape.dim[0].dim_param = "batch"
        shapes = ";".join(
            f"{value.name}:1~4,{','.join(map(str, array.shape[1:]))}".rstrip(",")
            for value, array in zip(model.graph.input, arrays, strict=True)
            if value.type.tensor_type.shape.dim[:1] and value.type.tensor_type.shape.dim[0].dim_param
        )
        result = run_model(tmp_path, model, arrays, precision_mode_v2="origin", input_shape=shapes or None)
        assert not result.get_finding_codes(), result.summary["findings"][:3]
        # Runtimes mark a masked score with either the lowest finite value or infinity.
        assert_close(*([np.maximum(array, -30) for array in side] for side in (result.outputs, expected)))


@pytest.mark.parametrize("seed", SEEDS)
def test_group_query_attention(tmp_path, seed):
    case = Case(seed)
    batch, tokens, past_length, spare_slots = case.choose(
        (2, 1, 5, 0), (2, 1, 5, 3), (1, 3, 4, 0), (2, 4, 0, 0), (2, 4, 0, 6)
    )
    total = past_length + tokens
    inputs = [case.draw_floats(batch, tokens, 16 * heads) for heads in (4, 2, 2)]
    if case.choose(False, True):
        inputs = [np.concat(inputs, -1), None, None]
    inputs += [case.draw_floats(batch, 2, past_length + spare_slots, 16) for _ in "kv"]
    if not inputs[-1].size and case.choose(False, True):
        inputs[3:] = None, None
    last_indices = np.array([total - 1, total - 1 - (tokens == 1) * 2][:batch], np.int32)
    inputs += [last_indices, np.array(total, np.int32), None, None, None]
    if case.choose(False, True):
        case.attributes |= {"do_rotary": 1, "rotary_interleaved": case.choose(0, 1)}
        positions = case.choose(
            None, case.rng.integers(0, 4, (batch, 1)) * bool(past_length) + np.arange(tokens)
        )
        inputs[7:] = case.draw_floats(12, 8), case.draw_floats(12, 8), positions
    inputs += [
        case.draw_optional(case.choose(1, batch), case.choose(1, 4), tokens, total),
        case.draw_optional(4),
    ]
    case.add_optional_attributes(scale=0.4, softcap=1.5, smooth_softmax=1)
    case.attributes |= case.choose({}, {"local_window_size": 2}, {"causal": 0})
    case.check_node(
        tmp_path, "com.microsoft.GroupQueryAttention", inputs, 3, [6, 7, 8], num_heads=4, kv_num_heads=2
    )


def make_decode_inputs(capacity=8, total=6, dtype=np.float32):
    floats = [make_noise(2, 1, 64), make_noise(2, 1, 32), make_noise(2, 1, 32, seed=1)]
    floats += [make_noise(2, 2, capacity, 16, seed=seed) for seed in (0, 1)]
    lengths = [np.array([total - 1] * 2, np.int32), np.array(total, np.int32)]
    return [*(array.astype(dtype) for array in floats), *lengths]


@pytest.mark.parametrize("qk_output", [1, 2])
def test_group_query_scores(tmp_path, qk_output):
    inputs, attributes = (
        make_decode_inputs(),
        {"qk_output": qk_output, "softcap": 2.0, "local_window_size": 4, **HEADS},
    )
    Case(1).check_node(tmp_path, GROUP_QUERY, inputs, 4, [6], **attributes)


def test_group_query_attention_with_a_padded_prompt(tmp_path):
    inputs = [
        make_noise(2, 4, 128),
        None,
        None,
        None,
        None,
        np.array([3, 1], np.int32),
        np.array(4, np.int32),
    ]
    Case(1).check_node(tmp_path, GROUP_QUERY, inputs, 3, **HEADS)


def test_total_length_that_is_known_only_at_run_time(tmp_path):
    Case(1).check_node(tmp_path, GROUP_QUERY, make_decode_inputs(capacity=5), 3, **HEADS)


def test_group_query_attention_in_float16(tmp_path):
    inputs = make_decode_inputs(dtype=np.float16)
    model = make_node_model(GROUP_QUERY, inputs, 3, [6], **HEADS)
    assert_matches_onnx_runtime(tmp_path, model, inputs[:6], "fp16")


def test_group_query_attention_normalizes_each_head(tmp_path):
    """ONNX Runtime has no CPU kernel for these inputs, so it gets normalized queries and keys."""
    inputs, weights = make_decode_inputs(), [make_noise(16), make_noise(16, seed=1)]
    actual = run_node(tmp_path, GROUP_QUERY, [*inputs, *[None] * 7, *weights], 3, k_norm_epsilon=0.5, **HEADS)
    for port, epsilon in enumerate((1e-6, 0.5)):
        heads = inputs[port].reshape(2, 1, -1, 16)
        heads = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * weights[port]
        inputs[port] = heads.reshape(2, 1, -1)
    assert_close(actual, run_onnx_runtime(make_node_model(GROUP_QUERY, inputs, 3, **HEADS), inputs))


def test_unused_cache_slots_take_no_time(tmp_path):
    models = [
        make_node_model(GROUP_QUERY, make_decode_inputs(capacity, total), 3, [6], **HEADS)
        for capacity, total in ((64, 64), (8192, 64), (8192, 8192))
    ]
    small, unused, full = (run_model(tmp_path, model).summary["latency_us"] for model in models)
    assert unused == pytest.approx(small, rel=0.1)
    assert full > unused


def test_overflow_of_a_computed_mask_is_harmless(tmp_path):
    text = """g (float[1,2,4,8] x, float[4,4] padding) => (float y) {
        mask = Mul(padding, lowest)  y = Attention(x, x, x, mask)
    }"""
    model = parse_model(text, 23, lowest=np.array(-60000, np.float32))
    inputs = [make_noise(1, 2, 4, 8), 2 - 2 * np.tri(4, dtype=np.float32)]
    result = assert_matches_onnx_runtime(tmp_path, model, inputs, "fp16")
    assert "mask_overflow" in result.get_finding_codes("note")
    inputs[1][0] = 2  # a row with no unmasked score
    assert "mask_overflow" not in run_model(tmp_path, model, inputs).get_finding_codes("note")


@pytest.mark.parametrize(
    "soc_version", ["Ascend310", "Ascend310B4", "Ascend310P3", "Ascend910A", "Ascend910B3"]
)
def test_fused_attention_is_not_slower_than_its_decomposition(tmp_path, soc_version):
    decomposition = "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    for queries, keys, size in ((1, 1024, 128), (1024, 77, 40)):
        inputs = (
            f"float16[1,8,{queries},{size}] q, float16[1,8,{keys},{size}] k, float16[1,8,{keys},{size}] v"
        )
        fused, decomposed = (
            run_model(
                tmp_path,
                parse_model(f"g ({inputs}) => (float16 y) {{ {body} }}", 23),
                soc_version=soc_version,
            )
            for body in ("y = Attention<scale=1.0>(q, k, v)", decomposition)
        )
        assert fused.summary["latency_us"] <= decomposed.summary["latency_us"]


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(tmp_path, seed):
    case = Case(seed)
    tokens, keys, past_length, value_size = case.choose(
        (3, 3, 0, 8), (3, 3, 2, 8), (1, 1, 4, 8), (3, 5, 0, 4)
    )
    total = keys + past_length
    inputs = [case.draw_floats(2, *shape) for shape in ((tokens, 16), (keys, 16), (keys, 2 * value_size))]
    if tokens != keys and case.choose(False, True):
        value_size = 8
        inputs[1:] = case.draw_floats(2, 2, keys, 8), case.draw_floats(2, 2, keys, value_size)
    masks = [case.rng.integers(0, 2, shape, np.int32) for shape in ((2, total), (2, tokens, total))]
    for mask in masks:
        mask[..., 0] = 1
    inputs += [
        case.draw_optional(32 + 2 * value_size),
        case.choose(None, np.array([total, 2], np.int32), *masks),
        case.draw_optional(case.choose(1, 2), case.choose(1, 2), tokens, total),
        *[case.draw_floats(2, 2, past_length, 8) for _ in "kv" if past_length],
    ]
    case.add_optional_attributes(scale=0.4, mask_filter_value=-2.0, unidirectional=int(tokens == keys))
    outputs = 1 if tokens != keys else case.choose(3, 4)
    case.check_node(tmp_path, "com.microsoft.MultiHeadAttention", inputs, outputs, num_heads=2)


@pytest.mark.parametrize("seed", SEEDS)
def test_microsoft_rotary_embedding(tmp_path, seed):
    case = Case(seed)
    x, pair_count = case.choose(case.draw_floats(2, 3, 32), case.draw_floats(2, 4, 3, 8)), case.choose(2, 4)
    case.attributes = {"rotary_embedding_dim": 4, "num_heads": 4} if pair_count == 2 else {}
    case.add_optional_attributes(interleaved=1)
    positions = case.choose(np.array([5]), case.rng.integers(0, 9, (2, 3)))
    inputs = [x, positions, case.draw_floats(9, pair_count), case.draw_floats(9, pair_count)]
    case.check_node(tmp_path, "com.microsoft.RotaryEmbedding", inputs, constants=[2, 3])


@pytest.mark.parametrize("seed", SEEDS)
def test_normalizations(tmp_path, seed):
    case = Case(seed)
    x, skip = case.draw_floats(2, 3, 8), case.draw_floats(*case.choose((2, 3, 8), (1, 3, 8), (3, 8)))
    case.add_optional_attributes(epsilon=0.1)
    outputs = case.choose(1, [True, False, False, True], 4)
    inputs = [x, skip, case.draw_floats(8), case.draw_optional(8)]
    if case.choose(False, True):
        case.check_node(tmp_path, "com.microsoft.SkipSimplifiedLayerNormalization", inputs, outputs)
    else:
        case.check_node(
            tmp_path, "com.microsoft.SkipLayerNormalization", [*inputs, case.draw_optional(8)], outputs
        )
    axis = case.choose(-1, 1)
    inputs = [x, case.draw_floats(*x.shape[axis:])]
    case.check_node(tmp_path, "SimplifiedLayerNormalization", inputs, case.choose(1, 2), axis=axis)


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul_n_bits(tmp_path, seed):
    case = Case(seed)
    bits, depth, block_size = case.choose(2, 4, 4, 8), case.choose(48, 70), case.choose(16, 32)
    block_count = -(-depth // block_size)
    packed_zero_points = case.rng.integers(0, 256, (5, -(-block_count * bits // 8)), np.uint8)
    inputs = [
        case.draw_floats(*case.choose((3,), (2, 3)), depth),
        case.rng.integers(0, 256, (5, block_count, block_size * bits // 8), np.uint8),
        case.draw_floats(*case.choose((5, block_count), (5 * block_count,))),
        case.choose(None, packed_zero_points, *[case.draw_floats(5, block_count)] * (bits == 4)),
        case.choose(
            None,
            *[case.rng.integers(0, block_count, depth, np.int32)] * (bits == 4 and not depth % block_size),
        ),
        case.draw_optional(5),
    ]
    attributes = {"K": depth, "N": 5, "bits": bits, "block_size": block_size}
    case.check_node(tmp_path, "com.microsoft.MatMulNBits", inputs, constants=range(1, 6), **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_gather_block_quantized(tmp_path, seed):
    case = Case(seed)
    if case.choose(False, True):
        bits, axes = case.choose(2, 4, 8), (0, 1)
        data = case.rng.integers(0, 256, (20, 48 * bits // 8), np.uint8)
        scales, zero_points = (
            case.draw_floats(20, 3),
            case.rng.integers(0, 256, (20, -(-3 * bits // 8)), np.uint8),
        )
    else:
        bits, axes, dtype = (
            4,
            (case.choose(0, -1), case.choose(0, 1)),
            case.choose(ml_dtypes.int4, ml_dtypes.uint4),
        )
        scales = case.draw_floats(*((20, 3) if axes[1] else (2, 40)))
        data, zero_points = (
            case.rng.integers(0, 16, shape).astype(dtype) for shape in ((20, 40), scales.shape)
        )
    inputs = [data, case.rng.integers(-24, 24, (2, 3)), scales, case.choose(None, zero_points)]
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    case.check_node(tmp_path, "com.microsoft.GatherBlockQuantized", inputs, constants=[0, 2, 3], **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        (
            "GroupQueryAttention",
            7,
            {"num_heads": 2, "kv_num_heads": 2, "k_quant_type": "PER_TENSOR"},
            "'k_quant_type'",
        ),
        (
            "GroupQueryAttention",
            3,
            {"num_heads": 2, "kv_num_heads": 2},
            r"input 5 \('seqlens_k'\) is missing",
        ),
        ("GroupQueryAttention", 7, {"num_heads": 2}, "'kv_num_heads' is missing"),
        ("MultiHeadAttention", 9, {"num_heads": 2}, "'past_sequence_length'.*not implemented"),
        ("MultiHeadAttention", 1, {"num_heads": 2}, "packed inputs"),
        ("MultiHeadAttention", 3, {"num_heads": 3}, "cannot be divided into 3 heads"),
        ("MatMulNBits", 3, {"K": 16, "N": 4, "block_size": 16, "bits": 3}, "'bits' is 3"),
        ("SimplifiedLayerNormalization", 2, {}, "no kernel"),  # it is in the default domain
    ],
)
def test_unsupported_node_is_named(tmp_path, op_type, inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        run_node(tmp_path, f"com.microsoft.{op_type}", [make_noise(1, 2, 16)] * inputs, **attributes)
    assert "'node'" in str(error.value)
