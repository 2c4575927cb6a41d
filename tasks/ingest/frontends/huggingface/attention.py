"""The kernels of grouped-query attention, and of the linear attention in hybrid models."""

from .builder import Activation, StepBuilder, describe_sequences
from .config import GroupedAttention, LinearAttention
from .graph import SLICE_END, Axis, Extent
from .quantization import Scheme


def apply_grouped_attention(
    builder: StepBuilder,
    name: str,
    source: Activation,
    attention: GroupedAttention,
    window: int,
    scheme: Scheme | None,
) -> str:
    """`window` is the number of keys that a query sees, or 0 for all."""
    graph, config, step, head_size = builder.graph, builder.config, builder.step, attention.head_size
    heads, kv_heads = Axis("heads", attention.head_count), Axis("kv_heads", attention.kv_head_count)
    query_size, kv_size = Extent(heads, head_size), Extent(kv_heads, head_size)
    sizes = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
    if attention.has_output_gate:
        sizes = {f"{name}.gate_proj": query_size} | sizes
    qkv = builder.apply_linear(
        f"{name}.qkv_proj", source, config.hidden_size, sizes, scheme, attention.has_qkv_bias
    )
    gate = ""
    if attention.has_output_gate:
        gate = graph.slice_tensor(f"{name}/gate", qkv, 1, 0, query_size)
        qkv = graph.slice_tensor(f"{name}/qkv", qkv, 1, query_size, SLICE_END)
    gammas = [
        builder.add_weight(f"{name}.{kind}_norm.weight", head_size)
        for kind in "qk"
        if attention.has_head_norms
    ]
    query, key, value = graph.add_node(
        f"{name}/rotary", "npuflow.SplitQkvRmsNormRope", qkv, *builder.get_rotary_tables(step), *gammas,
        output_count=3, num_heads=Extent(heads), num_kv_heads=Extent(kv_heads), epsilon=config.epsilon,
    )  # fmt: skip
    key_cache, value_cache = (
        builder.add_cache(f"{name}/{kind}_cache", step, Extent(kv_heads), head_size)
        for kind in ("key", "value")
    )
    sequences = describe_sequences(step)
    caches = graph.add_node(
        f"{name}/write_cache", "npuflow.ScatterPaKvCache", key, key_cache, value, value_cache,
        output_count=2, **sequences,
    )  # fmt: skip
    output = graph.apply_op(
        f"{name}/attention", "npuflow.FusedInferAttentionScore", query, *caches, window=window, **sequences
    )
    output = graph.reshape_tensor(f"{name}/merge_heads", output, graph.token_count, -1)
    if gate:
        output = graph.apply_op(
            f"{name}/gated", "Mul", output, graph.apply_op(f"{name}/sigmoid", "Sigmoid", gate)
        )
    return builder.apply_linear(
        f"{name}.o_proj",
        Activation(output),
        query_size,
        config.hidden_size,
        scheme,
        attention.has_output_bias,
    )


def apply_linear_attention(
    builder: StepBuilder, name: str, source: Activation, attention: LinearAttention, scheme: Scheme | None
) -> str:
    """The gated delta rule. Its weights have the checkpoint's sizes but not its layout: it is only timed."""
    graph, hidden_size, token_count = builder.graph, builder.config.hidden_size, builder.graph.token_count
    heads = Axis("heads", attention.key_head_count)
    value_heads = Extent(heads, attention.value_head_count // attention.key_head_count)
    key_size = Extent(heads, attention.key_size)
    value_size = Extent(heads, value_heads.unit_size * attention.value_size)
    channels = Extent(heads, 2 * key_size.unit_size + value_size.unit_size)
    sequences = describe_sequences(builder.step)

    sizes = {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": value_size}
    projected = builder.apply_linear(f"{name}.in_proj_qkvz", source, hidden_size, sizes, scheme)
    qkv, gate = graph.split_tensor(f"{name}/split_gate", projected, 1, channels, value_size)
    sizes = {f"{name}.in_proj_b": value_heads, f"{name}.in_proj_a": value_heads}
    rates = builder.apply_linear(f"{name}.in_proj_ba", source, hidden_size, sizes)
    beta, decay = graph.split_tensor(f"{name}/split_rates", rates, 1, value_heads, value_heads)
    beta = graph.apply_op(f"{name}/beta", "Sigmoid", beta)
    decay = graph.apply_op(f"{name}/biased", "Add", decay, builder.add_weight(f"{name}.dt_bias", value_heads))
    decay = graph.apply_op(f"{name}/softplus", "Softplus", decay)
    decay = graph.apply_op(
        f"{name}/log_decay", "Mul", decay, builder.add_weight(f"{name}.A_log", value_heads)
    )

    qkv, _ = graph.add_node(
        f"{name}.conv1d",
        "npuflow.CausalConv1d",
        qkv,
        builder.add_weight(f"{name}.conv1d.weight", channels, attention.kernel_size),
        builder.add_state(f"{name}/convolution_state", attention.kernel_size - 1, channels),
        output_count=2,
        **sequences,
    )
    parts = graph.split_tensor(f"{name}/split_qkv", qkv, 1, key_size, key_size, value_size)
    head_sizes = (attention.key_size, attention.key_size, attention.value_size)
    head_tensors = [
        graph.reshape_tensor(f"{name}/{kind}", part, token_count, -1, size)
        for kind, part, size in zip(("query", "key", "value"), parts, head_sizes, strict=True)
    ]
    state = builder.add_state(
        f"{name}/state", value_heads, attention.key_size, attention.value_size,
        dtype="float32" if attention.has_float32_state else "",
    )  # fmt: skip
    output, _ = graph.add_node(
        f"{name}/attention",
        "npuflow.GatedDeltaRule",
        *head_tensors,
        decay,
        beta,
        state,
        output_count=2,
        **sequences,
    )
    output = builder.apply_norm(f"{name}.norm", output, attention.value_size)
    output = graph.reshape_tensor(f"{name}/merge_heads", output, token_count, -1)
    gate = graph.apply_op(f"{name}/silu", "Mul", gate, graph.apply_op(f"{name}/sigmoid", "Sigmoid", gate))
    output = graph.apply_op(f"{name}/gated", "Mul", output, gate)
    return builder.apply_linear(f"{name}.out_proj", Activation(output), value_size, hidden_size, scheme)
