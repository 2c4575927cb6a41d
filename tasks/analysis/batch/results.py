"""The result of a batch, and the comparison of two batches."""

from collections.abc import Iterable, Iterator, Sequence

from ....data.errors import ErrorCode
from ....data.options.batch import Budgets
from ....data.results import (
    COMPARISON_CHECK,
    FlowResult,
    Record,
    ReportedFinding,
    Result,
    SkippedCheck,
)
from ...execution.batch import JobResult
from ..regression import RunComparison, compare_latencies, compare_runs, format_names

_BASELINE_CHECK = "baseline"
"""Unlike COMPARISON_CHECK it is not required: every job of a history starts without a baseline."""


class ChipLatencies(Record):
    name: str
    latency_us: dict[str, float | None]
    fastest: str | None


class CardResources(Record):
    streams: int
    events: int
    memory_bytes: int


class CardTotals(CardResources):
    card: str
    chip: str
    models: int
    limits: CardResources
    reserved_streams: int = 0
    reserved_events: int = 0
    not_counted: tuple[str, ...]


class BatchResult(FlowResult):
    jobs: tuple[JobResult, ...]
    chips: tuple[ChipLatencies, ...]
    cards: tuple[CardTotals, ...]
    baseline: str | None
    compared: tuple[RunComparison, ...]
    batch_folder: str


class BatchComparison(Result):
    jobs: tuple[RunComparison, ...] = ()


def label_findings(job_name: str, findings: Iterable[ReportedFinding]) -> Iterator[ReportedFinding]:
    return (finding.replace(job=job_name, message=f"{job_name}: {finding.message}") for finding in findings)


def label_skipped(job_name: str, skipped: Iterable[SkippedCheck]) -> Iterator[SkippedCheck]:
    return (entry.replace(reason=f"{job_name}: {entry.reason}") for entry in skipped)


def _compare_jobs(old: JobResult, new: JobResult, budgets: Budgets) -> RunComparison:
    if old.analysis and new.analysis:
        return compare_latencies(old, new, old.analysis.latencies_us, new.analysis.latencies_us, budgets)
    return compare_runs(old.run or old, new.run or new, budgets)


def compare_batches(
    baseline: Sequence[JobResult],
    candidate: Sequence[JobResult],
    budgets: Budgets,
    requires_baseline: bool = True,
) -> BatchComparison:
    """Pair the jobs by name. With `requires_baseline`, a job that has none makes the result incomplete."""
    old_jobs, new_jobs = ({job.name: job for job in jobs} for jobs in (baseline, candidate))
    comparisons = [
        _compare_jobs(old_jobs[name], job, budgets).replace(name=name)
        for name, job in new_jobs.items()
        if name in old_jobs
    ]
    recovered = {
        name for name in old_jobs.keys() & new_jobs.keys()
        if new_jobs[name].has_latency and not old_jobs[name].has_latency
    }  # fmt: skip
    findings, skipped = [], []
    for comparison in comparisons:
        findings += label_findings(comparison.name, comparison.findings)
        if comparison.name not in recovered:
            skipped += label_skipped(comparison.name, comparison.skipped)
    baseline_check = COMPARISON_CHECK if requires_baseline else _BASELINE_CHECK

    def report_jobs(code: ErrorCode, names: set[str], text: str, check: str | None = None) -> None:
        if names:
            message = f"{text}: {format_names(sorted(names))}."
            findings.append(ReportedFinding(code=code, severity="warning", message=message))
            if check:
                skipped.append(SkippedCheck(check=check, reason=message))

    text = "No latency in the baseline, so a regression would not show"
    report_jobs(ErrorCode.NO_BASELINE, recovered, text, baseline_check)
    text = "Not in the baseline, so not compared"
    report_jobs(ErrorCode.JOB_ADDED, new_jobs.keys() - old_jobs.keys(), text, baseline_check)
    report_jobs(ErrorCode.JOB_REMOVED, old_jobs.keys() - new_jobs.keys(), "Only in the baseline")
    checks = tuple(check for comparison in comparisons for check in comparison.checks)
    return BatchComparison(
        jobs=tuple(comparisons), checks=checks, findings=tuple(findings), skipped=tuple(skipped)
    )
