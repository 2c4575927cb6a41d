"""Parses config.json. No code of the model's directory is imported or executed."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from .....data.errors import InvalidInputError
from .....data.limits import MAX_LAYERS
from .....data.options.model_directory import find_config_file, read_json_object
from .architectures import (
    ARCHITECTURES,
    CLASS_MODEL_TYPES,
    INERT_FIELDS,
    NEUTRAL_VALUES,
    Architecture,
    ExpertStyle,
)
from .fields import ConfigFields
from .quantization import QuantizationPlan, read_checkpoint_plan
from .rope import Rope, read_rope

AttentionKind = Literal["full_attention", "sliding_attention", "linear_attention"]
_DTYPES = ("bfloat16", "float16", "float32")
_MAX_HEAD_SIZE = 1 << 16


class GroupedAttention(NamedTuple):
    head_count: int
    kv_head_count: int
    head_size: int
    has_qkv_bias: bool
    has_output_bias: bool
    has_head_norms: bool
    has_output_gate: bool


class Indexer(NamedTuple):
    """Sparse attention: it selects the `top_k` keys that each query attends to."""

    head_count: int
    head_size: int
    top_k: int


class LatentAttention(NamedTuple):
    head_count: int
    query_rank: int | None  # None if the query has one projection
    kv_rank: int
    unrotated_size: int
    rotated_size: int
    value_size: int
    has_bias: bool
    indexer: Indexer | None


class LinearAttention(NamedTuple):
    key_head_count: int
    value_head_count: int
    key_size: int
    value_size: int
    kernel_size: int
    has_float32_state: bool


class Experts(NamedTuple):
    style: ExpertStyle
    count_field: str
    expert_count: int
    size_field: str
    intermediate_size: int
    top_k: int
    normalizes_weights: bool
    shared_size: int = 0  # the intermediate size of all shared experts together
    scoring: str = "softmax"
    scale: float = 1.0
    has_selection_bias: bool = False
    group_count: int = 1
    top_group_count: int = 1


class Layer(NamedTuple):
    attention_kind: AttentionKind
    has_experts: bool


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    dtype: str
    hidden_size: int
    vocab_size: int
    intermediate_size: int  # 0 if no layer is dense
    max_position_embeddings: int | None
    epsilon: float
    has_tied_embeddings: bool
    has_mlp_bias: bool
    layers: tuple[Layer, ...]
    attention: GroupedAttention | LatentAttention
    linear_attention: LinearAttention | None
    sliding_window: int | None
    rope: Rope
    experts: Experts | None
    quantization_plan: QuantizationPlan | None
    quantization_error: str  # why the checkpoint's quantization is unsupported; --quantization overrides it
    notes: tuple[str, ...]

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def quantization(self) -> str | None:
        return self.quantization_plan.name if self.quantization_plan else None

    @property
    def supports_numerics(self) -> bool:
        return ARCHITECTURES[self.model_type].supports_numerics


def _read_grouped_attention(fields: ConfigFields, architecture: Architecture) -> GroupedAttention:
    head_count = fields.get_integer("num_attention_heads")
    kv_head_count = fields.get_integer("num_key_value_heads", head_count)
    if head_count % kv_head_count:
        fields.reject_field("num_key_value_heads", f"a divisor of num_attention_heads ({head_count})")
    default_size = fields.get_integer("hidden_size") // head_count
    head_size = fields.get_integer("head_dim", default_size, minimum=2, maximum=_MAX_HEAD_SIZE)
    if head_size % 2:
        fields.reject_field("head_dim", "an even number (by default, hidden_size / num_attention_heads)")
    has_bias = architecture.bias_style.startswith("configured") and fields.get_switch("attention_bias")
    has_qkv_bias = has_bias
    if architecture.bias_style == "qkv":
        has_qkv_bias = fields.get_switch("qkv_bias", True)
        fields.get_choice("attention_bias", (has_qkv_bias,), has_qkv_bias)
    if architecture.has_head_norms:
        fields.get_switch("use_qk_norm")  # transformers and vLLM apply the norms with either value
    has_gate = architecture.is_hybrid and fields.get_switch("attn_output_gate", True)
    return GroupedAttention(
        head_count, kv_head_count, head_size, has_qkv_bias, has_bias, architecture.has_head_norms, has_gate
    )


def _read_latent_attention(fields: ConfigFields, architecture: Architecture) -> LatentAttention:
    head_count = fields.get_integer("num_attention_heads")
    fields.get_choice("num_key_value_heads", (head_count,), head_count)
    fields.get_value("head_dim")  # transformers derives it from qk_rope_head_dim
    rotated_size = fields.get_integer("qk_rope_head_dim", 64, maximum=_MAX_HEAD_SIZE)
    if rotated_size % 2:
        fields.reject_field("qk_rope_head_dim", "an even number")
    indexer, query_rank = None, fields.get_optional_integer("q_lora_rank")
    if architecture.has_indexer:
        query_rank = fields.get_integer("q_lora_rank")
        indexer = Indexer(
            fields.get_integer("index_n_heads"),
            fields.get_integer("index_head_dim", minimum=rotated_size),
            fields.get_integer("index_topk"),
        )
    return LatentAttention(
        head_count,
        query_rank,
        kv_rank=fields.get_integer("kv_lora_rank", 512),
        unrotated_size=fields.get_integer("qk_nope_head_dim", 128),
        rotated_size=rotated_size,
        value_size=fields.get_integer("v_head_dim", 128),
        has_bias=fields.get_switch("attention_bias"),
        indexer=indexer,
    )


def _read_linear_attention(fields: ConfigFields) -> LinearAttention:
    attention = LinearAttention(
        fields.get_integer("linear_num_key_heads"),
        fields.get_integer("linear_num_value_heads"),
        fields.get_integer("linear_key_head_dim"),
        fields.get_integer("linear_value_head_dim"),
        fields.get_integer("linear_conv_kernel_dim", 4, minimum=2),
        fields.get_choice("mamba_ssm_dtype", _DTYPES, "bfloat16") == "float32",
    )
    if attention.value_head_count % attention.key_head_count:
        fields.reject_field("linear_num_value_heads", "a multiple of linear_num_key_heads")
    return attention


def _read_deepseek_routing(fields: ConfigFields, experts: Experts) -> Experts:
    method = fields.get_choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), "greedy")
    experts = experts._replace(
        shared_size=experts.intermediate_size * (fields.get_optional_integer("n_shared_experts") or 0),
        scoring=fields.get_choice("scoring_func", ("softmax", "sigmoid"), "softmax"),
        scale=fields.get_number("routed_scaling_factor", 1.0),
        has_selection_bias=method == "noaux_tc",
    )
    group_count, top_group_count = fields.get_integer("n_group", 1), fields.get_integer("topk_group", 1)
    if method == "greedy":
        return experts
    group_size, remainder = divmod(experts.expert_count, group_count)
    if remainder or (experts.has_selection_bias and group_size < 2):
        fields.reject_field(
            "n_group", f"a divisor of {experts.count_field} ({experts.expert_count}) below it"
        )
    if not (minimum := -(-experts.top_k // group_size)) <= top_group_count <= group_count:
        fields.reject_field("topk_group", f"{minimum} to {group_count}")
    return experts._replace(group_count=group_count, top_group_count=top_group_count)


def _read_experts(fields: ConfigFields, style: ExpertStyle) -> Experts:
    names = ("num_experts", "num_local_experts")
    count_field = fields.select_spelling(*(("n_routed_experts", *names) if "deepseek" in style else names))
    size_field = "intermediate_size" if style == "mixtral" else "moe_intermediate_size"
    count = fields.get_integer(count_field)
    experts = Experts(
        style,
        count_field,
        count,
        size_field,
        fields.get_integer(size_field),
        top_k=fields.get_integer("num_experts_per_tok", maximum=count),
        normalizes_weights=style == "mixtral" or fields.get_switch("norm_topk_prob"),
    )
    if style == "qwen":
        shared_size = fields.get_optional_integer("shared_expert_intermediate_size")
        return experts._replace(shared_size=shared_size or 0)
    return experts if style == "mixtral" else _read_deepseek_routing(fields, experts)


def _read_layer_list(fields: ConfigFields, name: str, choices: tuple[str, ...], layer_count: int) -> list:
    entries = fields.get_list(name, str)
    if entries and (len(entries) != layer_count or not set(entries) <= set(choices)):
        fields.reject_field(name, f"a list of {layer_count} entries, each one of {', '.join(choices)}")
    return entries


def _list_expert_layers(fields: ConfigFields, style: ExpertStyle | None, layer_count: int) -> list[bool]:
    indices = range(layer_count)
    if style is None or style == "mixtral":
        return [style is not None] * layer_count
    if style == "qwen":
        dense_indices = set(fields.get_list("mlp_only_layers", int))
        step = fields.get_integer("decoder_sparse_step", 1)
        return [index not in dense_indices and (index + 1) % step == 0 for index in indices]
    first_index = fields.get_integer("first_k_dense_replace", 0, minimum=0)
    step = fields.get_integer("moe_layer_freq", 1)
    if kinds := _read_layer_list(fields, "mlp_layer_types", ("dense", "sparse"), layer_count):
        return [kind == "sparse" for kind in kinds]
    return [index >= first_index and index % step == 0 for index in indices]


def _read_sliding_window(fields: ConfigFields, architecture: Architecture) -> int | None:
    if architecture.window_rule == "none":
        return None
    window = fields.get_optional_integer("sliding_window")
    has_switch = "use_sliding_window" in architecture.defaults
    return window if not has_switch or fields.get_switch("use_sliding_window") else None


def _list_attention_kinds(
    fields: ConfigFields, architecture: Architecture, layer_count: int, window: int | None, notes: list[str]
) -> list[AttentionKind]:
    indices = range(layer_count)
    if architecture.is_hybrid:
        interval = fields.get_integer("full_attention_interval", 4)
        return _read_layer_list(
            fields, "layer_types", ("full_attention", "linear_attention"), layer_count
        ) or ["linear_attention" if (index + 1) % interval else "full_attention" for index in indices]
    if architecture.has_indexer:
        fields.get_value("layer_types")  # every layer has sparse attention, under several names
        if set(fields.get_list("indexer_types", str)) - {"full"}:
            notes.append("indexer_types is not modelled: every layer is timed with its own indexer.")
        return ["full_attention"] * layer_count
    choices = ("full_attention", "sliding_attention") if window else ("full_attention",)
    if kinds := _read_layer_list(fields, "layer_types", choices, layer_count):
        return kinds
    boundary = fields.get_integer("max_window_layers", 28, minimum=0)
    sliding_indices = {
        "upper_layers": indices[boundary:],
        "alternate_layers": indices[:boundary:2],
    }.get(architecture.window_rule, indices)
    return [
        "sliding_attention" if window and index in sliding_indices else "full_attention" for index in indices
    ]


def _check_unread_fields(fields: ConfigFields, model_type: str, notes: list[str]) -> None:
    unknown_names = []
    for name in fields.list_unread_names():
        if name in NEUTRAL_VALUES:
            if fields.values[name] != NEUTRAL_VALUES[name]:
                fields.reject_field(name, f"{json.dumps(NEUTRAL_VALUES[name])}, for model_type {model_type}")
        elif name not in INERT_FIELDS and not name.startswith("_") and not name.endswith("_token_id"):
            unknown_names.append(name)
    if unknown_names:
        notes.append(
            f"These fields are not modelled for model_type {model_type}: {', '.join(unknown_names)}."
        )


def _check_model_classes(root: ConfigFields, model_type: str, notes: list[str]) -> None:
    """A model with its own code can have a known `model_type` and other arithmetic."""
    model_types = {name.casefold(): value for name, value in CLASS_MODEL_TYPES.items()}
    for name in root.get_list("architectures", str):
        if not (class_type := model_types.get(name.casefold())):
            root.reject_field("architectures", ", ".join(CLASS_MODEL_TYPES))
        if ARCHITECTURES[class_type] != ARCHITECTURES[model_type]:
            notes.append(f"architectures has {name}, which vLLM would run. {model_type} is modelled instead.")


def _select_text_fields(root: ConfigFields, notes: list[str]) -> ConfigFields:
    """Return the fields of the language model, which a multimodal model nests in `text_config`."""
    fields = root.get_object("text_config")
    if not fields.values:
        return root
    for name in ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "quantize"):
        if fields.values.get(name) is None and name in root.values:
            fields.values[name] = root.values[name]
    if root.values.get("vision_config"):
        notes.append("Only text is modelled. The weights and the time of vision_config are not counted.")
    return fields


def read_model_config(path: Path) -> ModelConfig:
    """Read the file `path`, or config.json if `path` is a directory."""
    path, notes = find_config_file(path), []
    root = ConfigFields(path, read_json_object(path))
    model_type = root.get_choice("model_type", ARCHITECTURES)
    _check_model_classes(root, model_type, notes)
    fields, architecture = _select_text_fields(root, notes), ARCHITECTURES[model_type]
    fields.values = {**architecture.defaults, **fields.values}
    fields.get_value("model_type")
    fields.get_choice("hidden_act", ("silu", "swish"), "silu")
    layer_count = fields.get_integer("num_hidden_layers", maximum=MAX_LAYERS)
    if architecture.has_latent_attention:
        attention = _read_latent_attention(fields, architecture)
        rope = read_rope(fields, attention.rotated_size, fields.get_switch("rope_interleave", True), False)
    else:
        attention = _read_grouped_attention(fields, architecture)
        rope = read_rope(fields, attention.head_size, False, allows_partial=architecture.is_hybrid)
    window = _read_sliding_window(fields, architecture)
    attention_kinds = _list_attention_kinds(fields, architecture, layer_count, window, notes)
    expert_layers = _list_expert_layers(fields, architecture.expert_style, layer_count)
    experts = _read_experts(fields, architecture.expert_style) if architecture.expert_style else None
    if experts and experts.style == "deepseek_v2" and experts.normalizes_weights:
        notes.append("norm_topk_prob is applied as in vLLM. transformers ignores it for deepseek_v2.")
    if "attn_factor" in fields.get_object(fields.select_spelling("rope_scaling", "rope_parameters")).values:
        notes.append("attn_factor of the rotary embedding is applied as in vLLM. transformers ignores it.")
    plan, quantization_error = None, ""
    try:
        plan = read_checkpoint_plan(fields, any(expert_layers), notes)
    except InvalidInputError as error:
        quantization_error = f"{error.message} Or choose a scheme with --quantization."
    fields.select_spelling("intermediate_size", "quantization_config")
    config = ModelConfig(
        model_type,
        dtype=fields.get_choice(fields.select_spelling("dtype", "torch_dtype"), _DTYPES, "bfloat16"),
        hidden_size=fields.get_integer("hidden_size"),
        vocab_size=fields.get_integer("vocab_size"),
        intermediate_size=0 if all(expert_layers) else fields.get_integer("intermediate_size"),
        max_position_embeddings=fields.get_optional_integer("max_position_embeddings"),
        epsilon=fields.get_number("rms_norm_eps", 1e-6),
        has_tied_embeddings=fields.get_switch("tie_word_embeddings"),
        has_mlp_bias=architecture.bias_style == "configured_with_mlp" and fields.get_switch("mlp_bias"),
        layers=tuple(map(Layer, attention_kinds, expert_layers, strict=True)),
        attention=attention,
        linear_attention=_read_linear_attention(fields) if architecture.is_hybrid else None,
        sliding_window=window,
        rope=rope,
        experts=experts if any(expert_layers) else None,
        quantization_plan=plan,
        quantization_error=quantization_error,
        notes=(),
    )
    for name in architecture.defaults:
        fields.get_value(name)
    _check_unread_fields(fields, model_type, notes)
    return replace(config, notes=tuple(notes))
