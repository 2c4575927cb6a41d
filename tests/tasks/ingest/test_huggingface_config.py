"""Parsing of config.json: spellings, invalid fields and quantization."""

import json

import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.tasks.ingest.frontends.huggingface.config import read_model_config
from npuflow.tasks.ingest.frontends.huggingface.decoder import list_layer_blocks
from npuflow.tasks.ingest.frontends.huggingface.quantization import Scheme
from npuflow.tasks.partition.deployment import resolve_quantization
from support.language_models import CONFIGS, write_config

W8A8, W4A8, W4A16 = Scheme(8, 8), Scheme(4, 8, 128), Scheme(4, 16, 128)


def read_config(directory, name, **changes):
    return read_model_config(write_config(directory, CONFIGS[name] | changes))


@pytest.mark.parametrize("name", CONFIGS)
def test_known_fields_give_no_note(tmp_path, name):
    assert read_config(tmp_path, name).notes == ()


def test_old_and_current_spellings_are_equal(tmp_path):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 16}
    old = read_config(
        tmp_path, "qwen3_moe", torch_dtype="float16", rope_theta=5e5, rope_scaling=scaling | {"type": "yarn"}
    )
    current = read_config(
        tmp_path, "qwen3_moe", torch_dtype=None, dtype="float16",
        rope_parameters=scaling | {"rope_type": "yarn", "rope_theta": 5e5},
    )  # fmt: skip
    assert old == current
    assert (old.dtype, old.rope.theta, old.rope.factor) == ("float16", 5e5, 4.0)


@pytest.mark.parametrize(
    ("name", "changes", "expected_text"),
    [
        ("llama", {"model_type": "gpt2"}, 'model_type is "gpt2". Valid values: llama, mistral'),
        ("llama", {"model_type": ["llama"]}, "model_type is"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures is"),
        ("llama", {"architectures": ["MiniCPMForCausalLM"]}, "Valid values: LlamaForCausalLM, Mistral"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm is true. Valid values: false"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu". Valid values: silu'),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "16"}, "hidden_size is"),
        ("llama", {"hidden_size": True}, "hidden_size is true"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000. Valid values: an integer"),
        ("llama", {"num_key_value_heads": 3}, "a divisor of num_attention_heads (4)"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ("llama", {"sliding_window": 4}, "sliding_window is 4. Valid values: null"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ("llama", {"rope_scaling": {"type": "ntk"}}, 'rope_scaling.type is "ntk". Valid values: default'),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor is 2"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "rope_scaling.alpha is 3"),
        ("mistral", {"attention_bias": True}, "attention_bias is true. Valid values: false"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias is true"),
        ("qwen3", {"layer_types": ["full_attention"]}, "a list of 2 entries"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group is 5. Valid values: 1 to 4"),
        ("deepseek_v3", {"scoring_func": "tanh"}, "Valid values: softmax, sigmoid"),
    ],
)
def test_invalid_field_is_named(tmp_path, name, changes, expected_text):
    with pytest.raises(InvalidInputError) as error:
        read_config(tmp_path, name, **changes)
    assert expected_text in error.value.message


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048, "top_k": 50}),
        ("deepseek_v3", {"rope_scaling": CONFIGS["deepseek_v3"]["rope_scaling"] | {"finetuned": True}}),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2, "original_max_position_embeddings": 8}}),
    ],
)
def test_redundant_fields_of_published_models_change_nothing(tmp_path, name, changes):
    assert read_config(tmp_path, name, **changes) == read_config(tmp_path, name)


def test_class_of_another_model_type_is_reported(tmp_path):
    (note,) = read_config(tmp_path, "llama", architectures=["Qwen3ForCausalLM"]).notes
    assert "Qwen3ForCausalLM" in note
    kimi = read_config(tmp_path, "deepseek_v3", model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"])
    assert kimi.notes == ()


def test_unknown_field_is_reported(tmp_path):
    (note,) = read_config(tmp_path, "llama", residual_multiplier=0.2, bos_token_id=1).notes
    assert note.endswith(": residual_multiplier.")


@pytest.mark.parametrize("text", ["", "[1]", "{", "\udcff"])
def test_invalid_json_is_rejected(tmp_path, text):
    (tmp_path / "config.json").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(InvalidInputError, match=r"config\.json is not"):
        read_model_config(tmp_path)


def test_byte_order_mark_is_accepted(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(CONFIGS["llama"]), "utf-8-sig")
    assert read_model_config(tmp_path / "model.json") == read_config(tmp_path, "llama")


def create_compressed_config(ignore=(), **groups):
    return {"quant_method": "compressed-tensors", "ignore": list(ignore), "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "flag", "expected_schemes"),
    [
        (None, None, (None, None, None)),
        (None, "w8a8", (W8A8, W8A8, W8A8)),
        (None, "w4a8", (W8A8, W8A8, W4A8)),
        (None, "w4a16", (None, None, W4A16)),
        ({"quant_method": "fp8"}, None, (W8A8, W8A8, W8A8)),
        ({"quant_method": "fp8"}, "w4a8", (W8A8, W8A8, W4A8)),
        ({"quant_method": "bitsandbytes"}, "w8a8", (W8A8, W8A8, W8A8)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, None, (Scheme(8, 16),) * 3),
        (
            {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["self_attn"]},
            "w4a16",
            (None, W4A16, W4A16),
        ),
        (
            create_compressed_config(
                ["re:.*self_attn.*", "re:.*shared_experts.*"],
                a={"weights": {"num_bits": 4, "group_size": 32}},
            ),
            None,
            (None, None, Scheme(4, 16, 32)),
        ),
        (
            create_compressed_config(
                a={"targets": ["Linear"], "weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}},
                b={"targets": [r"re:.*\.experts\."], "weights": {"num_bits": 4, "group_size": 128}},
            ),
            None,
            (W8A8, W8A8, W4A16),
        ),
    ],
)
def test_schemes_of_attention_shared_experts_and_experts(tmp_path, settings, flag, expected_schemes):
    config = read_config(tmp_path, "deepseek_v3", quantization_config=settings)
    assert list_layer_blocks(config, resolve_quantization(config, flag))[1].schemes == expected_schemes


def test_unsupported_quantization_needs_the_flag(tmp_path):
    config = read_config(tmp_path, "llama", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(InvalidInputError, match=r"quant_method is .* Valid values: awq.* --quantization"):
        resolve_quantization(config, None)
