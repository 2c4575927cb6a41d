"""The typed result of `tune`."""

from typing import Literal

from ....data.options.tune import Objective
from ....data.results import Advice, FlowResult, Record


class AccuracyCheck(Record):
    """The comparison of a candidate's outputs with those of float32."""

    status: Literal["passed", "failed", "unchecked"]
    reason: str = ""  # why it failed, or why it was not checked
    distance: float | None = None  # the largest relative Euclidean distance of any output


class Change(Record):
    """A consequence of a setting that the user must accept."""

    kind: Literal["numerics", "interface", "host_work", "prerequisite", "chip"]
    description: str


class Evaluation(Record):
    """The figures of one combination of settings. They are None if it does not compile."""

    settings: tuple[str, ...]  # what differs from the baseline
    latency_us: float | None
    mean_latency_us: float | None  # over --real_shapes
    throughput_per_s: float | None
    memory_bytes: int | None  # the arena, as `run` reports it
    total_memory_bytes: int | None  # the largest arena of any gear, plus the weights
    gain: float | None  # over the baseline: the fraction of time or memory saved, or of throughput added
    rejection: str | None  # why it cannot be recommended


class Candidate(Evaluation):
    chip: str
    batch_size: int | None
    gears: tuple[str, ...]
    latency_interval_us: tuple[float, float] | None
    latency_basis: str
    weight_bytes: int
    h2d_us: float | None
    d2h_us: float | None
    cause: str
    is_tie: bool  # with the baseline: the gain is within the error of the prediction
    ties_with_best: bool
    changes_numerics: bool
    changes_interface: bool
    changes: tuple[Change, ...]
    accuracy: AccuracyCheck
    flags: tuple[str, ...]  # the arguments of `npuflow run MODEL`
    atc_command: str | None
    files: tuple[str, ...]  # the configuration files that `tune` wrote for it


class TuneResult(FlowResult):
    model: str
    chip: str
    objective: Objective
    max_latency_us: float | None
    max_memory: int | None
    baseline: Candidate
    candidates: tuple[Candidate, ...]  # best first; ATC compiles each as it is, to the same outputs
    alternatives: tuple[Candidate, ...]  # better than the best candidate, after work outside ATC
    npuflow_only: tuple[Candidate, ...]  # better than the best candidate, with a setting that ATC lacks
    nearest_miss: Candidate | None  # only if there is no candidate
    evaluations: tuple[Evaluation, ...]
    is_exhaustive: bool
    advice: tuple[Advice, ...]  # for the baseline
    output_directory: str

    @property
    def best_drop_in(self) -> Candidate | None:
        """The best candidate that changes neither the numerics, nor the interface, nor the chip."""
        drop_ins = (
            candidate
            for candidate in self.candidates
            if all(change.kind == "prerequisite" for change in candidate.changes)
        )
        return next(drop_ins, None)
