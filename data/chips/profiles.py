"""Chip profiles. Each family_*.toml file has the values that a family shares, and then those of its chips."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from ..errors import ErrorCode, InvalidInputError
from .fit import read_profile

CHIP_DIRECTORY = Path(__file__).parent
# Early platform files name the Ascend 950 as Ascend910_95xx.
_ASCEND_950_PATTERN = r"(?i)\s*Ascend\s*(950|910_95)"

OutputStage = Literal["dequantize", "activate", "add", "quantize"]
BFLOAT16_FAMILIES = ("310B", "A2", "A3")
# By family: the values that have changed since release 0.1.0. Its profiles are relative to them.
_RELEASED_FIELDS = {"A2": {"convolution_cores": 0}}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CoreBuffers(_Section):
    """Each core's private buffers, in KiB."""

    l1: PositiveInt
    l0a: PositiveInt
    l0b: PositiveInt
    l0c: PositiveInt
    ub: PositiveInt


class Limits(_Section):
    streams: PositiveInt
    tasks_per_stream: PositiveInt
    events: PositiveInt
    # GE's own caps, the same on every chip.
    notifies: PositiveInt = 1024
    dynamic_streams: PositiveInt = 63
    dynamic_events: PositiveInt = 4096


class Overheads(_Section):
    """Fixed costs on the device, in microseconds."""

    kernel: NonNegativeFloat  # of a task with one block
    wide_kernel: NonNegativeFloat  # of a task with one block on every core
    gap: NonNegativeFloat
    mix_gap: NonNegativeFloat
    event: NonNegativeFloat
    context: NonNegativeFloat
    aicpu: NonNegativeFloat


class HostCosts(_Section):
    """Call times on the host, in microseconds."""

    launch: NonNegativeFloat
    tiling: NonNegativeFloat
    record: NonNegativeFloat
    wait: NonNegativeFloat
    blocking_copy: NonNegativeFloat


class AippSupport(_Section):
    """What the chip's image preprocessing supports."""

    fuses_with_convolution: bool = False
    has_small_channel: bool = False  # C0 = 4
    max_padded_width: PositiveInt = 1080
    has_float32_var_reci: bool = False
    is_dynamic_confirmed: bool = True  # by the vendor's operator, and not only by the manual


class HostLink(_Section):
    """The link that copies inputs to the device and outputs to the host."""

    gbps: PositiveFloat  # sustained
    latency_us: NonNegativeFloat  # of one blocking copy
    basis: Literal["measured", "inferred"]
    source: str


class Placement(_Section):
    """A rule for the engine that an op runs on. The first matching rule applies."""

    op: str  # "*" is any op, and "cube" any matrix product or convolution
    dtypes: tuple[str, ...] = ()  # of any operand, or any input of a cube op; empty means all
    inputs_only: bool = False  # `dtypes` ignores the outputs, such as the indices of a sort
    engine: Literal["aicpu", "aicpu_tf", "aicore"] = "aicpu"
    families: tuple[str, ...] = ()  # empty means all
    source: str = "Your --placement file"
    advice: str = ""  # a rewrite that would keep it on the AI Core
    from_user: bool = False


