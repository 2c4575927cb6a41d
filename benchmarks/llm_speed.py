"""Measures `npuflow llm --direct` as a whole process, from an empty cache: python benchmarks/llm_speed.py"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import NPUFLOW, measure_process

CONFIGS = (
    Path(os.environ.get("NPUFLOW_REFERENCE_DATA", Path(__file__).parents[2] / "shared")).resolve()
    / "llm/configs"
)
POINT = "Qwen3-32B.json --tensor_parallel_size 4 --concurrency 16"
SEARCH = "--search --device_count 8 --max_ttft_ms 2000 --max_tpot_ms 50 --workers 1"
COMMANDS = (
    POINT,
    f"{POINT} --request_count 10000",
    "Qwen3-32B.json --tensor_parallel_size 4 --request_rate 2 --request_count 10000",
    "DeepSeek-R1.json --soc_version Ascend910_9392 --tensor_parallel_size 4 --data_parallel_size 8 "
    "--enable_expert_parallel --concurrency 256",
    "DeepSeek-R1.json --soc_version Ascend910_9392 --data_parallel_size 32 "
    "--enable_expert_parallel --request_rate 10 --request_count 10000",
    f"Qwen3-32B.json {SEARCH}",
    f"Qwen3-30B-A3B.json {SEARCH}",
)


def main() -> None:
    if not CONFIGS.is_dir():
        print("Skipped: llm/configs is not in NPUFLOW_REFERENCE_DATA.")
        return
    for command in COMMANDS:
        model, *flags = command.split()
        with TemporaryDirectory() as directory:
            arguments = (NPUFLOW, "llm", CONFIGS / model, *flags, "--direct", "--json")
            first, cached = (measure_process(*arguments, directory=Path(directory)) for _ in range(2))
        print(f"{command}\n  empty cache {first}; cached {cached}", flush=True)


if __name__ == "__main__":
    main()
