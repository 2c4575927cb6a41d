"""The command lines of a deployment: the flags of `npuflow llm`, and the `vllm serve` command."""

import json
import shlex
from pathlib import Path

from ....data.chips.profiles import is_profile_path
from ....data.options.llm import LlmJob
from ....data.options.model_directory import CONFIG_FILE

_OMITTED_FLAGS = ("model", "output", "overwrite", "search", "device_count", "max_ttft_ms", "max_tpot_ms")


def list_flags(job: LlmJob) -> tuple[str, ...]:
    """Return the arguments that, after `npuflow llm MODEL`, give the figures of `job`."""
    values = job.model_dump(exclude=set(_OMITTED_FLAGS), exclude_defaults=True)
    flags = []
    for name, value in ({"soc_version": job.soc_version} | values).items():
        if name == "request_lengths" or (name == "soc_version" and is_profile_path(value)):
            value = Path(value).absolute()
        if not (name.endswith("_parallel_size") and name != "tensor_parallel_size" and value == 1):
            flags += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return tuple(flags)


def format_vllm_command(job: LlmJob, max_model_len: int) -> str:
    """A quantized deployment needs a checkpoint that ModelSlim has quantized."""
    assert job.model
    path, parallelism = job.model.absolute(), job.parallelism
    if not path.is_dir():
        path = path.parent if path.name == CONFIG_FILE else path.with_suffix("")
    options = {
        "tensor-parallel-size": parallelism.tensor_parallel_size,
        "pipeline-parallel-size": parallelism.pipeline_parallel_size > 1
        and parallelism.pipeline_parallel_size,
        "data-parallel-size": parallelism.data_parallel_size > 1 and parallelism.data_parallel_size,
        "enable-expert-parallel": parallelism.enable_expert_parallel,
        "quantization": job.quantization not in (None, "none") and "ascend",
        "max-model-len": max_model_len,
        "max-num-batched-tokens": job.max_num_batched_tokens,
        # vLLM rejects a request limit above the token budget.
        "max-num-seqs": min(job.max_num_seqs, job.max_num_batched_tokens),
        "gpu-memory-utilization": job.gpu_memory_utilization,
        "enforce-eager": job.graph_mode == "none",
        "compilation-config": job.graph_mode not in ("none", "full_and_piecewise")
        and json.dumps({"cudagraph_mode": job.graph_mode.upper()}),
    }
    arguments = ["vllm", "serve", str(path)]
    for name, value in options.items():
        if value is not False:
            arguments += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join(arguments)
