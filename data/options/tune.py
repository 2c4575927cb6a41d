"""The options of `tune`: those of `run`, and the objective, the limits and the extent of the search."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..chips.profiles import is_profile_path
from ..limits import MAX_TUNED_BATCH_SIZES, MAX_TUNED_CHIPS
from .job import Job
from .shapes import GEAR_COUNTS, GEAR_FLAGS, split_entries

Objective = Literal["latency", "throughput", "memory"]


class TuneJob(Job):
    """Each field of `Job` that is set explicitly is fixed, even if it has its default value."""

    objective: Objective = Field(
        default="latency", description="What to optimize. memory is the arena plus the weights."
    )
    max_latency_us: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="A limit on the latency of every gear."
    )
    batch_sizes: str | None = Field(
        default=None,
        coerce_numbers_to_str=True,
        description='The batch sizes to try: "1,4,16". Default: 1 to 64 for throughput.',
    )
    gear_count: int | None = Field(
        default=None,
        ge=GEAR_COUNTS[0],
        le=GEAR_COUNTS[-1],
        description="The number of gears to choose for --real_shapes. Default: 4, or that of the gear flag.",
    )
    soc_versions: str | None = Field(
        default=None, description='The chips to try: "Ascend310P3,Ascend910B4". The first is the baseline.'
    )
    exhaustive: bool = Field(default=False, description="Evaluate every combination of the settings.")

    @field_validator("batch_sizes")
    @classmethod
    def _check_batch_sizes(cls, text: str | None) -> str | None:
        entries = split_entries(text, ",")
        is_valid = all(re.fullmatch(r"0*[1-9]\d{0,8}", entry) for entry in entries)
        if text is not None and not (is_valid and 0 < len(entries) <= MAX_TUNED_BATCH_SIZES):
            raise ValueError(
                f'{text!r} must be 1 to {MAX_TUNED_BATCH_SIZES} integers above 0, as in "1,4,16"'
            )
        return text

    @field_validator("soc_versions")
    @classmethod
    def _check_chip_names(cls, text: str | None) -> str | None:
        if text is not None and not 0 < len(split_entries(text, ",")) <= MAX_TUNED_CHIPS:
            raise ValueError(f"list 1 to {MAX_TUNED_CHIPS} chips, separated by commas")
        if path := next(filter(is_profile_path, split_entries(text, ",")), None):
            raise ValueError(f"{path!r} is a profile, and this flag takes names; pass it as --soc_version")
        return text

    @model_validator(mode="after")
    def _check_shape_flags(self) -> Self:
        if self.gear_count and not self.real_shapes:
            raise ValueError("--gear_count needs --real_shapes, a file with one input shape per line")
        for flag in (*GEAR_FLAGS, "real_shapes"):
            if self.batch_sizes and getattr(self, flag):
                raise ValueError(f"--batch_sizes and --{flag} are mutually exclusive; remove one")
        if self.real_shapes and self.gear:
            raise ValueError("--gear selects a gear, but --real_shapes replaces the gears; remove one")
        return self

    @property
    def requested_batch_sizes(self) -> list[int]:
        return sorted(set(map(int, split_entries(self.batch_sizes, ","))))

    @property
    def chip_names(self) -> list[str]:
        """The chips to try. The first is that of the baseline."""
        names = split_entries(self.soc_versions, ",")
        if "soc_version" in self.model_fields_set or not names:
            names.insert(0, self.soc_version)
        return list(dict.fromkeys(names))

    def create_run_job(self) -> Job:
        """Return the job of `run` that has the same flags, and the chip of the baseline."""
        flags: dict[str, Any] = {name: getattr(self, name) for name in Job.model_fields}
        flags |= {"soc_version": self.chip_names[0], "output": None, "overwrite": False}
        return Job().model_copy(update=flags)
