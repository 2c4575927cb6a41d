"""Runs the search for one job, and selects what the result lists."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ....data.errors import ErrorCode, InvalidInputError
from ....data.limits import MAX_TUNED_SELECTIONS
from ....data.options.declared_inputs import DeclaredInput
from ....data.options.job import Job
from ....data.options.tune import TuneJob
from ....data.storage.store import Store
from ....data.tables.source import SourceGraph
from .accuracy import NO_INPUT, AccuracyChecker
from .results import AccuracyCheck
from .search import MAX_ENUMERATED_SELECTIONS, Score, count_selections, find_best_selection
from .settings import Dimension, Selection, Setting, add_settings, apply_selection, remove_dimension
from .shapes import fit_shapes_to_input, resolve_shapes
from .space import create_chip_setting, create_keep_dtype_setting, list_settings
from .traffic import Traffic
from .trials import JobRunner, TrialEvaluator

MAX_LISTED_CANDIDATES = 5
"""The best drop-in candidate, the best of each chip and the baseline are listed in addition."""


class SearchOutcome(NamedTuple):
    best: Selection  # the nearest miss, if there is no candidate
    candidates: list[Selection]
    extensions: list[Selection]  # of `best`, each with a setting that is not directly applicable
    is_exhaustive: bool


def _get_chip_settings(selection: Selection) -> Selection:
    return tuple(setting for setting in selection if setting.dimension is Dimension.CHIP)


class Tuner:
    def __init__(
        self, options: TuneJob, job: Job, inputs: list[DeclaredInput], runner: JobRunner, directory: Path
    ) -> None:
        """Evaluate the baseline. `inputs` are those that the model declares; `directory` is temporary."""
        self.options, self.notes, self._start, self._batch_settings = options, [], (), []
        # The limit is applied to the figures, so that a plan which exceeds it still has a latency.
        job = job.model_copy(update={"max_memory": None})
        traffic = Traffic(job, inputs) if job.real_shapes else None
        if traffic:
            job = traffic.baseline_job
            accuracy_job = fit_shapes_to_input(traffic.dynamic_job, inputs) if job.input else None
        else:
            job, self._batch_settings, accuracy_job, note = resolve_shapes(options, job, inputs)
            self.notes = [note] if note else []
        has_input = bool(job.input or job.pure_data_type)
        timing_job = job.model_copy(update={"input": None, "pure_data_type": None})
        self.evaluator = TrialEvaluator(options, timing_job, runner, directory)
        if has_input and not traffic and self._depends_on_input():
            self.evaluator, self._batch_settings = TrialEvaluator(options, job, runner, directory), []
        self._checker = AccuracyChecker(accuracy_job or job, runner, directory) if has_input else None
        if job.pure_data_type:
            self.notes.append("The accuracy was checked on generated data, which may hide an overflow.")
        if traffic:
            self._add_gears(traffic, runner)

    def _depends_on_input(self) -> bool:
        """Return whether the latency depends on the input's shapes or values."""
        baseline = self.evaluator.baseline
        return baseline.result.executor == "dynamic" or len(baseline.tables.read_rows(SourceGraph)) > 1

    def _add_gears(self, traffic: Traffic, runner: JobRunner) -> None:
        setting, note = traffic.choose_gears(self.options.gear_count, self.options.exhaustive, runner)
        self.notes.append(note)
        if setting:
            scores = self.score_selections([(), (setting,)])
            # Gears do not save memory, but the user asked for them.
            is_requested = self.options.objective == "memory" and not scores[setting,].is_invalid
            self._start = (setting,) if is_requested or scores[setting,] < scores[()] else ()

    def get_accuracy(self, selection: Selection) -> AccuracyCheck | None:
        """Return None if there is an input, but `selection` has not been checked."""
        return self._checker.get_check(selection) if self._checker else NO_INPUT

    def get_score(self, selection: Selection) -> Score:
        score, accuracy = self.evaluator.get_score(selection), self.get_accuracy(selection)
        return score._replace(is_invalid=True) if accuracy and accuracy.status == "failed" else score

    def score_selections(self, selections: Iterable[Selection]) -> dict[Selection, Score]:
        self.evaluator.evaluate_selections(selections := list(selections))
        return {selection: self.get_score(selection) for selection in selections}

    def _check_accuracy(self, selections: list[Selection]) -> bool:
        """Check the selections that were not checked yet, and return whether there were any."""
        pending = [selection for selection in selections if not self.get_accuracy(selection)]
        if self._checker and pending:
            self._checker.check_selections(pending)
        return bool(pending)

    def _list_settings(self, store: Store) -> list[Setting]:
        evaluator, checker = self.evaluator, self._checker
        job = apply_selection(evaluator.job, self._start, evaluator.config_directory)
        run = evaluator.trials[self._start].run or evaluator.baseline
        sample = checker.load_first_sample() if checker else {}
        settings = [*self._batch_settings, *list_settings(self.options, job, run, sample)]
        self._check_accuracy([()])
        accuracy = self.get_accuracy(())
        needs_list = accuracy and accuracy.status == "failed" and not job.keep_dtype
        if checker and needs_list and (text := checker.find_keep_dtype_list(store)):
            settings.append(create_keep_dtype_setting(text))
        return settings

    def _select_candidates(self) -> list[Selection]:
        """Return the best feasible selections in which every setting contributes to the gain."""
        scores = {selection: self.get_score(selection) for selection in self.evaluator.trials}
        ranked = sorted((entry for entry in scores if scores[entry].is_feasible), key=scores.__getitem__)
        useful: list[Selection] = []
        for selection in ranked:
            is_redundant = any(
                set(better) < set(selection)
                and _get_chip_settings(better) == _get_chip_settings(selection)
                and (set(self._start) <= set(better) or not set(self._start) <= set(selection))
                for better in useful
            )
            if not is_redundant:
                useful.append(selection)
        drop_ins = [entry for entry in useful if not any(setting.changes for setting in entry)]
        best_by_chip = {_get_chip_settings(entry): entry for entry in reversed(useful)}
        listed = {*useful[:MAX_LISTED_CANDIDATES], *drop_ins[:1], *best_by_chip.values(), self._start, ()}
        return [selection for selection in useful if selection in listed]

    def _extend_selection(self, best: Selection, settings: list[Setting]) -> list[Selection]:
        """Return `best` with each setting that is not directly applicable, if that improves it."""
        small_channel = [setting for setting in settings if setting.dimension is Dimension.SMALL_CHANNEL]
        variants = {}
        for setting in (setting for setting in settings if not setting.is_directly_applicable):
            variants[setting] = [extended := add_settings(best, setting)]
            if setting.dimension is Dimension.INPUT:  # AIPP changes the effect of the small-channel mode
                without_mode = remove_dimension(extended, Dimension.SMALL_CHANNEL)
                variants[setting] = [without_mode, add_settings(extended, *small_channel)]
        scores = self.score_selections(selection for group in variants.values() for selection in group)
        extensions = [min(group, key=scores.__getitem__) for group in variants.values()]

        def is_improvement(selection: Selection) -> bool:
            score = self.get_score(selection)
            return score.is_feasible and score[:3] < self.get_score(best)[:3]

        self._check_accuracy(list(filter(is_improvement, extensions)))
        return sorted(filter(is_improvement, extensions), key=self.get_score)

    def find_candidates(self, store: Store) -> SearchOutcome:
        all_settings = self._list_settings(store)
        settings = [setting for setting in all_settings if setting.is_directly_applicable]
        chips = map(create_chip_setting, self.options.chip_names[1:])
        starts = [self._start, *(add_settings(self._start, chip) for chip in chips)]
        selection_count, is_exhaustive = count_selections(settings), self.options.exhaustive
        if is_exhaustive and selection_count * len(starts) > MAX_TUNED_SELECTIONS:
            raise InvalidInputError(
                ErrorCode.TOO_LARGE,
                f"--exhaustive would evaluate {selection_count * len(starts):,} combinations, and the "
                f"limit is {MAX_TUNED_SELECTIONS:,}. Remove it, or fix some settings with their flags.",
            )
        drop_in_settings = [setting for setting in settings if not setting.changes]
        # Accuracy is expensive, so only the winners are checked. If one fails, the search continues.
        while True:
            for start in starts:
                find_best_selection(start, settings, self.score_selections, is_exhaustive)
            find_best_selection((), drop_in_settings, self.score_selections, is_exhaustive)
            candidates = self._select_candidates()
            compiled = [selection for selection, trial in self.evaluator.trials.items() if trial.run]
            best = min(compiled, key=self.get_score)
            if not self._check_accuracy([best, *candidates]):
                break
        batch_trials = [self.evaluator.trials[setting,] for setting in self._batch_settings]
        if batch_trials and all(trial.error for trial in batch_trials):
            self.notes.append(f"No other batch size works. {batch_trials[0].error}")
        is_exhaustive |= selection_count <= MAX_ENUMERATED_SELECTIONS
        return SearchOutcome(best, candidates, self._extend_selection(best, all_settings), is_exhaustive)
