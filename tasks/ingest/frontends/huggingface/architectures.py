"""What each `model_type` implies beyond the fields of its config.json."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

ExpertStyle = Literal["mixtral", "qwen", "deepseek_v2", "deepseek_v3"]
WindowRule = Literal["none", "all_layers", "upper_layers", "alternate_layers"]


class Architecture(NamedTuple):
    defaults: Mapping[str, Any] = {}  # for absent fields, as in transformers; null does not select them
    bias_style: Literal["none", "qkv", "configured", "configured_with_mlp"] = "configured"
    has_head_norms: bool = False  # an RMS norm on each query and key head
    window_rule: WindowRule = "none"
    expert_style: ExpertStyle | None = None
    has_latent_attention: bool = False
    has_indexer: bool = False
    is_hybrid: bool = False  # gated attention in some layers, and linear attention in the others
    is_multimodal: bool = False

    @property
    def supports_numerics(self) -> bool:
        return not (self.has_indexer or self.is_hybrid or self.is_multimodal)


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_DEEPSEEK_V2 = {"q_lora_rank": 1536, "n_shared_experts": 2}
_DEEPSEEK_V3 = {
    "q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
    "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}  # fmt: skip
_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True}

_DEEPSEEK = Architecture(_DEEPSEEK_V3, expert_style="deepseek_v3", has_latent_attention=True)
_QWEN3_5 = Architecture(_HYBRID | {"mamba_ssm_dtype": "float32"}, has_head_norms=True, is_hybrid=True)

ARCHITECTURES: dict[str, Architecture] = {
    "llama": Architecture(bias_style="configured_with_mlp"),
    "mistral": Architecture(
        {"num_key_value_heads": 8, "sliding_window": 4096}, "none", window_rule="all_layers"
    ),
    "mixtral": Architecture(
        {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        "none",
        window_rule="all_layers",
        expert_style="mixtral",
    ),
    "qwen2": Architecture(_QWEN, "qkv", window_rule="upper_layers"),
    "qwen2_moe": Architecture(
        _QWEN | {"shared_expert_intermediate_size": 5632},
        "qkv",
        window_rule="alternate_layers",
        expert_style="qwen",
    ),
    "qwen3": Architecture(_QWEN | {"head_dim": 128}, has_head_norms=True, window_rule="upper_layers"),
    "qwen3_moe": Architecture(
        _QWEN | {"num_key_value_heads": 4}, has_head_norms=True, window_rule="all_layers", expert_style="qwen"
    ),
    "deepseek_v2": Architecture(_DEEPSEEK_V2, expert_style="deepseek_v2", has_latent_attention=True),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": _DEEPSEEK._replace(is_multimodal=True),
    "deepseek_v32": _DEEPSEEK._replace(has_indexer=True),
    "glm_moe_dsa": _DEEPSEEK._replace(has_indexer=True),
    "qwen3_next": _QWEN3_5._replace(defaults=_HYBRID, expert_style="qwen"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(expert_style="qwen"),
    "qwen3_5_moe_text": _QWEN3_5._replace(expert_style="qwen"),
}

CLASS_MODEL_TYPES = {
    "LlamaForCausalLM": "llama", "MistralForCausalLM": "mistral", "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2", "Qwen2MoeForCausalLM": "qwen2_moe", "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe", "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3", "KimiK25ForConditionalGeneration": "kimi_k25",
    "DeepseekV32ForCausalLM": "deepseek_v32", "GlmMoeDsaForCausalLM": "glm_moe_dsa",
    "Qwen3NextForCausalLM": "qwen3_next", "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5_text", "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
}  # fmt: skip
"""The valid entries of `architectures`. A serving engine selects its implementation by that field."""

INERT_FIELDS = frozenset({
    "architectures", "attention_dropout", "auto_map", "aux_loss_alpha", "ep_size", "initializer_range",
    "is_llama_config", "max_window_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings",
    "num_mtp_layers", "num_nextn_predict_layers", "output_attentions", "output_hidden_states",
    "output_router_logits", "pretraining_tp", "qk_head_dim", "return_dict", "router_aux_loss_coef",
    "router_jitter_noise", "seq_aux", "transformers.js_config", "transformers_version", "use_cache",
    "use_mrope", "indexer_rope_interleave", "output_gate_type", "unsloth_fixed", "unsloth_version",
    # Old releases of transformers save the defaults of their base class.
    "chunk_size_feed_forward", "diversity_penalty", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "gradient_checkpointing", "id2label", "is_decoder", "label2id",
    "length_penalty", "max_length", "max_sequence_length", "min_length", "no_repeat_ngram_size",
    "num_beam_groups", "num_beams", "num_return_sequences", "output_scores", "remove_invalid_values",
    "repetition_penalty", "return_dict_in_generate", "temperature", "tf_legacy_loss", "tie_encoder_decoder",
    "top_k", "top_p", "torchscript", "typical_p", "use_bfloat16",
})  # fmt: skip
"""They concern training, sampling, tools, speculation, or only values of a model that has no numerics."""

NEUTRAL_VALUES: dict[str, Any] = {
    "attention_bias": False, "mlp_bias": False, "qkv_bias": False, "use_sliding_window": False,
    "rope_interleave": False, "rope_interleaved": False, "is_causal": True,
    "add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}, "use_qk_norm": False,
    "attn_logit_softcapping": None, "final_logit_softcapping": None, "clip_qkv": None, "sliding_window": None,
    "attention_chunk_size": None, "per_layer_config": None,
    "mlp_only_layers": [], "shared_expert_intermediate_size": 0,
}  # fmt: skip
"""These fields change the arithmetic. A `model_type` that does not read one accepts only this value."""
