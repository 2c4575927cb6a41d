"""The options of one run. The command line, the flow's parameters and the cache keys derive from `Job`."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..chips.topologies import ExpansionMode
from ..limits import MAX_WORLD_SIZE
from .assignments import ASSIGNMENT_FLAGS, normalize_assignments
from .atc_flags import AIS_BENCH_FLAGS, ATC_FLAGS, IGNORED_FLAGS, SWITCH_VALUES, UNSUPPORTED_FLAGS
from .flag_aliases import (
    AIS_BENCH_NAMES,
    apply_execution_modes,
    apply_shape_ranges,
    is_unset,
    replace_hyphens,
)
from .model_directory import CONFIG_FILE, get_model_name
from .parallelism import LlmQuantization

Schedule = Literal["atc", "parallel", "ffts"]
Executor = Literal["auto", "static", "dynamic"]
Precision = Literal[
    "fp16", "origin", "cube_fp16in_fp32out", "mixed_float16", "mixed_bfloat16",
    "allow_fp32_to_fp16", "allow_fp32_to_bf16", "fp32",
]  # fmt: skip
"""ATC's five modes, the two that it supports only in --precision_mode, and float32 for all ops."""

LEGACY_PRECISIONS: dict[str, Precision] = {
    "force_fp16": "fp16",
    "must_keep_origin_dtype": "origin",
    "force_fp32": "cube_fp16in_fp32out",
    "cube_fp16in_fp32out": "cube_fp16in_fp32out",
    "allow_mix_precision": "mixed_float16",
    "allow_mix_precision_fp16": "mixed_float16",
    "allow_mix_precision_bf16": "mixed_bfloat16",
    "allow_fp32_to_fp16": "allow_fp32_to_fp16",
    "allow_fp32_to_bf16": "allow_fp32_to_bf16",
}
_INTEGER_SWITCHES = ("deterministic", "disable_reuse_memory", "enable_small_channel", "is_weight_clip")


def _normalize_precision_flags(flags: dict[str, Any]) -> None:
    if str(flags.get("precision_mode_v2")).endswith("hif8"):
        raise ValueError("hif8 needs an Ascend 950, which npuflow does not model; use fp16 or mixed_float16")
    if legacy_mode := flags.pop("precision_mode", None):
        if flags.get("precision_mode_v2"):
            raise ValueError("--precision_mode and --precision_mode_v2 are mutually exclusive; remove one")
        if str(legacy_mode) not in LEGACY_PRECISIONS:
            raise ValueError(
                f"--precision_mode is {legacy_mode!r}; use one of {', '.join(LEGACY_PRECISIONS)}"
            )
        flags["precision_mode_v2"] = LEGACY_PRECISIONS[legacy_mode]


def _collect_unmodelled_flags(flags: dict[str, Any]) -> None:
    """Move the flags that npuflow does not model to `unmodelled`."""
    is_single_stream = SWITCH_VALUES.get(str(flags.get("enable_single_stream")).lower())
    if is_single_stream and flags.get("multi_stream_parallel_mode"):
        raise ValueError(
            "--multi_stream_parallel_mode and --enable_single_stream are mutually exclusive; remove one"
        )
    names = [name for name in flags if name in IGNORED_FLAGS or name in UNSUPPORTED_FLAGS]
    if moved_flags := {name: str(flags.pop(name)) for name in names} | apply_execution_modes(flags):
        flags["unmodelled"] = {**flags.get("unmodelled", {}), **moved_flags}
    # A stored job may list a flag there that has since become a field. Its plan was made without that flag.
    if unknown_flags := flags.get("unmodelled", {}).keys() - ATC_FLAGS - AIS_BENCH_FLAGS:
        raise ValueError(f"--{min(unknown_flags)} is not a known flag")


