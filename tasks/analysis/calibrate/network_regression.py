"""Robust Gaussian process regression of log latencies on the factors of a `NetworkProblem`, by Gauss-Newton.

The networks are few and each depends on most factors, so all linear algebra is on matrices of samples.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from .coefficients import COEFFICIENT_NAMES, PRIOR_DEVIATIONS
from .network_problem import NetworkProblem, Term
from .network_samples import NetworkSample
from .network_table import HOST_TIME

Widths = Mapping[str, float]
"""By group of factors: the multiplier of the coefficients' prior deviations. 0 removes the group."""

ACCESS_GROUP = "series/access"
NEUTRAL_WIDTHS: Widths = dict.fromkeys(
    ("series/all", "series/kind", ACCESS_GROUP, "series/op", "family/all", "family/kind"), 1.0
)
CANDIDATE_WIDTHS = (0.0, 0.3, 1.0, 2.0)
# These depend on a kind's access pattern more than on the chip, so their factors by kind are one group.
_ACCESS_COEFFICIENTS = ("runs", "ragged", "tiny", "reload")
# Kernel sweeps fix the cube and memory rates of these families, so their few networks fit only the others.
_SWEPT_FAMILIES = ("A2", "910")
_UNSWEPT_COEFFICIENTS = (
    "wide", "setup", "fill", "cold_fill", "scalar", "vector", "transcendental", "runs", "ragged", "tiny",
)  # fmt: skip
# Deviations of a log latency that no plan explains: the compiler version, tuning and graph edits.
FAMILY_DEVIATION, NETWORK_DEVIATION, ROW_DEVIATION = 0.03, 0.1, 0.12
OWN_NOISE_SCALE = 0.25  # unlike published latencies, those of one user share a card and a compiler version
SLOPE_DEVIATION, SLOPE_ORIGIN = 0.02, 8  # of one network, for each doubling of the batch from this size
# Multipliers of the deviations for an approximate graph, or a host time, which may include copies.
UNCERTAIN_NETWORK_MULTIPLIER, UNCERTAIN_ROW_MULTIPLIER = 10, 4
# The losses of networks and rows grow linearly beyond these thresholds, in deviations.
NETWORK_THRESHOLD, ROW_THRESHOLD = 0.3, 0.5
MAX_VARIANCE_MULTIPLIER = 30
ITERATION_COUNT, STEP_LENGTH = 9, 0.6
MAX_STEP = 2  # in deviations of the prior
MIN_DERIVATIVE = 1e-3  # of a log latency, per deviation; a factor with less effect is not fitted


class Solution(NamedTuple):
    term_logs: np.ndarray  # the logarithms of the factors, by term and coefficient
    # The problem, linearized there: targets = jacobian @ term_logs + noise, for the training samples.
    jacobian: np.ndarray
    targets: np.ndarray
    noise_covariance: np.ndarray


def _compare_pairs(keys: Sequence[object]) -> np.ndarray:
    indices: dict[object, int] = {}
    codes = np.array([indices.setdefault(key, len(indices)) for key in keys])
    return codes[:, None] == codes


def _find_group(term: Term, coefficient: str, is_own_card: bool) -> str:
    """Return the group of the factor of `term` on `coefficient`, or "" if it is not fitted."""
    if not is_own_card and term.owner in _SWEPT_FAMILIES and coefficient not in _UNSWEPT_COEFFICIENTS:
        return ""
    return ACCESS_GROUP if term.level == "series/kind" and coefficient in _ACCESS_COEFFICIENTS else term.level


