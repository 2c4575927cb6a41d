"""Fits the formula's coefficients: robust least squares on log times, regularized toward a prior."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ....simulator.ops.cost.calibration import TASK_SCOPE, list_coefficient_scopes
from ....simulator.ops.cost.formula import Coefficients, NominalLoad, PipeTimes, compute_resource_times
from .autodiff import Traced
from .samples import Sample, build_pipe_samples, compute_sample_weights

Factors = dict[str, dict[str, float]]

COEFFICIENT_NAMES = Coefficients._fields
NOISE_DEVIATION = 0.15  # of a log time
# The losses are pseudo-Huber: they grow linearly beyond these thresholds, so outliers have little effect.
ERROR_THRESHOLD = 0.05
PRIOR_THRESHOLD = 2  # standard deviations
PRIOR_WEIGHT = 4
MAX_ITERATIONS, LOSS_TOLERANCE = 30, 5e-4
MAX_DENSE_SAMPLES = 400
MIN_DERIVATIVE = 0.02  # smaller ones are omitted from the Hessian to keep it sparse
MIN_LOG_FACTOR = 0.003  # a factor closer to 1 is not stored

# The standard deviation of the prior on the logarithm of each coefficient's factor, per scope.
PRIOR_DEVIATIONS = Coefficients(
    launch=0.05, wide=0.4, setup=0.5, fill=0.4, cube=0.25, feed=0.4, vector=0.35, drain=0.3, runs=0.6,
    ragged=0.4, tiny=0.6, load=0.45, store=0.55, memory=0.08, write=0.15, reload=1, link=0.3, read_odds=1,
    write_odds=1, weight_odds=1, eviction=1, capacity=0.2, sharpness=0.3, overlap=0.45, duplex=0.3,
    serial=0.5, cold_fill=0.7, pace=0.15, narrow=0.2, scale=0.1, turnaround=0.4,
    scalar=0.6, tile=0.6, unfold=0.5, burst=0.6, preload=0.5, transcendental=0.6,
    single_image=0.3, odd_blocks=0.3, int8=0.12,
)  # fmt: skip
# Multipliers of those deviations by scope type.
_SCOPE_MULTIPLIERS = {
    "all": 0.5, "style": 0.4, "kind": 1.0, "op": 0.9, "source": 0.2,
    "graph/all": 2.0, "graph/kind": 2.0, "graph/op": 0.3,
    "event/all": 3.0, "operator/all": 3.0, "core/all": 3.0,
    "operator/op": 0.7,  # sums of tasks, which are the only measurements of many ops
}  # fmt: skip
_OTHER_TIMING_MULTIPLIER = 3  # keeps sweeps and operator sums from distorting the fit of task times
# A kernel that is timed in isolation has another launch cost and L2 state, but the same pipelines.
_ISOLATED_TIMINGS, _PIPELINE_MULTIPLIER = ("event", "operator"), 0.4
_PIPELINE_COEFFICIENTS = {
    "cube", "feed", "vector", "drain", "load", "store", "memory", "reload", "overlap", "duplex", "serial",
    "pace", "scale",
}  # fmt: skip
# Only whole networks fit these. A kernel fit has a `vector` factor for each op instead of `transcendental`,
# and the kernel tables have too few of the convolutions that the others apply to.
_NETWORK_COEFFICIENTS = {"transcendental", "single_image", "odd_blocks", "int8"}
_BANDWIDTH_COEFFICIENTS = {"memory", "write", "turnaround"}  # a compiled graph has the same memory system
# Tiling and access patterns differ between kinds of ops, so their coefficients are not chip-wide.
_CHIP_WIDE = set(COEFFICIENT_NAMES) - {"cube", "feed", "pace", "scale", "runs", "ragged", "tiny"}
_FREE_COEFFICIENTS = {
    "all": _CHIP_WIDE,
    "style": _CHIP_WIDE,
    "kind": set(COEFFICIENT_NAMES) - {"scale"},
    "op": {"wide", "setup", "fill", "cube", "vector", "runs", "ragged", "tiny", "load", "store", "pace",
           "serial", "scale"},
    "source": {"wide", "setup", "fill", "read_odds", "write_odds", "pace"},
}  # fmt: skip


def _get_prior_deviations(scope: str) -> np.ndarray:
    """Return the prior's standard deviation for each coefficient in `scope`. It is 0 for a fixed one."""
    if scope == TASK_SCOPE:
        # Unlike those of a compiled graph, a framework's kernels support any shape and start cold.
        return np.array(PRIOR_DEVIATIONS) * [name in ("wide", "setup") for name in COEFFICIENT_NAMES]
    scope_type = scope.partition(":")[0]
    timing, _, level = scope_type.rpartition("/")
    free_names = COEFFICIENT_NAMES if timing and level != "op" else _FREE_COEFFICIENTS[level]
    scale = _SCOPE_MULTIPLIERS.get(scope_type) or _SCOPE_MULTIPLIERS[level] * _OTHER_TIMING_MULTIPLIER
    shared_names = (
        _PIPELINE_COEFFICIENTS
        if timing in _ISOLATED_TIMINGS
        else _BANDWIDTH_COEFFICIENTS
        if timing == "graph"
        else ()
    )
    multipliers = [_PIPELINE_MULTIPLIER if name in shared_names else 1 for name in COEFFICIENT_NAMES]
    is_free = [name in free_names and name not in _NETWORK_COEFFICIENTS for name in COEFFICIENT_NAMES]
    return scale * np.array(PRIOR_DEVIATIONS) * multipliers * is_free


