"""The kernels of the `npuflow` domain, against ONNX Runtime's standard ops and against plain loops."""

import numpy as np
import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.simulator.ops.cost.kernels import describe_workload
from support.runs import assert_close, make_noise, run_onnx_runtime
from support.single_nodes import make_node_model, make_workload, run_node, select_model_inputs

# Two decode tokens, and a chunk of three tokens after two cached ones.
SEQUENCES = {"query_lengths": [1, 3], "context_lengths": [4, 5], "sequence_counts": [2, 1]}
TOKENS, SLOTS = [slice(0, 1), slice(1, 2), slice(2, 5)], [slice(0, 4), slice(4, 8), slice(8, 13)]
NEW_SLOTS = [3, 7, 10, 11, 12]


def run_reference(op, *inputs, **attributes):
    return run_onnx_runtime(make_node_model(op, inputs, **attributes), select_model_inputs(inputs))[0]


def compute_rms_norm(x, gamma):
    return run_reference("RMSNormalization", x, gamma, epsilon=1e-6)


def compute_rotation(x, cos, sin, interleaved=0):
    arrays = (x.swapaxes(0, 1)[None], cos[None], sin[None])
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
    return run_reference("RotaryEmbedding", *arrays, **attributes)[0].swapaxes(0, 1)


def compute_attention(query, key, value, is_visible, **attributes):
    parts = []
    for tokens, slots in zip(TOKENS, SLOTS, strict=True):
        keys = range(slots.stop - slots.start)
        mask = [
            [is_visible(token, len(keys) - tokens.stop + token, index) for index in keys]
            for token in range(tokens.start, tokens.stop)
        ]
        arrays = (array.swapaxes(0, 1)[None] for array in (query[tokens], key[slots], value[slots]))
        parts.append(run_reference("Attention", *arrays, np.array(mask), **attributes)[0].swapaxes(0, 1))
    return np.concat(parts)


def describe_node(op_type, *operands, **attributes):
    return describe_workload(make_workload(f"npuflow.{op_type}", *operands, **attributes))


