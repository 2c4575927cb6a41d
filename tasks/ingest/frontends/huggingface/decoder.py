"""Builds the graph of a decoder on one device: of all of it, or of one of its blocks."""

from itertools import accumulate

from .attention import apply_grouped_attention, apply_linear_attention
from .builder import Activation, StepBuilder, quantizes_input
from .config import GroupedAttention, ModelConfig
from .feed_forward import apply_experts, apply_mlp, get_expert_module, get_shared_module
from .graph import StepGraph
from .latent_attention import apply_latent_attention
from .quantization import QuantizationPlan
from .step import Block, LayerSchemes, RequestGroup, StepShape

INPUT_NAME, TOKEN_IDS_NAME, OUTPUT_NAME = "input_ids", "token_ids", "logits"


def list_layer_blocks(config: ModelConfig, plan: QuantizationPlan | None) -> list[Block]:
    """Return one block per layer. The last module of each part decides whether that part is quantized."""
    if not plan:
        return [Block("layer", layer) for layer in config.layers]
    blocks = []
    for index, layer in enumerate(config.layers):
        attention = (
            "linear_attn.out_proj" if layer.attention_kind == "linear_attention" else "self_attn.o_proj"
        )
        modules = [attention, "mlp.down_proj"]
        if layer.has_experts and config.experts:
            name = get_expert_module(config.experts)
            modules[1:] = (
                f"{name}.{get_shared_module(config.experts)}.down_proj",
                f"{name}.experts.0.down_proj",
            )
        schemes = (plan.select_scheme(f"model.layers.{index}.{module}") for module in modules)
        blocks.append(Block("layer", layer, LayerSchemes(*schemes)))
    return blocks


def _add_embedding_weight(builder: StepBuilder) -> str:
    name = f"{builder.prefix}model.embed_tokens.weight"
    return builder.add_weight(name, builder.vocabulary, builder.config.hidden_size)


def _apply_embedding(builder: StepBuilder, token_ids: str) -> str:
    name = f"{builder.prefix}model.embed_tokens"
    return builder.graph.apply_op(name, "Gather", _add_embedding_weight(builder), token_ids, role="lookup")


def _apply_layer(
    builder: StepBuilder, name: str, block: Block, hidden: str, residual: str
) -> tuple[str, str]:
    """Return the layer's last output and the residual. The next norm adds them."""
    config, layer, schemes = builder.config, block.layer, block.schemes
    assert layer is not None
    is_linear = layer.attention_kind == "linear_attention"
    # A norm can quantize its output only if all of its consumers are quantized.
    quantizes = (
        quantizes_input(schemes.attention)
        and isinstance(config.attention, GroupedAttention)
        and not is_linear
    )
    source, residual = builder.apply_residual_norm(f"{name}.input_layernorm", hidden, residual, quantizes)
    if is_linear and config.linear_attention:
        hidden = apply_linear_attention(
            builder, f"{name}.linear_attn", source, config.linear_attention, schemes.attention
        )
    elif isinstance(config.attention, GroupedAttention):
        window = (layer.attention_kind == "sliding_attention" and config.sliding_window) or 0
        hidden = apply_grouped_attention(
            builder, f"{name}.self_attn", source, config.attention, window, schemes.attention
        )
    else:
        hidden = apply_latent_attention(
            builder, f"{name}.self_attn", source, config.attention, schemes.attention
        )
    quantizes = quantizes_input(schemes.mlp) and not layer.has_experts
    source, residual = builder.apply_residual_norm(
        f"{name}.post_attention_layernorm", hidden, residual, quantizes
    )
    if layer.has_experts and config.experts:
        module = f"{name}.{get_expert_module(config.experts)}"
        return apply_experts(builder, module, source.tensor, config.experts, schemes), residual
    return apply_mlp(builder, f"{name}.mlp", source, config.intermediate_size, schemes.mlp), residual


def _apply_head(builder: StepBuilder, hidden: str, residual: str, rows: list[int] | None = None) -> str:
    """Return the float32 logits of the tokens at `rows`, or of all tokens."""
    graph, config, name = builder.graph, builder.config, f"{builder.prefix}lm_head"
    source, _ = builder.apply_residual_norm(f"{builder.prefix}model.norm", hidden, residual)
    if rows:
        source = Activation(graph.gather_rows(f"{name}/last_tokens", source.tensor, rows))
    graph.logit_row_count = len(rows) if rows else graph.token_count
    op = "npuflow.TiedMatMul" if config.has_tied_embeddings and builder.is_self_contained else "Gemm"
    if config.has_tied_embeddings:
        weight = _add_embedding_weight(builder)
    else:
        weight = builder.add_weight(f"{name}.weight", builder.vocabulary, config.hidden_size)
    logits = graph.apply_op(name, op, source.tensor, weight, role="logits", transB=1)
    return builder.cast_tensor(f"{name}/float32", logits, "float32")


def build_block_graph(
    config: ModelConfig, block: Block, step: StepShape, dtype: str, prefix: str = ""
) -> StepGraph:
    """Return the graph of `block` as a serving engine runs it. All names start with `prefix`.

    The head computes each request's next token. The graph of a "send" block only declares its tensors.
    """
    builder = StepBuilder(config, step, dtype, prefix)
    graph = builder.graph
    if block.kind == "embedding":
        token_ids = builder.add_input(f"{prefix}{INPUT_NAME}", graph.token_count, dtype="int32")
        graph.outputs = [_apply_embedding(builder, token_ids)]
        return graph
    hidden, residual = (
        builder.add_input(f"{prefix}{name}", graph.token_count, config.hidden_size)
        for name in ("hidden", "residual")
    )
    if block.kind == "layer":
        graph.outputs = list(_apply_layer(builder, f"{prefix}layer", block, hidden, residual))
    elif block.kind == "head":
        lengths = (group.new_tokens for group in builder.step for _ in range(group.request_count))
        logits = _apply_head(builder, hidden, residual, [end - 1 for end in accumulate(lengths)])
        graph.outputs = [graph.apply_op(f"{prefix}next_tokens", "ArgMax", logits, axis=1, keepdims=0)]
    return graph


def build_prefill_graph(
    config: ModelConfig, layer_blocks: list[Block], request_count: int, length: int, dtype: str
) -> StepGraph:
    """Return the graph from packed int32 token ids to logits [requests, length, vocabulary]."""
    builder = StepBuilder(config, (RequestGroup(request_count, length),), dtype, is_self_contained=True)
    graph = builder.graph
    token_ids = builder.add_input(TOKEN_IDS_NAME, graph.token_count, dtype="int32")
    hidden, residual = _apply_embedding(builder, token_ids), ""
    for index, block in enumerate(layer_blocks):
        graph.layer_index = index
        hidden, residual = _apply_layer(builder, f"model.layers.{index}", block, hidden, residual)
    logits = _apply_head(builder, hidden, residual)
    graph.outputs = [graph.reshape_tensor("lm_head/requests", logits, request_count, length, -1)]
    return graph
