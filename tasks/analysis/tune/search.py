"""The search for the best selection of settings. It knows the selections only by their scores."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, product
from math import prod
from operator import attrgetter
from typing import NamedTuple

from .settings import Selection, Setting, add_settings, remove_dimension

MAX_ENUMERATED_SELECTIONS = 16
"""A space up to this size is always enumerated."""
MAX_COST_RATIO = 1.15
"""A setting that alone raises the cost by more than this factor is not combined with others."""


class Score(NamedTuple):
    """Lower is better."""

    is_invalid: bool  # it does not compile, or fails verification or the accuracy check
    excess: float  # over the limits on latency and memory, as a sum of fractions
    cost: float  # of the objective
    setting_count: int

    @property
    def is_feasible(self) -> bool:
        return not self.is_invalid and not self.excess


type Scorer = Callable[[Iterable[Selection]], dict[Selection, Score]]
"""Evaluates selections in parallel. A repeated selection is not evaluated again."""


def _group_by_dimension(settings: Iterable[Setting]) -> list[list[Setting]]:
    get_dimension = attrgetter("dimension")
    return [list(group) for _, group in groupby(sorted(settings, key=get_dimension), get_dimension)]


def count_selections(settings: Sequence[Setting]) -> int:
    return prod(len(group) + 1 for group in _group_by_dimension(settings))


def list_selections(start: Selection, settings: Sequence[Setting]) -> list[Selection]:
    choices = ([None, *group] for group in _group_by_dimension(settings))
    return [add_settings(start, *filter(None, chosen)) for chosen in product(*choices)]


def _list_neighbors(selection: Selection, settings: Sequence[Setting]) -> list[Selection]:
    return [
        remove_dimension(selection, setting.dimension)
        if setting in selection
        else add_settings(selection, setting)
        for setting in settings
    ]


def _is_promising(score: Score, start_score: Score) -> bool:
    if start_score.is_invalid or score.excess < start_score.excess:
        return True
    return not score.is_invalid and score.cost <= MAX_COST_RATIO * start_score.cost


def search_locally(start: Selection, settings: Sequence[Setting], score_selections: Scorer) -> Selection:
    """Return a selection that no change of one promising setting improves.

    1. Add each setting alone to `start`, and discard those that fail or are much worse.
    2. Combine the best setting of each dimension, including those that have no effect alone.
    3. Move to the best neighbor of the best selection until none is better.
    """
    scores = score_selections([start, *_list_neighbors(start, settings)])
    single_scores = {setting: scores[add_settings(start, setting)] for setting in settings}
    promising = [setting for setting in settings if _is_promising(single_scores[setting], scores[start])]
    harmless = [
        setting for setting in promising if single_scores[setting]._replace(setting_count=0) <= scores[start]
    ]
    combined = [min(group, key=single_scores.__getitem__) for group in _group_by_dimension(harmless)]
    pending = [add_settings(start, *combined)]
    while True:
        scores |= score_selections(pending)
        best = min(scores, key=scores.__getitem__)
        if not (pending := [entry for entry in _list_neighbors(best, promising) if entry not in scores]):
            return best


def find_best_selection(
    start: Selection, settings: Sequence[Setting], score_selections: Scorer, is_exhaustive: bool
) -> Selection:
    if not is_exhaustive and count_selections(settings) > MAX_ENUMERATED_SELECTIONS:
        return search_locally(start, settings, score_selections)
    scores = score_selections(list_selections(start, settings))
    return min(scores, key=scores.__getitem__)
