"""The parameters that calibration fits for a chip, and the profile file that stores them."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from ..errors import ErrorCode, InvalidInputError

PROFILE_VERSION = 1
ADDED_TERMS = ("scalar", "tile", "unfold", "burst", "preload")  # release 0.1.0 did not fit these coefficients


class _StoredModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Trees(_StoredModel):
    """Boosted oblivious trees: all nodes of one level test the same kernel feature and threshold."""

    traits: list[list[int]] = Field(min_length=1)  # the feature index, by tree and level
    thresholds: list[list[float]]
    leaves: list[list[int]]  # in thousandths of the logarithm of a factor
    lowest: list[float]  # by feature: the range of the training data
    highest: list[float]

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        depth, feature_indices = len(self.traits[0]), range(len(self.lowest))
        if not (
            len(self.traits) == len(self.thresholds) == len(self.leaves)
            and len(self.lowest) == len(self.highest)
            and all(len(row) == depth for row in (*self.traits, *self.thresholds))
            and all(len(row) == 2**depth for row in self.leaves)
            and all(feature in feature_indices for row in self.traits for feature in row)
        ):
            raise ValueError("the trees' tables have inconsistent dimensions")
        return self


class Fit(_StoredModel):
    """Keys are scopes, such as `all`, `kind:conv`, `op:Softmax` or `event/kind:matmul`."""

    chips: dict[str, list[str]] = {}  # by timing method: the chips whose measurements were fitted
    sources: list[str] = []
    # Factors on the formula's coefficients. The factors of all of a kernel's scopes are multiplied.
    factors: dict[str, dict[str, PositiveFloat]] = {}
    corrections: dict[str, Trees] = {}
    sizes: dict[str, tuple[float, float]] = {}  # the minimum and maximum bytes that a measured kernel moved
    # The 10th and 90th percentiles of measured / predicted time.
    spreads: dict[str, tuple[PositiveFloat, PositiveFloat]] = {}

    @cached_property
    def predates_added_terms(self) -> bool:
        """Whether release 0.1.0 fitted it. Its other factors then include the time of the added terms."""
        return bool(self.factors) and all(
            factors.keys().isdisjoint(ADDED_TERMS) for factors in self.factors.values()
        )


class Profile(_StoredModel):
    format_version: int
    chip: str
    fit: Fit


class _VersionHeader(BaseModel):
    format_version: int


@lru_cache(maxsize=16)
def parse_fit(text: str) -> Fit:
    return Fit.model_validate_json(text)


def read_profile(path: Path) -> Profile:
    try:
        content = path.read_bytes()
        version = _VersionHeader.model_validate_json(content).format_version
        if version != PROFILE_VERSION:
            raise InvalidInputError(
                ErrorCode.BAD_CHIP_PROFILE,
                f"{path} has format version {version}, and this npuflow reads version {PROFILE_VERSION}. "
                "Upgrade npuflow, or recreate the profile with `npuflow calibrate`.",
            )
        return Profile.model_validate_json(content)
    except OSError as error:
        reason = error.strerror
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = " ".join([*map(str, first_error["loc"]), first_error["msg"]])
    raise InvalidInputError(
        ErrorCode.BAD_CHIP_PROFILE,
        f"{path} is not a chip profile ({reason}). Create one with `npuflow calibrate`.",
    )
