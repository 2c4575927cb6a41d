"""Rewrites the attention ops of ONNX and of ONNX Runtime into fused attention, cache and rotary kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from ....data.tensors.formats import UNKNOWN
from ....simulator.ops.base import Attrs, Invalid, UnsupportedOpError
from ....simulator.ops.library.llm_base import pad_inputs, read_attributes
from ....simulator.ops.library.llm_batched import (
    MASKED_SCORES,
    NORMALIZED_SCORES,
    VISIBLE_SCORES,
    get_head_shape,
)
from ..ir import Node, Value, get_op
from .builder import Builder, get_static_dim

_GROUP_QUERY_INPUTS = (
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink? k_scale! v_scale! q_norm_weight? k_norm_weight? query_seqlens!"
)
_GROUP_QUERY_ATTRIBUTES = {
    "num_heads": int, "kv_num_heads": int, "scale": 0.0, "softcap": 0.0, "causal": True, "qk_output": 0,
    "local_window_size": -1, "do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": -1,
    "qk_norm_epsilon": 1e-6, "q_norm_epsilon": 0.0, "k_norm_epsilon": 0.0,
}  # fmt: skip
# Only these default values are implemented.
_GROUP_QUERY_FIXED_ATTRIBUTES = {
    "k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0, "sliding_window_cache": 0,
}  # fmt: skip
_MULTI_HEAD_INPUTS = (
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? past_sequence_length! "
    "cache_indirection!"
)


def _bind_inputs(formals: str, inputs: Sequence[Value | None]) -> dict[str, Any]:
    """Return `inputs` by name. In `formals`, "name?" is optional and "name!" is not implemented."""
    names = formals.split()
    if len(inputs) > len(names):
        raise Invalid(f"it has {len(inputs)} inputs and takes at most {len(names)}")
    values = {}
    for port, formal in enumerate(names):
        value, name = inputs[port] if port < len(inputs) else None, formal.rstrip("?!")
        if value and formal.endswith("!"):
            raise UnsupportedOpError(f"it has input {port} ({name!r}), which is not implemented")
        if not value and name == formal:
            raise Invalid(f"required input {port} ({name!r}) is missing")
        values[name] = value
    return values


def _add_kernel(builder: Builder, op_type: str, inputs: Sequence[Any], **attrs: Any) -> list[Value]:
    op, name = get_op(f"npuflow.{op_type}"), f"{builder.node.name}/{op_type}"
    node = Node(name, op, op.upgrade(attrs, 0, 1), list(inputs), [], list(builder.node.sources))
    return builder.add_node(node, [f"{name}:{port}" for port in range(len(op.updated_inputs) or 1)])


def _append_to_cache(
    builder: Builder, key: Value, value: Value, past: Sequence[Any], heads: int, *lengths: Value
) -> tuple[list[Value], list[Value]]:
    """Return the key and value that attention reads, and the present ones, which may be unused."""
    if bool(past[0]) != bool(past[1]):
        raise Invalid("it requires both past_key and past_value, or neither")
    if past[0] and len(past[0].shape) != 4:
        raise Invalid(f"its past_key {list(past[0].shape)} must have rank 4")
    if not past[0] or not past[0].shape[2]:
        is_by_head = len(key.shape) == len(value.shape) == 4
        inputs = [key, value]
        return inputs, inputs if is_by_head else _add_kernel(
            builder, "AppendKvCache", inputs, num_kv_heads=heads
        )
    present = _add_kernel(builder, "AppendKvCache", [key, value, *past, *lengths], num_kv_heads=heads)
    return present, present


def _add_attention(
    builder: Builder, inputs: Sequence[Any], present: Sequence[Value], score_stage: int | None, **attrs: Any
) -> list[Value]:
    """Return the result, the present key and value, and the scores. Unused kernels are eliminated later."""
    outputs = [*_add_kernel(builder, "BatchAttention", inputs, **attrs), *present]
    if score_stage is not None:
        outputs += _add_kernel(builder, "BatchAttention", inputs, score_stage=score_stage, **attrs)
    return outputs


def _count_past_keys(past_key: Value | None) -> int:
    return max(0, past_key.shape[2]) if past_key else 0


def _select_new_keys(key: Value, past_key: Value | None) -> Value | None:
    """If the length of the past is dynamic, the kernel derives it from the shape of the new keys."""
    return key if past_key and past_key.shape[2] == UNKNOWN else None


def _rewrite_attention(builder: Builder, attrs: Attrs, *inputs: Any) -> list[Value]:
    """The softmax is computed in float32 or wider, whatever `softmax_precision` is."""
    query, key, value, mask, past_key, past_value, lengths = pad_inputs(inputs, 7)
    if lengths and past_key:
        raise Invalid("it has both nonpad_kv_seqlen and past_key")
    if (stage := attrs.get("qk_matmul_output_mode", 0)) not in range(NORMALIZED_SCORES + 1):
        raise Invalid(f"attribute 'qk_matmul_output_mode' is {stage}, expected 0 to {NORMALIZED_SCORES}")
    if attrs.get("scale") == 0:
        query = builder.apply_op("Mul", query, builder.add_constant(0, query.dtype))
    kv_heads = attrs.get("kv_num_heads", 0)
    operands, present = _append_to_cache(builder, key, value, (past_key, past_value), kv_heads)
    return _add_attention(
        builder,
        [query, *operands, mask, lengths, None, _select_new_keys(key, past_key)],
        present,
        stage,
        num_heads=attrs.get("q_num_heads", 0),
        num_kv_heads=kv_heads,
        scale=attrs.get("scale", 0.0),
        softcap=attrs.get("softcap", 0.0),
        left_window=attrs.get("left_window_size", -1),
        right_window=0 if attrs.get("is_causal") else attrs.get("right_window_size", -1),
        offset=_count_past_keys(past_key),
    )


def _split_last_axis(builder: Builder, tensor: Value, sizes: Sequence[int]) -> list[Value]:
    name, op = f"{builder.node.name}/Split", get_op("Split")
    attrs = op.upgrade({"axis": -1}, 13, len(sizes))
    node = Node(name, op, attrs, [tensor, builder.add_constant(sizes)], [], list(builder.node.sources))
    return builder.add_node(node, [f"{name}:{port}" for port in range(len(sizes))])


def _normalize_heads(builder: Builder, tensor: Value, weight: Value, epsilon: float) -> Value:
    hidden_size, head_size = get_static_dim(tensor, -1), get_static_dim(weight, -1)
    shapes = ([0, 0, hidden_size // max(1, head_size), head_size], [0, 0, hidden_size])
    by_head, merged = map(builder.add_constant, shapes)
    heads = builder.apply_op("Reshape", tensor, by_head, allowzero=0)
    normalized = builder.apply_op("RMSNormalization", heads, weight, axis=-1, epsilon=epsilon)
    return builder.apply_op("Reshape", normalized, merged, allowzero=0)


def _prepare_group_query_inputs(builder: Builder, attrs: Attrs, inputs: dict[str, Any]) -> list[Value]:
    """Return the query, key and value, after unpacking, normalization and rotation."""
    tensors = [inputs[name] for name in ("query", "key", "value")]
    head_counts = (attrs["num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"])
    for first, second in (("key", "value"), ("q_norm_weight", "k_norm_weight"), ("cos_cache", "sin_cache")):
        if bool(inputs[first]) != bool(inputs[second]):
            raise Invalid(f"it requires both {first} and {second}, or neither")
    if any(len(tensor.shape) != 3 for tensor in tensors if tensor):
        raise Invalid("its query, key and value must have rank 3")
    if not inputs["key"]:
        get_static_dim(tensors[0], -1)
        head_size = get_head_shape(tensors[0].shape, sum(head_counts))[-1]
        tensors = _split_last_axis(builder, tensors[0], [count * head_size for count in head_counts])
    if attrs["do_rotary"] and not inputs["cos_cache"]:
        raise Invalid("it has do_rotary=1, but no cos_cache and sin_cache")
    for index, prefix in enumerate("qk"):
        if weight := inputs[f"{prefix}_norm_weight"]:
            epsilon = attrs[f"{prefix}_norm_epsilon"] or attrs["qk_norm_epsilon"]
            tensors[index] = _normalize_heads(builder, tensors[index], weight, epsilon)
        if attrs["do_rotary"]:
            positions = inputs["position_ids"] or inputs["seqlens_k"]
            [tensors[index]] = _add_kernel(
                builder,
                "BatchRotaryEmbedding",
                [tensors[index], inputs["cos_cache"], inputs["sin_cache"], positions],
                num_heads=head_counts[index],
                interleaved=attrs["rotary_interleaved"],
                has_last_indices=int(not inputs["position_ids"]),
            )
    return tensors


def _rewrite_group_query_attention(builder: Builder, attrs: Attrs, *values: Any) -> list[Value]:
    attrs = read_attributes(attrs, _GROUP_QUERY_ATTRIBUTES | _GROUP_QUERY_FIXED_ATTRIBUTES)
    for name, default in _GROUP_QUERY_FIXED_ATTRIBUTES.items():
        if attrs[name] != default:
            raise UnsupportedOpError(
                f"attribute {name!r} is {attrs[name]!r}, and only {default!r} is implemented"
            )
    if attrs["qk_output"] > 2 or not attrs["local_window_size"]:
        raise Invalid("qk_output must be 0, 1 or 2, and local_window_size must be -1 or positive")
    inputs = _bind_inputs(_GROUP_QUERY_INPUTS, values)
    query, key, value = _prepare_group_query_inputs(builder, attrs, inputs)
    past, lengths = (inputs["past_key"], inputs["past_value"]), inputs["seqlens_k"]
    total_length = inputs["total_sequence_length"]
    operands, present = _append_to_cache(
        builder, key, value, past, attrs["kv_num_heads"], lengths, total_length
    )
    is_known = total_length.is_constant and total_length.size == 1
    sink = inputs["head_sink"]
    if attrs["smooth_softmax"] == 1 and not sink:
        sink = builder.add_constant([0] * attrs["num_heads"], query.dtype)
    return _add_attention(
        builder,
        [query, *operands, inputs["attention_bias"], lengths, sink],
        present,
        (None, VISIBLE_SCORES, NORMALIZED_SCORES)[attrs["qk_output"]],
        num_heads=attrs["num_heads"],
        num_kv_heads=attrs["kv_num_heads"],
        scale=attrs["scale"],
        softcap=attrs["softcap"],
        left_window=max(-1, attrs["local_window_size"] - 1),
        right_window=0 if attrs["causal"] else -1,
        has_last_indices=1,
        key_count=int(builder.constants.get_array(total_length).item()) if is_known else 0,
    )


def _convert_padding_mask(builder: Builder, mask: Value, key: Value, filter_value: Value) -> Value:
    """Return the term that a key_padding_mask adds to the scores. `key` includes the past."""
    apply_op, add_constant = builder.apply_op, builder.add_constant
    if len(mask.shape) not in (1, 2, 3):
        raise Invalid(f"its key_padding_mask {list(mask.shape)} must have rank 1, 2 or 3")
    if len(mask.shape) > 1:
        is_visible = apply_op("Greater", mask, add_constant(0, mask.dtype))
    elif get_static_dim(mask, 0) == get_static_dim(key, 0):
        positions = add_constant(range(get_static_dim(key, -2)), mask.dtype)
        is_visible = apply_op("Less", positions, builder.apply_reshape(mask, (-1, 1)))
    else:
        raise UnsupportedOpError(f"its key_padding_mask {list(mask.shape)} does not have one length a sample")
    bias = apply_op("Where", is_visible, add_constant(0, filter_value.dtype), filter_value)
    return apply_op("Unsqueeze", bias, add_constant([1, 2][: 4 - len(bias.shape)]))


def _rewrite_multi_head_attention(builder: Builder, attrs: Attrs, *values: Any) -> list[Value]:
    defaults = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
    attrs, inputs = read_attributes(attrs, defaults), _bind_inputs(_MULTI_HEAD_INPUTS, values)
    tensors, heads = [inputs[name] for name in ("query", "key", "value")], attrs["num_heads"]
    if not all(tensors):
        raise UnsupportedOpError(
            "it has packed inputs, and only separate query, key and value are implemented"
        )
    if inputs["bias"]:
        sizes = [get_static_dim(tensor, -1) * (heads if len(tensor.shape) == 4 else 1) for tensor in tensors]
        # A key or value of rank 4 is a projected cache, which already includes its bias.
        tensors = [
            tensor if len(tensor.shape) == 4 else builder.apply_op("Add", tensor, bias)
            for tensor, bias in zip(tensors, _split_last_axis(builder, inputs["bias"], sizes), strict=True)
        ]
    (query, key, value), mask = tensors, inputs["attention_bias"]
    operands, present = _append_to_cache(
        builder, key, value, (inputs["past_key"], inputs["past_value"]), heads
    )
    if inputs["key_padding_mask"]:
        filter_value = builder.add_constant(attrs["mask_filter_value"], query.dtype)
        padding = _convert_padding_mask(builder, inputs["key_padding_mask"], operands[0], filter_value)
        mask = builder.apply_op("Add", mask, padding) if mask else padding
    return _add_attention(
        builder,
        [query, *operands, mask, None, None, _select_new_keys(key, inputs["past_key"])],
        present,
        MASKED_SCORES,
        num_heads=heads,
        num_kv_heads=heads,
        scale=attrs["scale"],
        right_window=0 if attrs["unidirectional"] else -1,
        offset=_count_past_keys(inputs["past_key"]),
    )


def _rewrite_rotary_embedding(builder: Builder, attrs: Attrs, *inputs: Any) -> list[Value]:
    x, heads = inputs[0], attrs.get("num_heads", 0)
    return _add_kernel(
        builder,
        "BatchRotaryEmbedding",
        inputs,
        num_heads=heads,
        interleaved=attrs.get("interleaved", 0),
        rotary_size=attrs.get("rotary_embedding_dim") or max(0, get_head_shape(x.shape, heads)[-1]),
    )


def _rewrite_microsoft_rotary_embedding(builder: Builder, attrs: Attrs, *values: Any) -> list[Value]:
    defaults = {
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "interleaved": 0,
        "is_packed_batching": 0,
        "scale": 1.0,
    }
    attrs = read_attributes(attrs, defaults)
    x, positions, cos, sin = _bind_inputs("input position_ids cos_cache sin_cache", values).values()
    if attrs["is_packed_batching"] or attrs["scale"] != 1:
        raise UnsupportedOpError("only is_packed_batching=0 and scale=1 are implemented")
    if len(x.shape) == 3 and not attrs["num_heads"] and len(cos.shape) == 2:
        attrs["num_heads"] = get_static_dim(x, -1) // max(1, 2 * get_static_dim(cos, -1))
    return _rewrite_rotary_embedding(builder, attrs, x, cos, sin, positions)


ATTENTION_REWRITES: dict[str, Callable[..., Any]] = {
    "Attention": _rewrite_attention,
    "RotaryEmbedding": _rewrite_rotary_embedding,
    "com.microsoft.GroupQueryAttention": _rewrite_group_query_attention,
    "com.microsoft.MultiHeadAttention": _rewrite_multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rewrite_microsoft_rotary_embedding,
}
