"""Records the logits that transformers computes for tiny random models, as the tests' independent truth.

It needs torch and transformers, and not npuflow: `python benchmarks/record_llm_logits.py`.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from safetensors import safe_open

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from language_models import CONFIGS, LOGITS_FILE, TOKEN_IDS, write_checkpoint, write_config


def list_tensor_shapes(directory: Path) -> dict[str, list[int]]:
    """Return the tensors that transformers saves for the configuration in `directory`."""
    config = transformers.AutoConfig.from_pretrained(directory)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory / "saved")
    with safe_open(directory / "saved" / "model.safetensors", "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def main() -> None:
    arrays = {}
    for name, config in CONFIGS.items():
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_config(directory, config)
            shapes = list_tensor_shapes(directory)
            write_checkpoint(directory, shapes)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                directory, dtype=torch.float32, attn_implementation="eager"
            )
            with torch.no_grad():
                arrays[name] = model(torch.from_numpy(TOKEN_IDS)).logits.numpy()
            arrays[f"{name}/shapes"] = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
    np.savez_compressed(LOGITS_FILE, **arrays)
    print(f"Recorded {len(CONFIGS)} models with transformers {transformers.__version__}.")


if __name__ == "__main__":
    main()