class Chip(_Section):
    name: str
    family: str
    fitted_family: str  # the family whose calibration it uses
    cube_cores: PositiveInt
    vector_cores: PositiveInt
    split_cores: bool  # cube and vector units are separate cores
    aicpu_cores: PositiveInt
    mhz: PositiveFloat
    l2_mib: PositiveInt
    memory_gib: PositiveFloat
    reserved_memory_gib: NonNegativeFloat = 0  # the part of `memory_gib` that a framework does not see
    memory_gbps: PositiveFloat  # sustained
    peak_memory_gbps: PositiveFloat
    core_memory_bytes_per_cycle: PositiveFloat
    core_l2_bytes_per_cycle: PositiveFloat
    cube_efficiency: PositiveFloat
    ffts_plus: bool
    cube_reads_nd: bool  # matrix products take row-major activations, with no TransData
    saturates: bool  # fp16 overflow gives the largest finite value, and NaN gives 0
    # What the cube can apply to int32 sums as they leave it, in order.
    cube_output_stages: tuple[OutputStage, ...] = ("dequantize", "activate")
    has_fixpipe: bool = False
    folds_quantizer_scales: bool = False  # a quantizer's scale moves into the dequantizer before it
    supports_shape_ranges: bool = True  # ATC accepts dynamic dimensions without gears
    extra_vector_cores: NonNegativeInt = 0
    clock_ratio: PositiveFloat = 1  # the clock measured on real boards, divided by `mhz`
    convolution_cores: NonNegativeInt = 0  # the cores that the vendor's convolutions use; 0 means all
    block_bytes: PositiveInt = 4096  # the vendor's vector kernels use one core per this many bytes
    link_gbps: PositiveFloat = 20.9  # to one other device
    # The factors of `fit` that time a compiled kernel: ATC's kernels, or those that a framework launches.
    kernel_timing: Literal["plan", "task"] = "plan"
    aipp: AippSupport = AippSupport()
    buffers: CoreBuffers
    limits: Limits
    overheads: Overheads
    host: HostCosts
    host_link: HostLink | None = None
    placement: tuple[Placement, ...]
    assumed: tuple[str, ...] = ()  # the fields that have no published value
    calibration: str = "uncalibrated"  # describes the measurements that `fit` is based on
    # A `fit.Fit` as JSON. A string is faster to load, hash and digest.
    fit: str = Field(default="{}", repr=False)


@cache
def _load_profiles() -> dict[str, dict[str, Any]]:
    placement_file = tomllib.loads((CHIP_DIRECTORY / "placement.toml").read_text("utf-8"))
    profiles = {}
    for path in sorted(CHIP_DIRECTORY.glob("family_*.toml")):
        family = tomllib.loads(path.read_text("utf-8"))
        family.setdefault("fitted_family", family["family"])
        placement = [
            rule
            for rule in placement_file["placement"]
            if family["family"] in rule.get("families", [family["family"]])
        ]
        for name, overrides in family.pop("chips").items():
            assumed = [*family.get("assumed", []), *overrides.get("assumed", [])]
            profiles[name] = {**family, **overrides, "name": name, "assumed": assumed, "placement": placement}
    return profiles


def list_chip_names() -> list[str]:
    return sorted(_load_profiles())


def get_fit_file_name(family: str) -> str:
    return f"fit_{family.lower()}.json"


@cache
def load_shipped_chip(name: str) -> Chip:
    for chip_name, profile in _load_profiles().items():
        if chip_name.casefold() == name.strip().casefold():
            fit = (CHIP_DIRECTORY / get_fit_file_name(profile["fitted_family"])).read_text("utf-8")
            return Chip.model_validate({**profile, "fit": fit})
    if re.match(_ASCEND_950_PATTERN, name):
        raise InvalidInputError(
            ErrorCode.UNKNOWN_CHIP,
            f"--soc_version {name!r} is an Ascend 950, which npuflow does not model. It has a different core "
            "architecture, so no other chip's profile predicts its plan or latency. To check only the model "
            "and its outputs, use the newest supported family, for example Ascend910_9391.",
        )
    raise InvalidInputError(
        ErrorCode.UNKNOWN_CHIP,
        f"--soc_version {name!r} is not a known chip. Use one of: {', '.join(list_chip_names())}; "
        "or a .json profile from `npuflow calibrate`.",
    )


def is_profile_path(name: str) -> bool:
    return name.lower().endswith(".json")


def load_chip(name: str) -> Chip:
    """Load the chip with the SoC version `name`, or from the fitted profile at the path `name`."""
    if not is_profile_path(name):
        return load_shipped_chip(name)
    profile = read_profile(Path(name))
    calibration = f"your own measurements: {', '.join(profile.fit.sources)}"
    chip = load_shipped_chip(profile.chip)
    fields = _RELEASED_FIELDS.get(chip.fitted_family, {}) if profile.fit.predates_added_terms else {}
    return chip.model_copy(
        update={**fields, "fit": profile.fit.model_dump_json(), "calibration": calibration}
    )