class FitProblem:
    """The samples as arrays. With `has_source_scopes`, one scope absorbs the bias of each capture."""

    def __init__(self, samples: Sequence[Sample], has_source_scopes: bool = False) -> None:
        kernels = [
            (index, sample, kernel) for index, sample in enumerate(samples) for kernel in sample.kernels
        ]
        self.load = NominalLoad(*np.array([kernel.load for _, _, kernel in kernels]).T)
        self.measured_us = np.array([sample.measured_us for sample in samples])
        self.fixed_us = np.array([sample.fixed_us for sample in samples])
        pipes = np.array([-1 if sample.pipe is None else sample.pipe for _, sample, _ in kernels])
        self.is_duration, self.pipe_masks = (
            pipes < 0,
            {pipe: pipes == pipe for pipe in set(pipes.tolist()) - {-1}},
        )
        sample_indices = [index for index, _, _ in kernels]
        counts = [kernel.repeat_count for _, _, kernel in kernels]
        self.sums = sparse.csr_array((counts, (sample_indices, range(len(kernels)))), dtype=float)
        self.scopes: dict[str, int] = {}
        kernel_indices, scope_indices = [], []
        for index, (_, sample, kernel) in enumerate(kernels):
            is_capture = has_source_scopes and sample.group == sample.source
            nuisance_scopes = [f"source:{sample.source}"] if is_capture else []
            for scope in (*list_coefficient_scopes(kernel.work.op, sample.timing), *nuisance_scopes):
                kernel_indices.append(index)
                scope_indices.append(self.scopes.setdefault(scope, len(self.scopes)))
        self.membership = sparse.csr_array((np.ones(len(kernel_indices)), (kernel_indices, scope_indices)))
        # The (sample, scope) pairs, and the kernels that contribute to each pair's derivative.
        pairs = np.array(sample_indices)[kernel_indices] * len(self.scopes) + scope_indices
        unique_pairs, pair_indices = np.unique(pairs, return_inverse=True)
        self.pair_samples, self.pair_scopes = np.divmod(unique_pairs, len(self.scopes))
        self.pair_sums = sparse.csr_array(
            (np.array(counts, float)[kernel_indices], (pair_indices, kernel_indices))
        )

    def compute_log_factors(self, factors: Factors) -> np.ndarray:
        """Return the logarithms of `factors`, indexed by scope and coefficient."""
        return np.log(
            [[factors.get(scope, {}).get(name, 1) for name in COEFFICIENT_NAMES] for scope in self.scopes]
        )

    def compute_coefficients(self, log_factors: np.ndarray) -> np.ndarray:
        """Return the coefficients, indexed by coefficient and kernel."""
        return np.ascontiguousarray((np.exp(self.membership @ log_factors) * Coefficients()).T)

    def _select_measured_times(self, durations: Any, pipes: PipeTimes) -> Any:
        """Return, for each kernel, the time that its sample measures."""
        return sum(
            (pipes[pipe] * mask for pipe, mask in self.pipe_masks.items()), durations * self.is_duration
        )

    def predict_times_us(self, log_factors: np.ndarray) -> np.ndarray:
        times = compute_resource_times(self.load, Coefficients(*self.compute_coefficients(log_factors)))
        durations = times.launch + np.maximum(times.core, self.load.floor)
        return self.sums @ self._select_measured_times(durations, times.pipes) + self.fixed_us

    def compute_derivatives(self, log_factors: np.ndarray) -> np.ndarray:
        """Return the derivatives of the samples' times, indexed by (sample, scope) pair and coefficient."""
        tape: list[Traced] = []
        coefficients = Coefficients(
            *(Traced(values, tape) for values in self.compute_coefficients(log_factors))
        )
        times = compute_resource_times(self.load, coefficients)
        durations = times.launch + times.core * (times.core.value > self.load.floor)
        self._select_measured_times(durations, times.pipes).propagate_gradients()
        return self.pair_sums @ np.array([traced.gradient * traced.value for traced in coefficients]).T


