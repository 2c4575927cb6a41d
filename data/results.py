"""Typed results. The exit code, JSON, terminal text, report and Prefect state are all rendered from one."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from .errors import CodedError

Severity = Literal["error", "warning", "note"]

EXIT_INVALID_INPUT, EXIT_INTERNAL_ERROR = 2, 3

ORDERING_CHECK = "ordering and memory"
BUDGET_CHECK = "budgets"
COMPARISON_CHECK = "comparison"
ACCURACY_CHECK = "accuracy"
CARD_CHECK = "shared cards"
REQUIRED_CHECKS = frozenset({ORDERING_CHECK, BUDGET_CHECK, COMPARISON_CHECK, ACCURACY_CHECK, CARD_CHECK})
"""A result that skips one of these is incomplete."""


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"

    @property
    def exit_code(self) -> int:
        return {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.INCOMPLETE: 4}[self]


class Record(BaseModel):
    """Part of a result. A field that was never set is left out of the JSON."""

    model_config = ConfigDict(
        frozen=True, from_attributes=True, defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    def get_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which may contain table rows or dicts instead of records."""
        return self.convert_to(type(self), **changes)

    def convert_to[Target: Record](self, target: type[Target], **changes: Any) -> Target:
        return target.model_validate(self.get_fields() | changes)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class ReportedFinding(Record):
    code: str
    severity: Severity
    message: str
    nodes: tuple[str, ...] = ()
    tasks: tuple[int, ...] = ()
    gears: tuple[str, ...] = ()
    job: str = ""
    ranks: tuple[int, ...] = ()  # with `tasks`, the rank of each task


class SkippedCheck(Record):
    check: str
    reason: str