def _split_rank_models(value: Any) -> list[str]:
    """Accept a comma-separated list, a sequence of paths, or a sequence of such lists."""
    items = map(str, value if isinstance(value, list | tuple) else [value])
    # Unlike Path.exists, this accepts a comma-separated list that is too long to be a path.
    paths = [part.strip() for item in items for part in ([item] if os.path.exists(item) else item.split(","))]  # noqa: PTH110
    if not all(paths):
        raise ValueError("--rank_models has an empty entry; list one model per rank, separated by commas")
    return paths


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=False)

    model: Path | None = Field(
        default=None,
        description="An ONNX model, a JSON graph file or a Hugging Face directory. Default: the example.",
    )
    input: str | None = Field(
        default=None, description="A .npy or .bin file, or a directory of them, per model input: a.npy,b.npy."
    )
    pure_data_type: Literal["zero", "random"] | None = Field(
        default=None, description="Generate zero or random input data."
    )
    output: Path | None = Field(
        default=None, description="The run directory. Default: a new one in ./npuflow-runs."
    )
    overwrite: bool = Field(default=False, description="Replace the run that is already in --output.")

    soc_version: str = Field(
        default="Ascend910B3", description="The SoC version, or a profile from calibrate."
    )
    input_shape: str | None = Field(
        default=None, description='Each dimension is a size, a range or -1: "ids:1~8,128;mask:-1,128".'
    )
    input_shape_range: str | None = Field(
        default=None, description='ATC\'s older form of ranges in --input_shape: "ids:[1~8,128]".'
    )
    dim: tuple[str, ...] = Field(
        default=(), description="NAME=SIZE sets a symbolic dimension in every input that has it. Repeatable."
    )
    input_value: tuple[str, ...] = Field(
        default=(),
        description='NAME=VALUE compiles an input as a constant: 0.5, true or "[1,2]". Repeatable.',
    )
    run_shape: str | None = Field(
        default=None,
        description="The shapes to run, within those ranges. The same as ais_bench's --dymShape.",
    )
    framework: Literal[1, 5] | None = Field(
        default=None, description="5 is ONNX and 1 is AIR. Default: detected from the file."
    )
    input_format: Literal["NCHW", "NCDHW", "NHWC", "ND"] | None = Field(
        default=None, description="Only a label for an ONNX model: inputs keep the model's own layout."
    )
    out_nodes: str | None = Field(default=None, description='The model outputs to compute: "node:0;other:1".')
    aicore_num: str | None = Field(
        default=None,
        coerce_numbers_to_str=True,
        description='Use fewer cores: "8", or "8|16" for cube and vector cores.',
    )
    placement: Path | None = Field(
        default=None, description="A TOML file that lists the ops that run on the AI CPU."
    )
    outfmt: Literal["NPY", "BIN", "TXT"] | None = Field(
        default=None, description="Also write the outputs in this ais_bench format."
    )
    output_batchsize_axis: int = Field(
        default=0, ge=0, description="The axis along which the outputs of a batch are split into samples."
    )

    insert_op_conf: Path | None = Field(
        default=None, description="An AIPP configuration. --input then takes raw images, JPEG or PNG."
    )
    aipp_config: Path | None = Field(
        default=None, description="The run-time parameters of dynamic AIPP, as for ais_bench."
    )
    enable_small_channel: Literal[0, 1] = Field(
        default=0, description="1 pads a convolution's input of up to 4 channels to 4 instead of 16."
    )

    dynamic_batch_size: str | None = Field(
        default=None, description='Gears for the batch dimension: "1,2,4".'
    )
    dynamic_image_size: str | None = Field(default=None, description='Gears for H and W: "416,416;832,832".')
    dynamic_dims: str | None = Field(default=None, description='Gears for each -1: "1,160;8,320".')
    gear: str | None = Field(
        default=None,
        coerce_numbers_to_str=True,
        description="The gear to run. Default: the one that matches --input, or the largest.",
    )
    real_shapes: Path | None = Field(
        default=None, description="A file with one shape per line, to measure the padding overhead."
    )

    precision_mode_v2: Precision = Field(
        default="fp16", description="The precision mode: the float types to compute in."
    )
    precision_mode: str | None = Field(
        default=None, description="ATC's older form of --precision_mode_v2: force_fp16."
    )
    keep_dtype: Path | None = Field(
        default=None, description="A file of nodes that keep their original data types."
    )
    modify_mixlist: Path | None = Field(
        default=None, description="A JSON file that edits the mixed-precision op lists."
    )
    customize_dtypes: Path | None = Field(
        default=None, description="A file that sets the float data types of single nodes or op types."
    )
    allow_hf32: bool = Field(default=False, description="Accepted where cube ops do not compute in float32.")
    input_fp16_nodes: str | None = Field(default=None, description='Inputs whose data type is fp16: "a;b".')
    output_type: str | None = Field(
        default=None, description='The output data type: FP32, FP16, UINT8 and so on, or "node:0:FP16".'
    )
    quantization: Literal["int8", LlmQuantization] | None = Field(
        default=None,
        description="Estimate latency and memory as if quantized: int8 (AMCT) for ONNX, the others for a "
        "Hugging Face model. No outputs.",
    )
    is_weight_clip: Literal[0, 1] = Field(
        default=1, description="1 clips weights to the range of a narrower data type."
    )

    fusion_switch_file: Path | None = Field(default=None, description="A file that disables fusions.")
    schedule: Schedule = Field(
        default="atc", description="GE's streams, cost-aware streams, or FFTS+ contexts."
    )
    executor: Executor = Field(
        default="auto",
        description="static loads all tasks once. dynamic launches each from the host, for dynamic shapes.",
    )
    static_model_ops_lower_limit: int | None = Field(
        default=None, description="-1 is ATC's form of --executor dynamic."
    )
    deterministic: Literal[0, 1] = Field(
        default=0, description="1 forbids kernels that accumulate in a varying order."
    )
    deterministic_level: int = Field(
        default=0, ge=0, le=3, description="The level that tiling receives. Above 0, it implies determinism."
    )
    disable_reuse_memory: Literal[0, 1] = Field(
        default=0, description="1 disables memory reuse between buffers."
    )
    shuffle: int | None = Field(
        default=None, ge=0, description="Run the tasks in a random valid order, with this seed."
    )

    enable_single_stream: bool = Field(default=False, description="Put every task on one stream.")
    stream_max_parallel: int = Field(
        default=1, ge=1, le=64, description="Streams per engine, with --schedule atc."
    )
    hcom_parallel: bool = Field(
        default=False, description="Put the ops after an all-reduce on separate streams."
    )
    ac_parallel_enable: bool = Field(
        default=False, description="Dynamic executor: run AI CPU ops in parallel with other ops."
    )
    memory_priority: bool = Field(
        default=False, description="With --schedule atc, share streams to save memory."
    )
    multi_stream_mode: Literal["off", "cv"] = Field(
        default="off", description="cv runs vector ops in parallel with cube ops."
    )
    multi_stream_parallel_mode: str | None = Field(
        default=None, description="cv is ATC's form of --multi_stream_mode cv."
    )
    event: Literal["event", "notify"] = Field(
        default="event", description="The signal type of a static plan."
    )

    tensor_parallel_size: int = Field(
        default=1, ge=1, description="Hugging Face models: the ranks that divide each layer."
    )
    pipeline_parallel_size: int = Field(
        default=1, ge=1, description="Hugging Face models: the stages that divide the layers."
    )
    data_parallel_size: int = Field(
        default=1, ge=1, description="Hugging Face models: the replicas that divide the requests."
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each rank whole experts, instead of a part of every expert."
    )
    partition_rank: int | None = Field(
        default=None, ge=0, description="Compile and time only this rank of a Hugging Face model."
    )
    rank_models: tuple[Path, ...] = Field(
        default=(), description="Run a cluster: one ONNX model or graph file per rank, as a.onnx,b.onnx."
    )
    rank_size: int | None = Field(
        default=None,
        ge=1,
        le=MAX_WORLD_SIZE,
        description="Run the model on this many devices, as one cluster.",
    )
    topology: str | None = Field(
        default=None, description="How a cluster's devices are connected. Default: the chip's own server."
    )
    hccl_op_expansion_mode: ExpansionMode | None = Field(
        default=None, description="What generates the tasks of a collective. Default: aiv on A3, else host."
    )
    hccl_buffsize: int = Field(
        default=200, ge=1, le=2048, description="In MiB. Each communicator holds twice this on each rank."
    )

    max_streams: int | None = Field(default=None, ge=1, description="A stream budget below the chip's limit.")
    max_events: int | None = Field(default=None, ge=0, description="An event budget below the chip's limit.")
    reserved_streams: int | None = Field(
        default=None, ge=0, description="The streams of the chip that other users of the card need."
    )
    reserved_events: int | None = Field(
        default=None, ge=0, description="The events of the chip that other users of the card need."
    )
    max_memory: int | None = Field(
        default=None, ge=1, description="A budget in bytes for the arena and the weights."
    )

    unmodelled: dict[str, str] = Field(
        default={}, description="The flags of ATC and ais_bench that are not modelled."
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_flags(cls, arguments: Any) -> Any:
        """Remove empty values, and convert alternative spellings to the fields that the stages read."""
        if not isinstance(arguments, dict):
            return arguments
        flags = {
            name: value for name, value in replace_hyphens(arguments).items() if not is_unset(name, value)
        }
        if flags.get("model") == "":
            raise ValueError("--model is empty; specify the model's path")
        _normalize_precision_flags(flags)
        for name in flags.keys() & _INTEGER_SWITCHES:
            flags[name] = SWITCH_VALUES.get(str(flags[name]).lower(), flags[name])
        if (framework := flags.get("framework")) is not None:
            if str(framework) not in ("1", "5"):
                raise ValueError(
                    "--framework must be 5, as npuflow compiles only ONNX; convert a TensorFlow model (3) "
                    "with tf2onnx, or a Caffe model (0) with caffe2onnx"
                )
            flags["framework"] = int(framework)
        if isinstance(flags.get("quantization"), str):
            flags["quantization"] = flags["quantization"].lower()
        if "rank_models" in flags:
            flags["rank_models"] = _split_rank_models(flags["rank_models"])
        if isinstance(flags.get("outfmt"), str):
            flags["outfmt"] = flags["outfmt"].upper()
        if isinstance(flags.get("hccl_op_expansion_mode"), str):
            flags["hccl_op_expansion_mode"] = flags["hccl_op_expansion_mode"].lower().replace("_", "")
        for name in flags.keys() & AIS_BENCH_NAMES:
            flags[AIS_BENCH_NAMES[name]] = flags.pop(name)
        for name in flags.keys() & ASSIGNMENT_FLAGS:
            flags[name] = normalize_assignments(flags[name])
        apply_shape_ranges(flags)
        _collect_unmodelled_flags(flags)
        return flags

    @model_validator(mode="after")
    def _check_input_source(self) -> Job:
        if self.input and self.pure_data_type:
            raise ValueError("--input and --pure_data_type are mutually exclusive; remove one")
        if self.quantization and (self.input or self.pure_data_type):
            raise ValueError(
                f"--quantization {self.quantization} estimates latency and memory without calibrated scales, "
                "so it cannot compute outputs; remove --input and --pure_data_type, or pass a quantized "
                "ONNX model"
            )
        return self

    @property
    def model_path(self) -> Path:
        """The model's file. For a job without one, the flow must first set it to the example."""
        assert self.model is not None
        config_path = self.model / CONFIG_FILE
        return config_path if os.path.isfile(config_path) else self.model  # noqa: PTH113

    @property
    def model_name(self) -> str:
        return get_model_name(self.model_path)

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that --input names."""
        if not self.input:
            return []
        # Unlike Path.exists, this accepts a comma-separated list that is too long to be a path.
        if os.path.exists(self.input):  # noqa: PTH110
            return [Path(self.input)]
        return [Path(part.strip()) for part in self.input.split(",") if part.strip()]