def _create_solver(
    jacobian: sparse.csr_array, sample_count: int
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return a function that solves (J^T J + diag(diagonal)) x = gradient, where J is `jacobian`."""
    if sample_count > MAX_DENSE_SAMPLES:
        hessian = jacobian.T @ jacobian

        def compute_sparse_step(diagonal: np.ndarray, gradient: np.ndarray) -> np.ndarray:
            system = sparse.csc_array(hessian + sparse.diags_array(diagonal))
            # The system is positive definite, so pivoting would only add fill-in.
            return splu(system, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve(gradient)

        return compute_sparse_step
    dense = jacobian.toarray()

    def compute_dense_step(diagonal: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Use the Woodbury identity, because the samples are fewer than the coefficients."""
        scaled = dense / diagonal
        inner = np.linalg.solve(scaled @ dense.T + np.eye(len(dense)), scaled @ gradient)
        return gradient / diagonal - inner @ scaled

    return compute_dense_step


def fit_factors(samples: list[Sample], prior: Factors, prior_scale: float = 1) -> Factors:
    """Fit by Levenberg-Marquardt. Scopes without samples keep their factors from `prior`.

    `prior_scale` multiplies the standard deviations of the prior.
    """
    samples = [*samples, *build_pipe_samples(samples)]
    problem = FitProblem(samples, has_source_scopes=True)
    weights = np.array(compute_sample_weights(samples)) / NOISE_DEVIATION**2
    prior_logs = problem.compute_log_factors(prior)
    deviations = prior_scale * np.array([_get_prior_deviations(scope) for scope in problem.scopes]).T.ravel()
    free_indices = np.flatnonzero(deviations)

    def compute_logs(offsets: np.ndarray) -> np.ndarray:
        """`offsets` are in standard deviations of the prior."""
        change = np.zeros(deviations.size)
        change[free_indices] = offsets * deviations[free_indices]
        return prior_logs + change.reshape(len(COEFFICIENT_NAMES), -1).T

    def evaluate_loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.log(problem.predict_times_us(compute_logs(offsets)) / problem.measured_us)
        data_loss = NOISE_DEVIATION * weights @ np.hypot(errors, ERROR_THRESHOLD)
        return float(
            data_loss + PRIOR_WEIGHT * (np.hypot(offsets, PRIOR_THRESHOLD) - PRIOR_THRESHOLD).sum()
        ), errors

    offsets, damping = np.zeros(free_indices.size), 10.0
    loss, errors = evaluate_loss(offsets)
    columns = np.full(deviations.size, -1)
    columns[free_indices] = range(free_indices.size)
    columns = columns.reshape(len(COEFFICIENT_NAMES), -1).T[problem.pair_scopes]
    pairs, coefficient_indices = np.nonzero(columns >= 0)
    rows, columns = problem.pair_samples[pairs], columns[pairs, coefficient_indices]
    for _ in range(MAX_ITERATIONS):
        sqrt_weights = np.sqrt(weights * NOISE_DEVIATION / np.hypot(errors, ERROR_THRESHOLD))
        row_scales = sqrt_weights / (problem.measured_us * np.exp(errors))
        derivatives = (
            problem.compute_derivatives(compute_logs(offsets))[pairs, coefficient_indices]
            * row_scales[rows]
            * deviations[free_indices][columns]
        )
        is_significant = np.abs(derivatives) > MIN_DERIVATIVE
        jacobian = sparse.csr_array(
            (derivatives[is_significant], (rows[is_significant], columns[is_significant])),
            (len(samples), free_indices.size),
        )
        prior_weights, previous_loss = PRIOR_WEIGHT / np.hypot(offsets, PRIOR_THRESHOLD), loss
        solve = _create_solver(jacobian, len(samples))
        gradient = (
            np.bincount(columns, derivatives * (sqrt_weights * errors)[rows], free_indices.size)
            + prior_weights * offsets
        )
        while damping < 1e6:
            trial = offsets - solve(prior_weights + damping, gradient)
            trial_loss, trial_errors = evaluate_loss(trial)
            if trial_loss < loss:
                offsets, loss, errors, damping = trial, trial_loss, trial_errors, damping / 3
                break
            damping = damping * 5 + 1
        if previous_loss - loss < LOSS_TOLERANCE * loss:
            break
    fitted = {
        scope: {
            name: float(f"{np.exp(log):.4g}")
            for name, log in zip(COEFFICIENT_NAMES, log_factors, strict=True)
            if abs(log) > MIN_LOG_FACTOR
        }
        for scope, log_factors in zip(problem.scopes, compute_logs(offsets), strict=True)
        if not scope.startswith("source:")
    }
    return {scope: factors for scope, factors in sorted((prior | fitted).items()) if factors}


def predict_formula_us(samples: Sequence[Sample], factors: Factors) -> np.ndarray:
    problem = FitProblem(samples)
    return problem.predict_times_us(problem.compute_log_factors(factors))