class Result(Record):
    """The result of a command. The verdict is derived, so it cannot disagree with the findings."""

    checks: tuple[str, ...] = ()
    skipped: tuple[SkippedCheck, ...] = ()
    findings: tuple[ReportedFinding, ...] = ()

    @classmethod
    def from_error(cls, error: CodedError, **fields: Any) -> Self:
        finding = ReportedFinding(code=error.code, severity="error", message=error.message)
        return cls(findings=(finding,), **fields)

    @field_validator("checks", "skipped")
    @classmethod
    def _remove_duplicates(cls, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(entries))

    @field_validator("findings")
    @classmethod
    def _sort_findings(cls, findings: tuple[ReportedFinding, ...]) -> tuple[ReportedFinding, ...]:
        return tuple(sort_by_severity(findings))

    @model_serializer(mode="wrap")
    def _serialize_result(self, serialize_fields: SerializerFunctionWrapHandler) -> dict[str, Any]:
        required = {"verdict": self.verdict.value, "checks": [], "skipped": [], "findings": []}
        return required | self._adjust_json(serialize_fields(self))

    def _adjust_json(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields

    @property
    def errors(self) -> list[ReportedFinding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def missing_checks(self) -> list[SkippedCheck]:
        return [entry for entry in self.skipped if entry.check in REQUIRED_CHECKS]

    @property
    def verdict(self) -> Verdict:
        if self.errors:
            return Verdict.FAILED
        return Verdict.INCOMPLETE if self.missing_checks else Verdict.PASSED

    def explain_verdict(self) -> str:
        """Return the first reason why the result did not pass, or "" if it passed."""
        reasons = [finding.message for finding in self.errors] or [
            f"Skipped {entry.check}: {entry.reason}" for entry in self.missing_checks
        ]
        if len(reasons) > 1:
            return f"{reasons[0]} (and {len(reasons) - 1:,} more)"
        return reasons[0] if reasons else ""

    def extend(self, findings: Iterable[Any] = (), skipped: Iterable[Any] = (), **changes: Any) -> Self:
        return self.replace(
            findings=(*self.findings, *findings), skipped=(*self.skipped, *skipped), **changes
        )


def sort_by_severity[Entry: Any](findings: Iterable[Entry]) -> list[Entry]:
    """Return the distinct findings, errors first."""
    severities = get_args(Severity)
    return sorted(dict.fromkeys(findings), key=lambda finding: severities.index(finding.severity))


def compute_throughput(batch_size: int | None, latency_us: float | None) -> float | None:
    """Return the samples per second, or None if that is unknown or infinite."""
    return batch_size * 1e6 / latency_us if batch_size is not None and latency_us else None


class VendorFigures(Record):
    """The metrics of the vendor file's own plan. A metric that the file does not contain is None."""

    form: str
    name: str | None
    chip: str | None
    atc_version: str | None
    planning: Literal["vendor", "ours", "none"]
    obstacle: str | None
    last_stream: int | None
    graphs: int
    nodes: int
    streams: int | None
    events: int | None
    tasks: int | None
    memory_bytes: int | None
    zero_copy_bytes: int | None
    peak_live_bytes: int | None
    peak_without_zero_copy: int | None
    weight_bytes: int | None
    latency_us: float | None = None


class PlanResult(Result):
    """The metrics that can be read from a plan's tables without a simulation."""

    chip: str | None
    schedule: str
    executor: str
    precision: str
    nodes: int
    tasks: int
    streams: int
    events: int
    contexts: int
    # What the limits apply to: summed over gears, with attached streams and the events of every block.
    total_streams: int | None = None
    total_events: int | None = None
    memory_bytes: int | None
    peak_live_bytes: int | None
    weight_bytes: int
    communication_bytes: int = 0  # the part of `memory_bytes` that a rank's communicators hold
    vendor: VendorFigures | None = None
    verified_gears: tuple[str, ...] = ()


class OpReference(Record):
    name: str
    op: str


class OpTime(OpReference):
    unit: str
    bound: str
    time_us: float


class LatencyBounds(Record):
    critical_path: float
    resources: float


class HostLinkFigures(Record):
    gbps: float
    latency_us: float
    basis: str
    source: str


class OutputFile(Record):
    name: str
    path: str
    rank: int = 0


class StageRun(Record):
    name: str
    cached: bool
    seconds: float
    gear: str = ""


class GearFigures(Record):
    gear: str
    input_shape: str
    path: str  # relative to the run directory
    verdict: Verdict | None = None
    latency_us: float | None
    batch_size: int | None = None
    throughput_per_s: float | None = None
    h2d_us: float | None = None
    d2h_us: float | None = None
    memory_bytes: int | None
    peak_live_bytes: int | None
    weight_bytes: int
    nodes: int
    streams: int
    events: int
    aicpu_ops: tuple[OpReference, ...] | None = None


class RankFigures(Record):
    rank: int
    model: str
    path: str  # relative to the run directory
    latency_us: float | None
    communication_us: float | None  # in collectives, including the wait for other ranks
    compute_us: float | None  # in other tasks
    memory_bytes: int | None
    communication_bytes: int
    weight_bytes: int
    nodes: int
    tasks: int


class LinkFigures(Record):
    name: str
    bytes: int  # over all links of this kind
    busy_us: float  # of the busiest one


class ClusterFigures(Record):
    topology: str
    expansion_mode: str
    links: tuple[LinkFigures, ...]


class GearPadding(Record):
    gear: str
    shapes: int
    waste: float


class PaddingFigures(Record):
    shapes: int
    too_large: int
    waste: float
    mean_latency_us: float | None
    gears: tuple[GearPadding, ...]


class TensorMetrics(Record):
    """The error of a tensor. The aliases are the column names of the vendor's comparison tool."""

    cosine: float | None = Field(alias="CosineSimilarity")
    distance: float | None = Field(alias="RelativeEuclideanDistance")
    divergence: float | None = Field(alias="KullbackLeiblerDivergence")
    max_error: float | None = Field(alias="MaxAbsoluteError")
    mean_error: float | None = Field(alias="MeanAbsoluteError")
    rms_error: float | None = Field(alias="RootMeanSquareError")
    mean_relative_error: float | None = Field(alias="MeanRelativeError")
    summed_relative_error: float | None = Field(alias="AccumulatedRelativeError")
    moments: str | None = Field(alias="StandardDeviation")
    failure: str = Field(alias="CompareFailReason")


class _OutputLabel(Record):
    name: str
    sample: str = ""


class OutputMetrics(TensorMetrics, _OutputLabel):
    """The error of an output in its worst sample."""


class _LayerLabel(Record):
    op: str = Field(alias="OpType")
    name: str = Field(alias="NPUDump")
    sources: str = Field(alias="GroundTruth")
    tensor: str = Field(alias="TensorIndex")
    dtype: str = Field(alias="DataType")
    shape: str = Field(alias="Shape")
    overflow: Literal["YES", "NO"] = Field(alias="OverFlow")
    masked_count: int = Field(alias="MaskedValues")


class LayerMetrics(TensorMetrics, _LayerLabel):
    """A row of the layer table. The fields of the last base class are its first columns."""


class KeepDtypeFigures(Record):
    nodes: tuple[str, ...]
    outputs: tuple[OutputMetrics, ...]
    reruns: int
    latency_us: float | None = None
    aicpu_nodes: tuple[str, ...] = ()


class QuantizationFigures(Record):
    """The error that quantization adds to one tensor."""

    name: str  # the quantizer of an activation, or the layer of a weight
    kind: Literal["activation", "weight"]
    producer: str | None
    consumers: tuple[str, ...]
    distance: float  # relative Euclidean
    saturated_fraction: float


class AccuracyFigures(Record):
    """The comparison with float32. Run directories of release 0.1.0 lack the fields that have defaults."""

    precision: str
    passed: bool
    sample_count: int = 1
    failed_samples: tuple[str, ...] = ()
    worst_sample: str = ""
    latency_us: float | None = None
    outputs: tuple[OutputMetrics, ...]
    first_bad_node: str | None
    layers: tuple[LayerMetrics, ...]
    cure: KeepDtypeFigures | None
    quantization: tuple[QuantizationFigures, ...] = ()  # largest error first


AdviceKind = Literal["aicpu_fallback", "format_conversion", "unaligned_channels"]


class Advice(Record):
    """One cause of lost time, with all nodes that it affects."""

    kind: AdviceKind
    cause: str
    action: str
    evidence: str
    nodes: tuple[str, ...]  # names in the plan, the largest time first
    time_us: float | None  # what the cause takes now; None if a node has no time
    share: float | None  # of the latency


class FlowResult(Result):
    """The result of a command that can run as a Prefect flow."""

    flow_run_id: str | None = None
    flow_run_url: str | None = None


class RunResult(FlowResult, PlanResult):
    latency_us: float | None
    latency_interval_us: tuple[float, float] | None
    latency_bounds_us: LatencyBounds | None
    latency_basis: str
    batch_size: int | None = None
    throughput_per_s: float | None = None
    h2d_us: float | None = None
    d2h_us: float | None = None
    host_link: HostLinkFigures | None = None
    calibration: str
    aicpu_ops: tuple[OpReference, ...]
    slowest_ops: tuple[OpTime, ...]
    inputs: str
    outputs: tuple[OutputFile, ...]
    gear: str = ""
    gears: tuple[GearFigures, ...] = ()
    padding: PaddingFigures | None = None
    ranks: tuple[RankFigures, ...] = ()
    cluster: ClusterFigures | None = None
    accuracy: AccuracyFigures | None = None
    run_folder: str = ""
    stages: tuple[StageRun, ...] = ()
