"""The command lines of a job: the arguments of `npuflow run`, and the `atc` command."""

import shlex
from typing import Any

from ....data.options.atc_flags import ATC_FLAGS
from ....data.options.job import LEGACY_PRECISIONS, Job
from ....data.storage.names import make_file_stem

_ALWAYS_OMITTED_FIELDS = ("model", "framework", "output", "overwrite", "unmodelled")
# ATC's form of a field with a certain value. `run` accepts it too.
_ATC_FORMS = {
    ("multi_stream_mode", "cv"): ("multi_stream_parallel_mode", "cv"),
    ("executor", "dynamic"): ("static_model_ops_lower_limit", "-1"),
    ("ac_parallel_enable", "true"): ("ac_parallel_enable", "1"),
    **{
        ("precision_mode_v2", mode): ("precision_mode", mode)
        for mode in LEGACY_PRECISIONS
        if mode.startswith("allow_fp32")
    },
}
_PLAN_FLAGS_WITHOUT_ATC_FORM = (
    "schedule", "stream_max_parallel", "hcom_parallel", "memory_priority", "event", "input_value",
    "placement",
)  # fmt: skip


def _format_value(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _list_flags(job: Job) -> list[tuple[str, str]]:
    """Return the chip and each flag that differs from its default."""
    flags = [
        (name, _format_value(item))
        for name, value in job
        if name not in _ALWAYS_OMITTED_FIELDS
        and (value != Job.model_fields[name].default or name == "soc_version")
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return [*(_ATC_FORMS.get(flag, flag) for flag in flags), *job.unmodelled.items()]


def _is_atc_flag(name: str, value: str) -> bool:
    return name in ATC_FLAGS and (name, value) != ("precision_mode_v2", "fp32")


def list_run_flags(job: Job) -> list[str]:
    """Return the arguments that follow `npuflow run MODEL`."""
    return [f"--{name}={value}" for name, value in _list_flags(job)]


def list_flags_missing_from_atc(job: Job) -> list[str]:
    """Return the flags of `job` that change its plan, but that its `atc` command cannot have."""
    return [
        f"--{name}={value}"
        for name, value in _list_flags(job)
        if name in (*_PLAN_FLAGS_WITHOUT_ATC_FORM, "precision_mode_v2") and not _is_atc_flag(name, value)
    ]


def format_atc_command(job: Job, chip_name: str) -> str:
    """`chip_name` replaces --soc_version, which may be the path of a profile."""
    model = job.model_path
    if job.quantization:
        model = model.with_name(f"{model.stem}_deploy_model.onnx")
    flags = {"model": str(model), "framework": "5", "output": make_file_stem(model.stem)}
    flags |= {name: value for name, value in _list_flags(job) if _is_atc_flag(name, value)}
    flags["soc_version"] = chip_name
    if job.dynamic_dims:
        flags.setdefault("input_format", "ND")
    return shlex.join(["atc", *(f"--{name}={value}" for name, value in flags.items())])
