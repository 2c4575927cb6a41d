"""Compares the logits of a Hugging Face model with those of transformers, under several parallel sizes.

python benchmarks/llm_logits.py MODEL_DIRECTORY PYTHON_WITH_TRANSFORMERS
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from npuflow.tasks.ingest.frontends.huggingface.config import read_model_config
from npuflow.tasks.partition.splits import list_splits

_REFERENCE_SCRIPT = """
import sys, numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
numpy.save(sys.argv[3], model(torch.from_numpy(numpy.load(sys.argv[2]))).logits.detach().numpy())
"""


def run_model(arguments: list[str], home: Path) -> tuple[dict, float, int]:
    """Return the result, the CPU seconds and the peak resident bytes of one `npuflow run`."""
    command = [sys.executable, "-m", "npuflow.flows", "run", *arguments, "--direct", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"NPUFLOW_HOME": str(home)}
    ) as process:
        assert process.stdout
        text, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(text), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("python")
    parser.add_argument("--device_counts", type=int, nargs="+", default=[1, 2, 3, 6])
    options = parser.parse_args()
    config = read_model_config(options.model)
    with TemporaryDirectory() as directory:
        ids_path, expected_path = Path(directory, "ids.npy"), Path(directory, "expected.npy")
        np.save(ids_path, np.random.default_rng(0).integers(0, config.vocab_size, (1, 32)))
        subprocess.run(
            [options.python, "-c", _REFERENCE_SCRIPT, options.model, ids_path, expected_path], check=True
        )
        for split in (split for count in options.device_counts for split in list_splits(config, count)):
            if split.data_parallel_size > 1 and not split.enable_expert_parallel:
                continue
            flags = [f"--{name}={value}" for name, value in split._asdict().items()]
            with TemporaryDirectory() as home:
                flags += ["--precision_mode_v2=fp32", f"--input={ids_path}", f"--output={home}/run"]
                result, seconds, peak_bytes = run_model([str(options.model), *flags], Path(home))
                logits = np.load(Path(result["run_folder"], result["outputs"][0]["path"]))
            error = abs(logits - np.load(expected_path)).max()
            planned_bytes = sum(
                rank["weight_bytes"] + rank["memory_bytes"] - rank.get("communication_bytes", 0)
                for rank in result.get("ranks") or [result]
            )
            print(
                f"{tuple(split)}: {result['verdict']}, error {error:.1e}, "
                f"{seconds:.1f} s of CPU, {peak_bytes / 1e6:.0f} MB for {planned_bytes / 1e6:.0f} MB planned"
            )


if __name__ == "__main__":
    main()
