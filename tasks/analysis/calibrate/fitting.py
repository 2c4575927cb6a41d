"""Fits samples with cross-validation: each is also predicted by a fit that excludes its group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ....data.chips.fit import Fit, Trees
from ....simulator.ops.cost.correction import Correction, build_feature_matrix
from .coefficients import Factors, fit_factors, predict_formula_us
from .intervals import compute_intervals
from .samples import Sample
from .trees import fit_trees

MAX_ROWS_PER_OP = 400  # for the formula, which has few coefficients; the trees use all rows
MIN_ROWS_FOR_OP_TREES = 700  # ops with fewer rows share the trees of their kind
MIN_ROWS_FOR_TREES = 100
STRENGTHS = (0.5, 1.0)  # candidate multipliers of the trees' corrections


class FitResult(NamedTuple):
    fit: Fit
    samples: list[Sample]
    held_out_us: np.ndarray  # by sample, from a fit without its group


def _group_indices(keys: Iterable[str]) -> dict[str, np.ndarray]:
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return {key: np.array(indices[key]) for key in sorted(indices) if key}


def _assign_folds(samples: list[Sample]) -> np.ndarray:
    """Return each sample's fold. A fold has at most one capture and one shape group."""
    group_types = [sample.group == sample.source for sample in samples]
    groups = defaultdict(set)
    for group_type, sample in zip(group_types, samples, strict=True):
        groups[group_type].add(sample.group)
    folds = {
        (group_type, group): index
        for group_type in groups
        for index, group in enumerate(sorted(groups[group_type]))
    }
    return np.array(
        [folds[group_type, sample.group] for group_type, sample in zip(group_types, samples, strict=True)]
    )


def _limit_rows_per_op(samples: list[Sample]) -> list[Sample]:
    ops = _group_indices(f"{sample.source}/{sample.kernels[0].work.op.name}" for sample in samples)
    return [samples[index] for rows in ops.values() for index in rows[:: -(-len(rows) // MAX_ROWS_PER_OP)]]


def _select_tree_scopes(samples: list[Sample]) -> dict[str, np.ndarray]:
    ops = [
        None if sample.timing == "graph" else (sample.timing, sample.kernels[0].work.op) for sample in samples
    ]
    by_op = _group_indices(f"{op[0]}/op:{op[1].name}" if op else "" for op in ops)
    scopes = {scope: rows for scope, rows in by_op.items() if len(rows) >= MIN_ROWS_FOR_OP_TREES}
    by_kind = _group_indices(
        f"{op[0]}/kind:{op[1].kind}" if op and f"{op[0]}/op:{op[1].name}" not in scopes else "" for op in ops
    )
    return scopes | {scope: rows for scope, rows in by_kind.items() if len(rows) >= MIN_ROWS_FOR_TREES}


def _compute_size_ranges(samples: list[Sample]) -> dict[str, tuple[float, float]]:
    byte_counts = defaultdict(list)
    for sample in samples:
        for work, _, _ in sample.kernels:
            for scope in (f"kind:{work.op.kind}", f"{sample.timing}/kind:{work.op.kind}"):
                byte_counts[scope].append(work.read + work.written)
    return {scope: (round(min(sizes)), round(max(sizes))) for scope, sizes in sorted(byte_counts.items())}


def fit_without_validation(samples: list[Sample], prior: Factors) -> Fit:
    """Return the factors and the coverage of `samples`, without trees or intervals."""
    return Fit(
        chips={
            timing: sorted({samples[index].chip for index in rows})
            for timing, rows in _group_indices(sample.timing for sample in samples).items()
        },
        sources=sorted({sample.source for sample in samples}),
        factors=fit_factors(_limit_rows_per_op(samples), prior),
        sizes=_compute_size_ranges(samples),
    )


def fit_samples(samples: list[Sample], prior: Factors) -> FitResult:
    """Fit the kernel `samples`, starting from `prior`."""
    if len({sample.group for sample in samples}) == 1:
        samples = [sample._replace(group=sample.shape_group) for sample in samples]
    measured, folds = np.array([sample.measured_us for sample in samples]), _assign_folds(samples)
    scopes = _select_tree_scopes(samples)
    features = build_feature_matrix([sample.kernels[0].work for sample in samples])
    floors = np.array([sample.kernels[0].load.floor for sample in samples])
    held_out_us, tree_factors = np.zeros(len(samples)), np.ones(len(samples))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        held_out_groups = {samples[index].group for index in np.flatnonzero(is_held_out)}
        training_samples = [sample for sample in samples if sample.group not in held_out_groups]
        factors = fit_factors(_limit_rows_per_op(training_samples), prior) if training_samples else prior
        predicted = predict_formula_us(samples, factors)
        held_out_us[is_held_out] = predicted[is_held_out]
        for rows in scopes.values():
            train, test = rows[~is_held_out[rows]], rows[is_held_out[rows]]
            if train.size and test.size:
                trees = fit_trees(features[train], np.log(measured[train] / predicted[train]))
                tree_factors[test] = Correction(trees).compute_factors(features[test])
    fit = fit_without_validation(samples, prior)
    errors = np.log(measured / predict_formula_us(samples, fit.factors))
    corrections: dict[str, Trees] = {}
    for scope, rows in scopes.items():
        corrected_us = {
            strength: np.maximum(floors[rows], held_out_us[rows] * tree_factors[rows] ** strength)
            for strength in (0, *STRENGTHS)
        }
        mean_errors = {
            strength: np.abs(np.log(times_us / measured[rows])).mean()
            for strength, times_us in corrected_us.items()
        }
        strength = min(STRENGTHS, key=mean_errors.__getitem__)
        if mean_errors[strength] <= mean_errors[0]:
            corrections[scope] = fit_trees(features[rows], errors[rows], strength)
            held_out_us[rows] = corrected_us[strength]
    update = {"corrections": corrections, "spreads": compute_intervals(samples, held_out_us)}
    return FitResult(fit.model_copy(update=update), samples, held_out_us)
