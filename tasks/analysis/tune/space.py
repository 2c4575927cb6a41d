"""The settings that the search tries for a model, given its baseline plan."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ....data.options.job import Job
from ....data.options.tune import TuneJob
from ....data.tables.graph import Binding, Node
from ...execution.runner import UnsavedRun
from .images import is_image_input, iterate_aipp_settings
from .outputs import create_cut_setting, create_output_type_setting
from .settings import ConfigFile, Dimension, Setting

QUANTIZATION_PREREQUISITE = "Quantize the model with AMCT. The atc command names its deploy model."
_PRECISION_DESCRIPTIONS = {
    "mixed_float16": "Sensitive ops, such as Softmax and normalizations, keep float32.",
    "cube_fp16in_fp32out": "Cube ops read float16, and all other ops compute in float32.",
    "origin": "Every op computes in the data type of the model.",
    "mixed_bfloat16": "Most ops compute in bfloat16, which has a larger range and a lower precision.",
}


def create_chip_setting(name: str) -> Setting:
    changes = {"chip": f"It needs another chip: {name}."}
    cause = "The chip has other cores, bandwidths and kernels."
    return Setting(Dimension.CHIP, name, {"soc_version": name}, cause, changes, affects_values=True)


def create_keep_dtype_setting(text: str) -> Setting:
    return Setting(
        Dimension.PRECISION,
        "keep_dtype list",
        {"keep_dtype": ConfigFile("keep_dtype.cfg", text)},
        "Only the nodes that cause the baseline's error keep their original data types.",
        {"numerics": "The nodes in keep_dtype.cfg keep their original data types."},
        affects_values=True,
    )


def _iterate_precision_settings(can_check_accuracy: bool) -> Iterator[Setting]:
    for mode, description in _PRECISION_DESCRIPTIONS.items():
        # Only this mode is less precise than the default.
        if mode != "mixed_bfloat16" or can_check_accuracy:
            yield Setting(
                Dimension.PRECISION,
                f"precision {mode}",
                {"precision_mode_v2": mode},
                "The precision mode changes the data types of the kernels, and the Casts between them.",
                {"numerics": description},
                affects_values=True,
            )


def _iterate_stream_settings(job: Job, run: UnsavedRun) -> Iterator[Setting]:
    create_setting, result = partial(Setting, Dimension.STREAMS), run.result
    if job.enable_single_stream:
        return
    has_stream_mode = job.multi_stream_mode != "off" or "multi_stream_parallel_mode" in job.unmodelled
    if result.executor == "dynamic":
        cause = "AI CPU ops overlap with other ops. Set ENABLE_DYNAMIC_SHAPE_MULTI_STREAM=1 for ATC."
        if result.aicpu_ops:
            yield create_setting("parallel AI CPU stream", {"ac_parallel_enable": True}, cause)
    elif not has_stream_mode:
        cause = "Vector ops overlap with independent cube ops, on a second stream."
        yield create_setting("cube and vector streams", {"multi_stream_mode": "cv"}, cause)
    if result.streams > 1 and not has_stream_mode:
        cause = "One stream needs no events, and more buffers can share memory."
        yield create_setting("single stream", {"enable_single_stream": True}, cause)
    cause = "Independent ops overlap, on streams that are assigned by cost."
    yield create_setting("parallel schedule", {"schedule": "parallel"}, cause, is_npuflow_only=True)
    if run.chip.ffts_plus and result.executor == "static":
        cause = "The kernels run as FFTS+ contexts, which start without a stream launch."
        yield create_setting("FFTS+ schedule", {"schedule": "ffts"}, cause, is_npuflow_only=True)


def _convert_to_float16(names: list[str], name: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float16) if name in names else array


def _iterate_input_settings(
    job: Job, inputs: list[Binding], sample: Mapping[str, np.ndarray]
) -> Iterator[Setting]:
    if names := [binding.name for binding in inputs if binding.dtype == "float32"]:
        subject = repr(names[0]) if len(names) == 1 else f"all {len(names):,} float32 inputs"
        yield Setting(
            Dimension.INPUT,
            "float16 inputs",
            {"input_fp16_nodes": ";".join(names)},
            "The inputs have half the bytes, and need no Cast.",
            {
                "interface": f"Pass {subject} as float16.",
                "numerics": "The inputs are rounded to float16.",
                "host_work": "The host converts the inputs.",
            },
            affects_values=True,
            convert_input=partial(_convert_to_float16, names),
        )
    images = {index: binding for index, binding in enumerate(inputs) if is_image_input(binding)}
    if images and not (job.dynamic_dims or job.input_fp16_nodes or job.input_value):
        yield from iterate_aipp_settings(images, sample, has_static_size=not job.dynamic_image_size)


def _iterate_settings(
    job: Job, run: UnsavedRun, sample: Mapping[str, np.ndarray], can_check_accuracy: bool
) -> Iterator[Setting | None]:
    tables = run.tables
    inputs = [binding for binding in tables.read_rows(Binding) if binding.direction == "input"]
    has_cube_kernel = any(node.core in ("cube", "mix") for node in tables.read_rows(Node))
    yield from _iterate_stream_settings(job, run)
    yield from _iterate_precision_settings(can_check_accuracy)
    yield create_output_type_setting(tables)
    yield create_cut_setting(tables)
    if has_cube_kernel and any(len(binding.shape) == 4 for binding in inputs):
        cause = "The first convolution pads its input to 4 channels instead of 16."
        yield Setting(Dimension.SMALL_CHANNEL, "small channel", {"enable_small_channel": 1}, cause)
    if not job.input:  # otherwise the timing needs the user's files as they are
        yield from _iterate_input_settings(job, inputs, sample)
    if has_cube_kernel and not job.input and not job.pure_data_type:
        yield Setting(
            Dimension.QUANTIZATION,
            "int8",
            {"quantization": "int8"},
            "The cube multiplies int8 at twice the rate, and the weights have half the bytes.",
            {
                "numerics": "Weights and activations are quantized to int8.",
                "prerequisite": QUANTIZATION_PREREQUISITE,
            },
            affects_values=True,
        )


def list_settings(
    options: TuneJob, job: Job, run: UnsavedRun, sample: Mapping[str, np.ndarray]
) -> list[Setting]:
    """Return the settings that change no flag which the user passed. `run` is the result of `job`."""
    fixed_flags = {name for name in options.model_fields_set if getattr(options, name) is not None}
    return [
        setting
        for setting in _iterate_settings(job, run, sample, bool(options.input or options.pure_data_type))
        if setting and fixed_flags.isdisjoint(setting.flags)
    ]
