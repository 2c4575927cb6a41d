"""A setting is one change to the baseline. A selection has at most one setting of each dimension."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ....data.options.job import Job

if TYPE_CHECKING:
    import numpy as np


class Dimension(IntEnum):
    CHIP = auto()
    SHAPE = auto()
    QUANTIZATION = auto()
    PRECISION = auto()
    INPUT = auto()
    SMALL_CHANNEL = auto()
    OUTPUT = auto()
    STREAMS = auto()


class ConfigFile(NamedTuple):
    """The value of a flag that names a generated file."""

    name: str
    text: str


@dataclass(frozen=True, eq=False)
class Setting:
    dimension: Dimension
    label: str
    flags: Mapping[str, Any]  # fields of `Job`
    cause: str  # of its gain
    changes: Mapping[str, str] = field(default_factory=dict)  # descriptions by `Change.kind`
    is_npuflow_only: bool = False
    affects_values: bool = False  # its accuracy needs a separate check
    overrides_batch_size: bool = False  # that the model declares
    convert_input: Callable[[str, np.ndarray], np.ndarray] | None = None  # receives an input's name and data

    @property
    def files(self) -> list[ConfigFile]:
        return [value for value in self.flags.values() if isinstance(value, ConfigFile)]

    @property
    def is_directly_applicable(self) -> bool:
        """Whether the `atc` command is all that it needs to produce the model's outputs."""
        return not self.is_npuflow_only and "prerequisite" not in self.changes


type Selection = tuple[Setting, ...]
"""Sorted by dimension. The empty selection is the baseline."""


def remove_dimension(selection: Selection, dimension: Dimension) -> Selection:
    return tuple(setting for setting in selection if setting.dimension is not dimension)


def add_settings(selection: Selection, *settings: Setting) -> Selection:
    """Return `selection` with `settings`, each of which replaces the setting of its dimension."""
    by_dimension = {setting.dimension: setting for setting in (*selection, *settings)}
    return tuple(by_dimension[dimension] for dimension in sorted(by_dimension))


def apply_selection(job: Job, selection: Selection, config_directory: Path) -> Job:
    """Return `job` with the flags of `selection`. Generated files have paths in `config_directory`."""
    flags = {
        name: config_directory / value.name if isinstance(value, ConfigFile) else value
        for setting in selection
        for name, value in setting.flags.items()
    }
    return job.model_copy(update=flags)


def write_config_files(selection: Selection, directory: Path) -> None:
    for file in (file for setting in selection for file in setting.files):
        if not (path := directory / file.name).exists():
            path.write_text(file.text, "utf-8")