def test_add_rms_norm_and_swiglu(tmp_path):
    x, residual, gamma = make_noise(5, 16), make_noise(5, 16, seed=1), make_noise(16)
    expected = compute_rms_norm(x + residual, gamma)
    assert_close(run_node(tmp_path, "npuflow.AddRmsNorm", [x, residual, gamma], 2), [expected, x + residual])
    rows, _, scale = run_node(tmp_path, "npuflow.AddRmsNorm", [x, residual, gamma], 3, quantize=1)
    assert (np.abs(rows * scale[:, None] - expected) <= 0.501 * scale[:, None]).all()
    assert (np.abs(rows).max(1) == 127).all()
    expected = x[:, :8] * run_reference("Sigmoid", x[:, :8]) * x[:, 8:]
    assert_close(run_node(tmp_path, "npuflow.SwiGlu", [x]), [expected])
    assert_close(
        run_node(tmp_path, "npuflow.SwiGlu", [x], 2, quantize=1),
        run_node(tmp_path, "npuflow.DynamicQuant", [expected], 2),
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_split_norm_and_rotation(tmp_path, interleaved):
    qkv, cos, sin = make_noise(5, 64), make_noise(5, 3), make_noise(5, 3, seed=1)
    gammas = [make_noise(8), make_noise(8, seed=1)]
    *parts, value = np.split(qkv.reshape(5, 8, 8), [4, 6], 1)
    expected = [
        compute_rotation(compute_rms_norm(part, gamma), cos, sin, interleaved)
        for part, gamma in zip(parts, gammas, strict=True)
    ]
    attributes = {"num_heads": 4, "num_kv_heads": 2, "interleaved": interleaved}
    actual = run_node(tmp_path, "npuflow.SplitQkvRmsNormRope", [qkv, cos, sin, *gammas], 3, **attributes)
    assert_close(actual, [*expected, value])
    actual = run_node(
        tmp_path, "npuflow.RotaryPositionEmbedding", [value, cos, sin], interleaved=interleaved, offset=2
    )
    assert_close(
        actual, [np.concat([value[..., :2], compute_rotation(value[..., 2:], cos, sin, interleaved)], -1)]
    )


def test_cache_update_writes_the_last_slots_of_each_sequence(tmp_path):
    inputs = [make_noise(5, 2, 8), make_noise(14, 2, 8), make_noise(5, 2, 4), make_noise(14, 2, 4)]
    expected = [inputs[1].copy(), inputs[3].copy()]
    expected[0][NEW_SLOTS], expected[1][NEW_SLOTS] = inputs[0], inputs[2]
    assert_close(run_node(tmp_path, "npuflow.ScatterPaKvCache", inputs, 2, **SEQUENCES), expected)


@pytest.mark.parametrize("window", [0, 2])
def test_ragged_attention(tmp_path, window):
    inputs = [make_noise(5, 4, 8), make_noise(14, 2, 8), make_noise(14, 2, 6)]
    expected = compute_attention(*inputs, lambda _, position, key: 0 <= position - key < (window or 99))
    actual = run_node(tmp_path, "npuflow.FusedInferAttentionScore", inputs, window=window, **SEQUENCES)
    assert_close(actual, [expected])


def test_sparse_attention_on_a_latent_cache(tmp_path):
    query, key, head_weights = make_noise(5, 4, 8), make_noise(13, 1, 8), np.abs(make_noise(5, 4))
    [indices] = run_node(
        tmp_path, "npuflow.LightningIndexer", [query, key, head_weights], top_k=4, **SEQUENCES
    )
    for token, (start, slot) in enumerate(zip([0, 4, 8, 8, 8], NEW_SLOTS, strict=True)):
        scores = [
            sum(
                weight * max(0, row @ key[index, 0])
                for weight, row in zip(head_weights[token], query[token], strict=True)
            )
            for index in range(start, slot + 1)
        ]
        assert list(indices[token]) == [*sorted(range(len(scores)), key=lambda index: -scores[index]), -1][:4]
    expected = compute_attention(
        query, key, key[..., :6], lambda token, _, index: index in indices[token], scale=0.3
    )
    inputs, attributes = [query, key, None, indices], {"value_size": 6, "scale": 0.3, **SEQUENCES}
    assert_close(run_node(tmp_path, "npuflow.FusedInferAttentionScore", inputs, **attributes), [expected])


def test_mla_kernels(tmp_path):
    x, query_down, query_up = make_noise(5, 16), make_noise(12, 16), make_noise(3 * 10, 12)
    key_up, kv_down, query_gamma, kv_gamma = (
        make_noise(3, 8, 6),
        make_noise(12, 16, seed=1),
        make_noise(12),
        make_noise(8),
    )
    cos, sin, cache = make_noise(5, 2), make_noise(5, 2, seed=1), make_noise(13, 1, 12)
    query = (compute_rms_norm(x @ query_down.T, query_gamma) @ query_up.T).reshape(5, 3, 10)
    absorbed, kv, expected_cache = (
        np.einsum("thd,hcd->thc", query[..., :6], key_up),
        x @ kv_down.T,
        cache.copy(),
    )
    expected_cache[NEW_SLOTS, 0, :8] = compute_rms_norm(kv[:, :8], kv_gamma)
    expected_cache[NEW_SLOTS, :, 8:] = compute_rotation(kv[:, None, 8:], cos, sin)
    inputs = [x, query_down, query_up, key_up, kv_down, query_gamma, kv_gamma, cos, sin, cache]
    assert_close(
        run_node(tmp_path, "npuflow.MlaProlog", inputs, 2, **SEQUENCES),
        [np.concat([absorbed, compute_rotation(query[..., 6:], cos, sin)], -1), expected_cache],
    )
    assert_close(
        run_node(tmp_path, "npuflow.KvRmsNormRopeCache", [kv, *inputs[6:]], **SEQUENCES), [expected_cache]
    )
    assert_close(run_node(tmp_path, "npuflow.TransposeBatchMatMul", [query[..., :6], key_up]), [absorbed])


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_products(tmp_path, bits):
    rng = np.random.default_rng(bits)
    values, scale, bias = rng.integers(-8, 8, (6, 16), np.int8), make_noise(6, 2), make_noise(6)
    weight = (
        values
        if bits == 8
        else (values[:, ::2] + 8).view(np.uint8) + 16 * (values[:, 1::2] + 8).view(np.uint8)
    )
    x, x_scale = rng.integers(-127, 128, (5, 16), np.int8), make_noise(5)
    rows = x * x_scale[:, None]
    expected = [rows @ (values * scale.repeat(8, 1)).T + bias]
    inputs = [x, weight, scale, x_scale, bias]
    assert_close(run_node(tmp_path, "npuflow.QuantBatchMatmul", inputs, bits=bits, dtype="float32"), expected)
    inputs = [rows, weight, scale, bias]
    assert_close(run_node(tmp_path, "npuflow.WeightQuantBatchMatmul", inputs, bits=bits), expected)
    inputs = [x, weight[None], np.array([5], np.int32), scale[None], x_scale]
    attributes = {"token_count": 5, "top_k": 1, "expert_count": 1, "bits": bits, "dtype": "float32"}
    assert_close(run_node(tmp_path, "npuflow.GroupedMatmul", inputs, **attributes), [expected[0] - bias])


def test_gating_selects_from_the_best_groups(tmp_path):
    scores = np.array([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]], np.float32)
    logits, bias = np.log(scores / (1 - scores)), np.array([0, 0, 0, 0.2, 0, 0], np.float32)
    attributes = {"top_k": 2, "scoring": "sigmoid", "group_count": 3, "normalize": 1, "scale": 2.2}
    assert_close(
        run_node(tmp_path, "npuflow.MoeGatingTopK", [logits, bias], 2, **attributes),
        [np.array([[1.0, 1.2]], np.float32), np.array([[3, 2]], np.int32)],
    )


