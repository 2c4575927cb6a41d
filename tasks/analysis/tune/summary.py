"""Builds the typed result of a finished search."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import isfinite
from pathlib import Path

from ....data.errors import ErrorCode
from ....data.results import (
    ACCURACY_CHECK,
    BUDGET_CHECK,
    COMPARISON_CHECK,
    ORDERING_CHECK,
    ReportedFinding,
    Severity,
    SkippedCheck,
)
from ....data.tables.results import Span
from ...execution.runner import UnsavedRun
from ...report.advice import list_model_advice
from ...report.text import format_size, format_time
from .arguments import format_atc_command, list_flags_missing_from_atc, list_run_flags
from .results import Candidate, Change, Evaluation, TuneResult
from .settings import Dimension, Selection, apply_selection
from .space import QUANTIZATION_PREREQUISITE
from .text import format_settings
from .trials import compute_total_memory, get_mean_latency, list_atc_blockers
from .tuner import SearchOutcome, Tuner

_MAX_LISTED_OP_CHANGES = 3
_MIN_OP_CHANGE_FRACTION = 0.002  # of the baseline's time


def _sum_time_per_sample(run: UnsavedRun) -> Counter[str]:
    """Return the kernel time by op type, in microseconds."""
    times: defaultdict[str, float] = defaultdict(float)
    for span in run.tables.read_rows(Span):
        if span.op:
            times[span.op] += (span.end_us - span.start_us) / (run.result.batch_size or 1)
    return Counter(times)


def _create_finding(code: ErrorCode, severity: Severity, message: str) -> ReportedFinding:
    return ReportedFinding(code=code, severity=severity, message=message)


class ResultBuilder:
    def __init__(self, tuner: Tuner, outcome: SearchOutcome, output_directory: Path) -> None:
        self._tuner, self._outcome, self._directory = tuner, outcome, output_directory
        self._options, self._trials = tuner.options, tuner.evaluator.trials
        self._job, self._baseline = tuner.evaluator.job, tuner.evaluator.baseline
        self._baseline_times = _sum_time_per_sample(self._baseline)

    def _compute_gain(self, selection: Selection) -> float | None:
        cost, baseline_cost = self._trials[selection].cost, self._trials[()].cost
        if not (isfinite(cost) and isfinite(baseline_cost) and cost and baseline_cost):
            return None
        return (
            baseline_cost / cost - 1 if self._options.objective == "throughput" else 1 - cost / baseline_cost
        )

    def _is_tie(self, selection: Selection, other: Selection) -> bool:
        """Return whether the cost of `selection` is within the prediction interval of `other`."""
        cost, other_trial = self._trials[selection].cost, self._trials[other]
        if not other_trial.run or not isfinite(other_trial.cost):
            return False
        interval, latency_us = other_trial.run.result.latency_interval_us, other_trial.run.result.latency_us
        if self._options.objective == "memory" or not interval or not latency_us:
            return cost == other_trial.cost
        return interval[0] / latency_us <= cost / other_trial.cost <= interval[1] / latency_us

    def _explain_gain(self, selection: Selection, run: UnsavedRun) -> str:
        if not selection:
            return "This is the baseline."
        causes, old, new = [setting.cause for setting in selection], self._baseline.result, run.result
        if self._options.objective == "memory":
            sizes = (old.memory_bytes, new.memory_bytes, old.weight_bytes, new.weight_bytes)
            causes.append("Arena {} to {}, weights {} to {}.".format(*map(format_size, sizes)))
        # The time of a kernel includes its contention, so overlap makes the sums incomparable.
        elif not new.padding and all(setting.dimension is not Dimension.STREAMS for setting in selection):
            old_times, new_times = self._baseline_times, _sum_time_per_sample(run)
            changes = [
                f"{op} {format_time(old_times[op])} to {format_time(new_times[op])}"
                for op, saved_us in (old_times - new_times).most_common(_MAX_LISTED_OP_CHANGES)
                if saved_us >= _MIN_OP_CHANGE_FRACTION * old_times.total()
            ]
            causes += [f"Time per sample: {'; '.join(changes)}."] if changes else []
        return " ".join(causes)

    def _create_evaluation(self, selection: Selection) -> Evaluation:
        trial, accuracy = self._trials[selection], self._tuner.get_accuracy(selection)
        result = trial.run.result if trial.run else None
        reasons = [trial.error, *trial.exceeded_limits]
        reasons += [accuracy.reason] if accuracy and accuracy.status == "failed" else []
        return Evaluation(
            settings=tuple(setting.label for setting in selection),
            latency_us=result.latency_us if result else None,
            mean_latency_us=get_mean_latency(result) if result and self._options.real_shapes else None,
            throughput_per_s=result.throughput_per_s if result else None,
            memory_bytes=result.memory_bytes if result else None,
            total_memory_bytes=compute_total_memory(result) if result else None,
            gain=self._compute_gain(selection),
            rejection=" ".join(filter(None, reasons)) or None,
        )

    def _create_candidate(self, selection: Selection) -> Candidate:
        run = self._trials[selection].run
        assert run
        job, result = apply_selection(self._job, selection, self._directory), run.result
        changes = [
            Change.model_validate({"kind": kind, "description": description})
            for setting in selection
            for kind, description in setting.changes.items()
        ]
        if list_atc_blockers(result):
            description = "ATC rejects the model with any settings. See `npuflow check --fix`."
            changes.append(Change(kind="prerequisite", description=description))
        if self._job.quantization:
            changes.append(Change(kind="prerequisite", description=QUANTIZATION_PREREQUISITE))
        is_graph_file = job.model_path.suffix.lower() == ".json"
        has_command = not is_graph_file and not any(setting.is_npuflow_only for setting in selection)
        copied_fields = (
            "batch_size",
            "latency_interval_us",
            "latency_basis",
            "weight_bytes",
            "h2d_us",
            "d2h_us",
        )
        return self._create_evaluation(selection).convert_to(
            Candidate,
            **{name: getattr(result, name) for name in copied_fields},
            chip=run.chip.name,
            gears=[gear.gear for gear in result.gears],
            cause=self._explain_gain(selection, run),
            is_tie=bool(selection) and self._is_tie(selection, ()),
            ties_with_best=selection != self._outcome.best and self._is_tie(selection, self._outcome.best),
            changes_numerics=any(change.kind == "numerics" for change in changes),
            changes_interface=any(change.kind == "interface" for change in changes),
            changes=changes,
            accuracy=self._tuner.get_accuracy(selection),
            flags=list_run_flags(job),
            atc_command=format_atc_command(job, run.chip.name) if has_command else None,
            files=[str(self._directory / file.name) for setting in selection for file in setting.files],
        )

    def _iterate_findings(self, best: Candidate, alternatives: list[Candidate]) -> Iterator[ReportedFinding]:
        best_trial = self._trials[self._outcome.best]
        if best.rejection and not best_trial.is_untimed:
            message = (
                f"No candidate is feasible. The nearest miss is: {format_settings(best)}. {best.rejection}"
            )
            if alternatives:
                message += f" This alternative is feasible: {format_settings(alternatives[0])}."
            yield _create_finding(ErrorCode.NO_FEASIBLE_CANDIDATE, "error", message)
        elif not best.rejection and (rejection := self._create_evaluation(()).rejection):
            yield _create_finding(
                ErrorCode.BASELINE_REJECTED, "warning", f"The baseline is not feasible. {rejection}"
            )
        if flags := list_flags_missing_from_atc(self._job):
            message = f"ATC has no {', '.join(flags)}, so the atc commands give other plans than those shown."
            yield _create_finding(ErrorCode.FLAG_NOT_IN_ATC, "warning", message)
        assert best_trial.run
        yield from (finding for finding in best_trial.run.result.findings if finding.severity == "warning")
        for note in self._tuner.notes:
            yield _create_finding(ErrorCode.SEARCH_SCOPE, "note", note)

    def _list_checks(self, best: Candidate) -> tuple[list[str], list[SkippedCheck]]:
        options, trial = self._options, self._trials[self._outcome.best]
        assert trial.run
        if trial.is_untimed:
            return [], [SkippedCheck(check=COMPARISON_CHECK, reason=trial.error)]
        checks = [
            check for check in trial.run.result.checks if check in (ORDERING_CHECK, "chip limits", "timing")
        ]
        checks += [BUDGET_CHECK] if options.max_latency_us or options.max_memory else []
        if best.accuracy.status != "unchecked":
            return [*checks, ACCURACY_CHECK], []
        check = ACCURACY_CHECK if options.input or options.pure_data_type else "numerics"
        return checks, [SkippedCheck(check=check, reason=best.accuracy.reason)]

    def build_result(self) -> TuneResult:
        options, outcome = self._options, self._outcome
        alternatives, npuflow_only = [], []
        for selection in outcome.extensions:
            is_npuflow_only = any(setting.is_npuflow_only for setting in selection)
            (npuflow_only if is_npuflow_only else alternatives).append(self._create_candidate(selection))
        best = self._create_candidate(outcome.best)
        checks, skipped = self._list_checks(best)
        ranked = sorted(self._trials, key=self._tuner.get_score)
        return TuneResult(
            model=str(self._job.model),
            chip=self._baseline.chip.name,
            objective=options.objective,
            max_latency_us=options.max_latency_us,
            max_memory=options.max_memory,
            baseline=self._create_candidate(()),
            candidates=tuple(map(self._create_candidate, outcome.candidates)),
            alternatives=tuple(alternatives),
            npuflow_only=tuple(npuflow_only),
            nearest_miss=None if outcome.candidates else best,
            evaluations=tuple(map(self._create_evaluation, ranked)),
            is_exhaustive=outcome.is_exhaustive,
            advice=tuple(list_model_advice(self._baseline.tables, self._baseline.chip)),
            output_directory=str(self._directory),
            checks=tuple(checks),
            skipped=tuple(skipped),
            findings=tuple(self._iterate_findings(best, alternatives)),
        )
