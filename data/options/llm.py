"""The options of `npuflow llm`: a workload, a deployment with vLLM's flag names, and latency limits."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..chips.topologies import ExpansionMode, resolve_topology
from ..limits import MAX_PARALLEL_SIZE, MAX_REQUEST_TOKENS, MAX_REQUESTS
from .flag_aliases import replace_hyphens
from .model_directory import get_model_name
from .parallelism import Parallelism

GraphMode = Literal["full_and_piecewise", "full_decode_only", "piecewise", "none"]

_EXCLUSIVE_FLAGS = (
    ("concurrency", "request_rate"),
    ("request_lengths", "input_tokens"),
    ("request_lengths", "output_tokens"),
    ("request_lengths", "random_range_ratio"),
)
_MAX_BATCH_REQUESTS = 1 << 14


class LlmJob(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Path | None = Field(default=None, description="A Hugging Face config.json, or its directory.")
    soc_version: str = Field(
        default="Ascend910B3", description="The SoC version, or a profile from calibrate."
    )
    output: Path | None = Field(
        default=None, description="The output directory. Default: a new one in ./npuflow-runs."
    )
    overwrite: bool = Field(default=False, description="Replace different results in --output.")

    input_tokens: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUEST_TOKENS,
        description="The prompt tokens of a request. Default: 1024.",
    )
    output_tokens: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUEST_TOKENS,
        description="The tokens that a request generates. Default: 256.",
    )
    random_range_ratio: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="Vary both lengths within this fraction; 0 fixes them. "
        "Default: only a sustained closed loop varies its output lengths, by 0.2.",
    )
    request_lengths: Path | None = Field(
        default=None,
        description="A table with the columns input_tokens and output_tokens, a row per request.",
    )
    concurrency: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUESTS,
        description="A closed loop with this many requests in flight. Default: 1.",
    )
    request_rate: float | None = Field(
        default=None, ge=1e-6, description="Poisson arrivals, in requests per second."
    )
    request_count: int | None = Field(
        default=None,
        ge=1,
        le=MAX_REQUESTS,
        description="Default: 10 times --concurrency, 1000 with --request_rate, or the rows of the table.",
    )
    seed: int = Field(default=0, ge=0, description="The seed of the arrival times and the random lengths.")

    tensor_parallel_size: int | None = Field(
        default=None, ge=1, description="The devices that share each layer. Default: 1, or searched."
    )
    pipeline_parallel_size: int | None = Field(
        default=None, ge=1, description="The number of pipeline stages. Default: 1, or searched."
    )
    data_parallel_size: int | None = Field(
        default=None, ge=1, description="The number of replicas. Default: 1, or searched."
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each device whole experts instead of a slice of every expert."
    )
    quantization: Literal["none", "w8a8", "w4a8", "w4a16"] | None = Field(
        default=None, description="Default: that of the checkpoint. In a search, none adds no quantization."
    )
    enforce_eager: bool = Field(default=False, description="Launch every kernel from the host: no graphs.")
    cudagraph_mode: GraphMode = Field(
        default="full_and_piecewise", description="The steps that vLLM replays from captured graphs."
    )
    max_num_batched_tokens: int = Field(
        default=2048, ge=1, le=MAX_REQUEST_TOKENS, description="The token budget of a step."
    )
    max_num_seqs: int = Field(
        default=256,
        ge=1,
        le=_MAX_BATCH_REQUESTS,
        description="The most requests that a replica runs at once.",
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        le=2 * MAX_REQUEST_TOKENS,
        description="The tokens of the longest request that must fit. Default: that of the workload.",
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="The fraction of the device memory that the engine may use."
    )
    device_memory_gib: float | None = Field(
        default=None, gt=0, le=1024, description="The memory that the engine sees. Default: that of the chip."
    )
    topology: str | None = Field(
        default=None, description="How the devices are connected. Default: the chip's own server."
    )
    hccl_op_expansion_mode: ExpansionMode | None = Field(
        default=None, description="What generates the tasks of a collective. Default: aiv on A2 and A3."
    )

    step_overhead_ms: float | None = Field(
        default=None, ge=0, le=1e4, description="The host time between two steps. Default: fitted."
    )
    launch_overhead_us: float | None = Field(
        default=None, ge=0, le=1e5, description="The host time to launch a kernel eagerly. Default: 70."
    )

    max_ttft_ms: float | None = Field(default=None, gt=0, description="A limit on the mean TTFT.")
    max_tpot_ms: float | None = Field(default=None, gt=0, description="A limit on the mean TPOT.")
    search: bool = Field(
        default=False, description="Find the best split, quantization and concurrency within the limits."
    )
    device_count: int | None = Field(
        default=None,
        ge=1,
        le=MAX_PARALLEL_SIZE,
        description="The devices of a search. An A3 card counts as two.",
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_flags(cls, arguments: Any) -> Any:
        if not isinstance(arguments, dict):
            return arguments
        flags = replace_hyphens(arguments)
        for name in ("quantization", "cudagraph_mode", "hccl_op_expansion_mode"):
            if isinstance(flags.get(name), str):
                flags[name] = flags[name].lower()
        return flags

    @model_validator(mode="after")
    def _check_flag_combinations(self) -> LlmJob:
        for first, second in _EXCLUSIVE_FLAGS:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"--{first} and --{second} are mutually exclusive; remove one")
        rank_count = self.parallelism.rank_count
        if rank_count > MAX_PARALLEL_SIZE:
            raise ValueError(
                f"The parallel sizes give {rank_count:,} devices; the limit is {MAX_PARALLEL_SIZE:,}"
            )
        if self.search and not self.device_count:
            raise ValueError("--search needs --device_count, the number of devices to deploy on")
        if not self.search and self.device_count not in (None, rank_count):
            raise ValueError(
                f"--device_count is {self.device_count}, but the product of the parallel sizes is "
                f"{rank_count}; add --search, or set --tensor_parallel_size {self.device_count}"
            )
        return self

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            self.tensor_parallel_size or 1,
            self.pipeline_parallel_size or 1,
            self.data_parallel_size or 1,
            self.enable_expert_parallel,
        )

    @property
    def graph_mode(self) -> GraphMode:
        return "none" if self.enforce_eager else self.cudagraph_mode

    @property
    def model_name(self) -> str:
        return get_model_name(self.model or Path())

    def apply_split(self, parallelism: Parallelism) -> LlmJob:
        """Return the job of one deployment, which is not a search."""
        return self.model_copy(update=parallelism._asdict() | {"search": False, "device_count": None})


def select_expansion_mode(job: LlmJob, family: str) -> ExpansionMode:
    """By default, collectives run on the vector cores where they can, as in vllm-ascend's recipes."""
    topology, _ = resolve_topology(family, job.topology, job.hccl_op_expansion_mode)
    return job.hccl_op_expansion_mode or ("aiv" if "aiv" in topology.expansion_modes else "graph")
