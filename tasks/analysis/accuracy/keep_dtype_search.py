"""Searches for a small set of layers whose original dtypes make every sample pass."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...execution.candidates import ProgressCallback
from .analyzer import AccuracyAnalyzer, Evaluation
from .layers import LayerGraph

_TARGET_DISTANCE = 0.02  # a shorter list must keep a margin to the limit


class KeepDtypeResult(NamedTuple):
    path: Path
    lines: list[str]
    evaluation: Evaluation  # measured with this file
    fallback_nodes: list[str]  # the nodes that the file moves to the AI CPU
    rerun_count: int


class _Candidate(NamedTuple):
    layers: set[str]
    evaluation: Evaluation


def _generate_halvings(graph: LayerGraph, layers: set[str]) -> Iterator[set[str]]:
    """Yield ever shorter runs of `layers`, which the caller may reduce between iterations."""
    size = 2 * len(layers)
    while size > 1:
        ordered = [layer for layer in graph.steps if layer in layers]
        size = min(size + 1, 2 * len(ordered) + 1) // 2
        yield from (set(ordered[start : start + size]) for start in range(0, len(ordered), size or 1))


def _generate_removal_groups(graph: LayerGraph, layers: set[str], max_op_types: int) -> Iterator[set[str]]:
    """Yield whole op types first, since they repeat in deep models, and then runs of layers."""
    layers_by_op = defaultdict(set)
    for layer, step in graph.steps.items():
        if layer in layers:
            layers_by_op[step.op].add(layer)
    groups = (group for group in layers_by_op.values() if len(group) > 2)
    yield from sorted(groups, key=len, reverse=True)[:max_op_types]
    yield from _generate_halvings(graph, layers)


class KeepDtypeSearch:
    def __init__(
        self,
        analyzer: AccuracyAnalyzer,
        baseline: Evaluation,
        max_trials: int,
        on_progress: ProgressCallback | None,
    ) -> None:
        """`baseline` is the failed evaluation of the user's own options."""
        self._analyzer, self._graph, self._baseline = analyzer, analyzer.graph, baseline
        self._suspects = self._graph.find_reachable(analyzer.out_of_range_layers, 1, self._graph.successors)
        self._rerun_count, self._max_trials, self._on_progress = 0, max_trials, on_progress

    def _evaluate_layers(self, layers: set[str], compare_layers: bool = False) -> _Candidate:
        if self._on_progress:
            self._on_progress(self._rerun_count, max(self._rerun_count, self._max_trials) + 1)
        self._rerun_count += 1
        path, _ = self._analyzer.write_keep_dtype_file(layers)
        return _Candidate(layers, self._analyzer.evaluate_keep_dtype(path, compare_layers))

    def _list_fallback_nodes(self, candidate: _Candidate) -> list[str]:
        baseline_nodes = set(self._baseline.aicpu_nodes)
        return [name for name in candidate.evaluation.aicpu_nodes if name not in baseline_nodes]

    def _get_fallback_layers(self, candidate: _Candidate) -> set[str]:
        return self._graph.get_layers(self._list_fallback_nodes(candidate))

    def _expand_keep_set(self, allowed: set[str]) -> _Candidate:
        """Add the out-of-range layers and their consumers, then neighbors of the first failed layer."""
        graph, candidate, radius = self._graph, _Candidate(set(), self._baseline), 1
        while not candidate.evaluation.passed and (remaining := allowed - candidate.layers):
            additions = (self._suspects | candidate.evaluation.flagged_layers) & remaining
            first_failed = candidate.evaluation.first_failed_layer
            while not additions and first_failed and radius < 2 * len(graph.steps):
                neighbors = graph.find_reachable({first_failed}, radius, graph.predecessors, graph.successors)
                additions, radius = neighbors & remaining, 2 * radius
            candidate = self._evaluate_layers(
                candidate.layers | (additions or remaining), compare_layers=True
            )
        return candidate

    def _eliminate_fallbacks(self, candidate: _Candidate) -> _Candidate:
        """Return a passing candidate that moves no node to the AI CPU, or else `candidate`."""
        if not self._list_fallback_nodes(candidate):
            return candidate
        reduced = self._evaluate_layers(candidate.layers - self._get_fallback_layers(candidate))
        if reduced.evaluation.passed and not self._list_fallback_nodes(reduced):
            return reduced
        all_layers = set(self._graph.steps)
        allowed = all_layers - self._get_fallback_layers(self._evaluate_layers(all_layers))
        expanded = self._expand_keep_set(allowed)
        return (
            expanded if expanded.evaluation.passed and not self._list_fallback_nodes(expanded) else candidate
        )

    def _find_required_layers(self) -> set[str]:
        """Return the layers that would get a range warning if they were not kept, so no trial is needed.

        They round a tensor that float16 cannot hold. In a mixed mode, a dtype also depends on the inputs.
        """
        if self._analyzer.job.precision_mode_v2.startswith("mixed"):
            return set()
        narrowed = {layer.key.node for layer in self._baseline.layers if layer.dtype == "float16"}
        return self._suspects & narrowed

    def _minimize_keep_set(self, candidate: _Candidate) -> _Candidate:
        """Remove layers while all samples pass: first those on the AI CPU, with up to half of the trials."""
        initial, layers, tried = candidate.evaluation, set(candidate.layers), {frozenset()}
        max_distance = max(2 * initial.worst_sample.get_severity()[1], _TARGET_DISTANCE)
        fallback_layers = self._get_fallback_layers(candidate) & layers
        max_trials, required = self._max_trials, self._find_required_layers() - initial.flagged_layers
        optional_layers = layers - (required - fallback_layers)
        phases = (
            (_generate_halvings(self._graph, fallback_layers), max_trials // 2),
            (_generate_removal_groups(self._graph, optional_layers, max_trials // 3), max_trials),
        )
        for groups, trial_limit in phases:
            for group in groups:
                if len(tried) > trial_limit:
                    break
                if (remaining := frozenset(layers - group)) in tried or remaining == layers:
                    continue
                tried.add(remaining)
                trial = self._evaluate_layers(set(remaining))
                distance = trial.evaluation.worst_sample.get_severity()[1]
                has_margin = (
                    distance <= max_distance and trial.evaluation.flagged_layers <= initial.flagged_layers
                )
                before, after = (set(self._list_fallback_nodes(entry)) for entry in (candidate, trial))
                if trial.evaluation.passed and (after < before or (after == before and has_margin)):
                    candidate = trial
                    layers -= group
                    fallback_layers -= group
                    optional_layers -= group
        return candidate

    def find_keep_dtype(self) -> KeepDtypeResult | None:
        """Return None if a sample fails even when every node keeps its dtype."""
        candidate = self._expand_keep_set(set(self._graph.steps))
        if not candidate.evaluation.passed:
            return None
        candidate = self._minimize_keep_set(self._eliminate_fallbacks(candidate))
        path, lines = self._analyzer.write_keep_dtype_file(candidate.layers)
        fallback_nodes = self._list_fallback_nodes(candidate)
        return KeepDtypeResult(path, lines, candidate.evaluation, fallback_nodes, self._rerun_count)
