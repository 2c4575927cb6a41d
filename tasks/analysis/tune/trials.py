"""Compiles and times selections of settings, and scores them against the objective and the limits."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.options.tune import TuneJob
from ....data.results import ReportedFinding, RunResult
from ....data.storage.store import Store
from ...execution.candidates import CandidatePool, ProgressCallback
from ...execution.jobs import compute_run, resolve_job
from ...execution.request import StageRunner
from ...execution.runner import UnsavedRun
from ...report.text import format_size, format_time
from .search import Score
from .settings import Selection, apply_selection, write_config_files

_ATC_BLOCKER_CODES = frozenset(
    {
        ErrorCode.ATC_REJECTS,
        ErrorCode.ATC_CRASH,
        ErrorCode.ATC_NO_PARSER,
        ErrorCode.EXTRA_OPSET_DOMAIN,
        ErrorCode.INVALID_ONNX,
    }
)
# These errors do not depend on a candidate, so they end the search.
_FATAL_CODES = frozenset({ErrorCode.INTERRUPTED, ErrorCode.WORKER_DIFFERS, ErrorCode.FILE_ERROR})


def _compute_run_or_error(job: Job, runner: StageRunner, store: Store) -> UnsavedRun | InvalidInputError:
    try:
        return compute_run(resolve_job(job, store), store, runner)
    except InvalidInputError as error:
        if error.code in _FATAL_CODES:
            raise
        return error


class JobRunner:
    """Runs jobs in parallel, and reports the progress over all calls."""

    def __init__(self, pool: CandidatePool, on_progress: ProgressCallback | None) -> None:
        self._pool, self._on_progress, self._finished_count = pool, on_progress, 0

    def _report_progress(self, finished_count: int, total_count: int) -> None:
        if self._on_progress:
            self._on_progress(self._finished_count + finished_count, self._finished_count + total_count)

    def run_jobs(self, jobs: Sequence[Job]) -> list[UnsavedRun | InvalidInputError]:
        evaluators = [partial(_compute_run_or_error, job) for job in jobs]
        outcomes = self._pool.evaluate_candidates(evaluators, self._report_progress)
        self._finished_count += len(jobs)
        return outcomes

    def run_job(self, job: Job) -> UnsavedRun:
        (outcome,) = self.run_jobs([job])
        if isinstance(outcome, InvalidInputError):
            raise outcome
        return outcome


def compute_total_memory(result: RunResult) -> int | None:
    """Return the bytes that --max_memory applies to, for the gear that needs the most."""
    sizes = [
        None if plan.memory_bytes is None else plan.memory_bytes + plan.weight_bytes
        for plan in result.gears or [result]
    ]
    return None if None in sizes else max(filter(None, sizes), default=0)


def _get_worst_latency(result: RunResult) -> float | None:
    latencies = [plan.latency_us for plan in result.gears or [result]]
    return None if None in latencies else max(filter(None, latencies), default=0.0)


def get_mean_latency(result: RunResult) -> float | None:
    return result.padding.mean_latency_us if result.padding else result.latency_us


def list_atc_blockers(result: RunResult) -> list[ReportedFinding]:
    return [
        finding
        for finding in result.findings
        if finding.code in _ATC_BLOCKER_CODES and finding.severity != "note"
    ]


def _get_blocker_keys(finding: ReportedFinding) -> set[tuple[str, str]]:
    return {(finding.code, node) for node in finding.nodes or [""]}


def _list_output_shapes(run: UnsavedRun) -> list[tuple[int, ...]]:
    from ....data.tables.graph import Binding

    return [binding.shape for binding in run.tables.read_rows(Binding) if binding.direction == "output"]


class Trial(NamedTuple):
    run: UnsavedRun | None  # None if it does not compile
    error: str = ""  # why it is invalid under any limits
    cost: float = inf
    excess: float = 0.0
    exceeded_limits: tuple[str, ...] = ()
    is_untimed: bool = False


class TrialEvaluator:
    """Holds the trial of each selection that was evaluated. It evaluates the baseline at once."""

    def __init__(self, options: TuneJob, job: Job, runner: JobRunner, config_directory: Path) -> None:
        self.options, self.job, self.runner, self.config_directory = options, job, runner, config_directory
        self.baseline = runner.run_job(job)
        self.trials: dict[Selection, Trial] = {(): self._create_trial((), self.baseline)}

    def evaluate_selections(self, selections: Iterable[Selection]) -> None:
        pending = [selection for selection in dict.fromkeys(selections) if selection not in self.trials]
        for selection in pending:
            write_config_files(selection, self.config_directory)
        jobs = [apply_selection(self.job, selection, self.config_directory) for selection in pending]
        for selection, outcome in zip(pending, self.runner.run_jobs(jobs), strict=True):
            if isinstance(outcome, InvalidInputError):
                self.trials[selection] = Trial(None, outcome.message.replace(f"{self.config_directory}/", ""))
            else:
                self.trials[selection] = self._create_trial(selection, outcome)

    def get_score(self, selection: Selection) -> Score:
        trial = self.trials[selection]
        return Score(bool(trial.error), trial.excess, trial.cost, len(selection))

    def _find_error(self, selection: Selection, run: UnsavedRun) -> str:
        result, baseline = run.result, self.baseline.result
        if reason := result.explain_verdict():
            return reason
        known_blockers = set().union(*map(_get_blocker_keys, list_atc_blockers(baseline)))
        for finding in list_atc_blockers(result):
            if not _get_blocker_keys(finding) <= known_blockers:
                return finding.message
        is_cut = any(
            "prerequisite" in setting.changes and "out_nodes" in setting.flags for setting in selection
        )
        if any(setting.overrides_batch_size for setting in selection) and not is_cut:
            ratio = (result.batch_size or 1) / (baseline.batch_size or 1)
            shapes = zip(_list_output_shapes(self.baseline), _list_output_shapes(run), strict=True)
            for old_shape, new_shape in shapes:
                if not old_shape or new_shape != (old_shape[0] * ratio, *old_shape[1:]):
                    change = f"an output of shape {list(old_shape)} becomes {list(new_shape)}"
                    return f"The model has a fixed batch size: {change}. Export it with a dynamic batch axis."
        return ""

    def _compute_cost(self, result: RunResult) -> float | None:
        if self.options.objective == "memory":
            return compute_total_memory(result)
        if (latency_us := get_mean_latency(result)) is None:
            return None
        if self.options.objective == "throughput" and not self.options.real_shapes:
            latency_us /= result.batch_size or 1
        return float(f"{latency_us:.10g}")  # equal plans may differ by the rounding of their sums

    def _create_trial(self, selection: Selection, run: UnsavedRun) -> Trial:
        result, options = run.result, self.options
        if result.padding and result.padding.too_large:  # its mean latency omits those shapes
            return Trial(run, f"No gear contains {result.padding.too_large:,} of the real shapes.")
        cost, error = self._compute_cost(result), self._find_error(selection, run)
        limits = (
            ("latency", _get_worst_latency(result), "--max_latency_us", options.max_latency_us, format_time),
            ("memory", compute_total_memory(result), "--max_memory", options.max_memory, format_size),
        )
        if cost is None or any(limit and value is None for _, value, _, limit, _ in limits):
            reason = (
                "The latency or the memory is unknown, because a shape or a branch depends on the input. "
                "Pass --input, or give each dimension an upper bound with --input_shape."
            )
            return Trial(run, error or reason, is_untimed=not result.errors)
        excess, messages = 0.0, []
        for name, value, flag, limit, format_value in limits:
            if limit and value and value > limit:
                excess += value / limit - 1
                messages.append(
                    f"The {name} is {format_value(value)}, {value / limit - 1:.1%} above {flag} "
                    f"({format_value(limit)})."
                )
        return Trial(run, error, cost, excess, tuple(messages))
