"""Tiny seeded Hugging Face models. benchmarks/record_llm_logits.py records their logits with transformers."""

import json
import zlib
from pathlib import Path

import numpy as np

LOGITS_FILE = Path(__file__).with_name("language_model_logits.npz")
TOKEN_IDS = np.random.RandomState(0).randint(0, 37, (3, 7)).astype(np.int64)

_DENSE = {
    "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_hidden_layers": 2, "vocab_size": 37, "max_position_embeddings": 64, "head_dim": 8,
    "torch_dtype": "bfloat16", "pad_token_id": None,
}  # fmt: skip
_QWEN_EXPERTS = _DENSE | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
_LATENT = _DENSE | {
    "num_key_value_heads": 4, "kv_lora_rank": 10, "q_lora_rank": 12, "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8, "v_head_dim": 5, "n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4,
    "topk_group": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1, "rms_norm_eps": 1e-2,
}  # fmt: skip
_YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
CONFIGS = {
    "llama": _DENSE | {
        "model_type": "llama", "attention_bias": True, "mlp_bias": True, "rope_theta": 50.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "llama_dynamic": _DENSE | {
        "model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 4,
        "rope_scaling": {"type": "dynamic", "factor": 3.0},
    },
    "llama_longrope": _DENSE | {
        "model_type": "llama", "num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "longrope", "rope_theta": 30.0, "original_max_position_embeddings": 4,
            "short_factor": [1.0] * 4, "long_factor": [1.5, 2.0, 3.0, 4.0],
        },
    },
    "mistral": _DENSE | {
        "model_type": "mistral", "sliding_window": 3, "num_hidden_layers": 1,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": _DENSE | {
        "model_type": "qwen2", "tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 4,
        "max_window_layers": 2, "num_hidden_layers": 3,
    },
    "qwen3": _DENSE | {
        "model_type": "qwen3", "use_sliding_window": True, "sliding_window": 2, "rms_norm_eps": 1e-2,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _YARN | {"rope_type": "yarn", "rope_theta": 20.0},
    },
    "mixtral": _DENSE | {
        "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1,
    },
    "qwen2_moe": _QWEN_EXPERTS | {
        "model_type": "qwen2_moe", "shared_expert_intermediate_size": 20, "decoder_sparse_step": 2,
        "use_sliding_window": True, "sliding_window": 3,
    },
    "qwen3_moe": _QWEN_EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [1]},
    "deepseek_v2": _LATENT | {
        "model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 1.5, "attention_bias": True,
    },
    "deepseek_v3": _LATENT | {
        "model_type": "deepseek_v3", "rope_theta": 40,
        "rope_scaling": _YARN | {"type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3, "beta_fast": 2},
    },
}  # fmt: skip


def write_config(directory, config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def generate_tensor(name, shape):
    """Return float32 values that bfloat16 represents exactly. RandomState's sequence never changes."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = 1 + 0.2 * values if "norm" in name else values / np.sqrt(shape[-1])
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def write_safetensors(path, tensors, dtype_code="BF16"):
    header, chunks, offset = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in tensors.items():
        chunks.append((values.view(np.uint16)[..., 1::2] if dtype_code == "BF16" else values).tobytes())
        offsets = [offset, offset := offset + len(chunks[-1])]
        header[name] = {"dtype": dtype_code, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *chunks]))


def write_checkpoint(directory, shapes):
    tensors = {name: generate_tensor(name, shape) for name, shape in shapes.items()}
    write_safetensors(directory / "model.safetensors", tensors)


def read_expected_logits(name):
    with np.load(LOGITS_FILE) as arrays:
        return arrays[name]


def read_tensor_shapes(name):
    return json.loads(read_expected_logits(f"{name}/shapes").tobytes())


def write_model(directory, name, **changes):
    write_config(directory, CONFIGS[name] | changes)
    write_checkpoint(directory, read_tensor_shapes(name))
    return directory