class NetworkRegression:
    def __init__(self, samples: Sequence[NetworkSample], is_own_card: bool) -> None:
        """`is_own_card` is True for a user's measurements, and False for published ones."""
        self._noise_scale = OWN_NOISE_SCALE if is_own_card else 1
        self.problem = NetworkProblem([sample.problem_entry for sample in samples])
        rows = [sample.row for sample in samples]
        self._measured_logs = np.log([row.measured_us for row in rows])
        self._same_network = _compare_pairs(
            [(row.model, row.chip, row.source, row.metric, row.is_exact) for row in rows]
        )
        is_uncertain = np.array([not row.is_exact or row.metric == HOST_TIME for row in rows])
        self._network_deviations = NETWORK_DEVIATION * np.where(is_uncertain, UNCERTAIN_NETWORK_MULTIPLIER, 1)
        self._row_deviations = ROW_DEVIATION * np.where(is_uncertain, UNCERTAIN_ROW_MULTIPLIER, 1)
        slopes = SLOPE_DEVIATION * np.log2([row.batch / SLOPE_ORIGIN for row in rows])
        self._shared_covariance = self._same_network * np.outer(slopes, slopes)
        self._shared_covariance += FAMILY_DEVIATION**2 * _compare_pairs([row.family for row in rows])
        self._groups = np.array(
            [
                [_find_group(term, name, is_own_card) for name in COEFFICIENT_NAMES]
                for term in self.problem.terms
            ]
        )

    def compute_deviations(self, widths: Widths) -> np.ndarray:
        """Return the prior's deviations, by flat index of `Solution.term_logs`."""
        multipliers = sum((self._groups == group) * width for group, width in widths.items())
        return (multipliers * np.array(PRIOR_DEVIATIONS)).ravel()

    def fit_terms(self, base_logs: np.ndarray, training: np.ndarray, widths: Widths) -> Solution:
        """Fit the samples with the indices `training`. Their variances are reweighted in each iteration."""
        pairs, deviations = np.ix_(training, training), self.compute_deviations(widths)
        same_network, network_deviations = self._same_network[pairs], self._network_deviations[training]
        row_deviations = self._row_deviations[training]
        network_multipliers, row_multipliers = np.ones((2, len(training)))
        offsets = np.zeros(deviations.size)  # in deviations of the prior
        solution = None
        for _ in range(ITERATION_COUNT):
            term_logs = offsets * deviations
            logs, jacobian = self.problem.compute_jacobian(base_logs, term_logs.reshape(self._groups.shape))
            jacobian = jacobian[training]
            targets = (self._measured_logs - logs)[training] + jacobian @ term_logs
            is_free = np.abs(jacobian).max(0) * deviations > MIN_DERIVATIVE
            design = jacobian[:, is_free] * deviations[is_free]
            noise = self._shared_covariance[pairs] + np.diag(row_deviations**2 * row_multipliers)
            noise += same_network * network_deviations**2 * network_multipliers
            noise *= self._noise_scale**2
            weights = cho_solve(cho_factor(design @ design.T + noise), targets)
            row_effects = self._noise_scale * weights * row_deviations * row_multipliers
            network_effects = (
                self._noise_scale * (same_network @ weights) * network_deviations * network_multipliers
            )
            row_multipliers = np.hypot(1, row_effects / ROW_THRESHOLD).clip(max=MAX_VARIANCE_MULTIPLIER)
            network_multipliers = np.hypot(NETWORK_THRESHOLD, network_effects).clip(
                max=MAX_VARIANCE_MULTIPLIER
            )
            optimum = np.zeros(deviations.size)
            optimum[is_free] = weights @ design
            offsets += (STEP_LENGTH * (optimum - offsets)).clip(-MAX_STEP, MAX_STEP)
            solution = Solution((offsets * deviations).reshape(self._groups.shape), jacobian, targets, noise)
        assert solution
        return solution

    def select_widths(self, solution: Solution) -> Widths:
        """Return the widths that maximize the marginal likelihood of the training samples of `solution`."""
        covariances = {}
        for group in NEUTRAL_WIDTHS:
            deviations = self.compute_deviations({group: 1})
            design = solution.jacobian[:, deviations > 0] * deviations[deviations > 0]
            covariances[group] = design @ design.T

        def compute_loss(widths: Widths) -> float:
            signal = sum(covariances[group] * width**2 for group, width in widths.items())
            factor = cho_factor(solution.noise_covariance + signal)
            return (
                solution.targets @ cho_solve(factor, solution.targets) / 2
                + np.log(factor[0].diagonal()).sum()
            )

        widths = dict(NEUTRAL_WIDTHS)
        for group in list(NEUTRAL_WIDTHS)[::-1] * 2:
            widths = min((widths | {group: width} for width in CANDIDATE_WIDTHS), key=compute_loss)
        return widths