def test_experts_of_one_rank(tmp_path):
    x, logits, weight = make_noise(7, 8), make_noise(7, 6), make_noise(3, 4, 8)
    weights, indices = run_node(tmp_path, "npuflow.MoeGatingTopK", [logits], 2, top_k=2)
    rows, row_indices, sizes = run_node(
        tmp_path,
        "npuflow.MoeInitRouting",
        [x, indices],
        3,
        expert_count=6,
        first_expert=2,
        local_expert_count=3,
    )
    [rows] = run_node(
        tmp_path, "npuflow.GroupedMatmul", [rows, weight, sizes], token_count=7, top_k=2, expert_count=6
    )
    expected = np.zeros((7, 4), np.float32)
    for token, probabilities in enumerate(run_reference("Softmax", logits)):
        for expert in set(np.argsort(probabilities)[-2:]) & {2, 3, 4}:
            expected[token] += probabilities[expert] * weight[expert - 2] @ x[token]
    assert_close(run_node(tmp_path, "npuflow.MoeFinalizeRouting", [rows, row_indices, weights]), [expected])


def test_causal_convolution_continues_from_its_state(tmp_path):
    x, weight, state = make_noise(5, 6), make_noise(6, 4), make_noise(3, 3, 6)
    histories = [np.concat([previous, x[tokens]]) for previous, tokens in zip(state, TOKENS, strict=True)]
    sums = np.concat(
        [run_reference("Conv", rows.T[None], weight[:, None], group=6)[0].T for rows in histories]
    )
    assert_close(
        run_node(tmp_path, "npuflow.CausalConv1d", [x, weight, state], 2, **SEQUENCES),
        [sums * run_reference("Sigmoid", sums), np.stack([rows[-3:] for rows in histories])],
    )


