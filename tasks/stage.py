"""The argument of every stage's `run` function."""

from dataclasses import dataclass, field
from typing import Any

from ..data.chips.profiles import Chip
from ..data.options.job import Job
from ..data.tables.base import Tables, TableWriter


@dataclass(frozen=True)
class StageContext:
    """`job` and `chip` have only the fields that the stage declares, which are in its cache key."""

    job: Job
    chip: Chip
    tables: Tables
    out: TableWriter
    can_read_all_weights: bool = False  # otherwise the key covers only the small external tensors
    rank_tables: tuple[Tables, ...] = ()  # for the `cluster` stage; equal plans share one object
    # By type, the objects that an earlier stage with the same inputs built in this process.
    # A stage must give the same result without them.
    shared_objects: dict[type, Any] = field(default_factory=dict)
    first_ranks: tuple[int, ...] = ()  # for the `cluster` stage; by rank, the lowest rank with its model


class UncoveredWeightError(Exception):
    """The stage needs an external tensor that its cache key does not cover."""