def test_gated_delta_rule_matches_its_matrix_form(tmp_path):
    query, key, value = make_noise(5, 1, 4), make_noise(5, 1, 4, seed=1), make_noise(5, 2, 3)
    log_decay, beta, state = -np.abs(make_noise(5, 2)), make_noise(5, 2, seed=1), make_noise(3, 2, 4, 3)
    expected, expected_state = np.empty_like(value), state.copy()
    for token, sequence in enumerate([0, 1, 2, 2, 2]):
        unit_query, unit_key = (row / np.linalg.norm(row) for row in (query[token, 0], key[token, 0]))
        for head, matrix in enumerate(expected_state[sequence]):
            transition = np.eye(4) - beta[token, head] * np.outer(unit_key, unit_key)
            update = beta[token, head] * np.outer(unit_key, value[token, head])
            matrix[:] = np.exp(log_decay[token, head]) * transition @ matrix + update
            expected[token, head] = unit_query @ matrix / 2
    inputs = [query, key, value, log_decay, beta, state]
    assert_close(
        run_node(tmp_path, "npuflow.GatedDeltaRule", inputs, 2, **SEQUENCES), [expected, expected_state]
    )


@pytest.mark.parametrize("token_count", [1, 12, 4096])
def test_grouped_product_reads_only_the_selected_experts(token_count):
    operands = [((8 * token_count, 2048), "bfloat16"), ((128, 1536, 2048), "bfloat16"), ((128,), "int32")]
    work = describe_node("GroupedMatmul", *operands, token_count=token_count, top_k=8, expert_count=128)
    rng = np.random.default_rng(0)
    trials = rng.random((200, min(token_count, 200), 128)).argsort()[..., :8]
    active_count = np.mean([len(np.unique(trial)) for trial in trials])
    assert work.read == pytest.approx(active_count * 1536 * 2048 * 2 + 8 * token_count * 2048 * 2, rel=0.02)


def test_attention_reads_only_the_visible_slots():
    query, cache = ((8, 32, 128), "bfloat16"), ((100_000, 8, 128), "bfloat16")
    sequences = {"query_lengths": [1], "context_lengths": [4000], "sequence_counts": [8]}
    query_bytes, slot_bytes = 8 * 32 * 128 * 2, 8 * 128 * 2
    for operands, attributes, cache_bytes in [
        ([cache, cache], {}, 2 * 8 * 4000 * slot_bytes),
        ([cache, cache], {"window": 512}, 2 * 8 * 512 * slot_bytes),
        ([cache], {"value_size": 64}, 8 * 4000 * slot_bytes),
    ]:
        work = describe_node("FusedInferAttentionScore", query, *operands, **attributes, **sequences)
        assert (work.op.name, work.read) == ("DecodeAttention", query_bytes + cache_bytes)


@pytest.mark.parametrize(
    ("key_shape", "attributes", "message"),
    [
        ((12, 2, 8), {}, "add up to 13 slots, but its cache has 12"),
        ((13, 3, 8), {}, "4 query heads are not a multiple of its 3"),
        ((13, 2, 4), {}, r"'key_cache'\) has shape \[13, 2, 4\], expected \[S, G, 8\]"),
        ((13, 2, 8), {"sequence_counts": [1, 1]}, "add up to 4 tokens, but its input has 5"),
        ((13, 2, 8), {"context_lengths": [4, 2]}, "no query length may exceed"),
        ((13, 2, 8), {"windows": 2}, "attribute 'windows' is unknown"),
    ],
)
def test_invalid_attention_is_rejected(tmp_path, key_shape, attributes, message):
    inputs = [make_noise(5, 4, 8), make_noise(*key_shape), make_noise(*key_shape)]
    with pytest.raises(InvalidInputError, match=f"Node 'node'.*{message}"):
        run_node(tmp_path, "npuflow.FusedInferAttentionScore", inputs, **SEQUENCES | attributes)
