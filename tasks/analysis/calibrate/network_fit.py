"""Fits whole networks on top of the kernel fits, with each family of architectures held out in turn."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....data.chips.fit import Fit
from ....simulator.ops.cost.calibration import PLAN_TIMING, Basis, Calibration
from .coefficients import COEFFICIENT_NAMES, MIN_LOG_FACTOR, Factors
from .network_coverage import add_measured_kinds
from .network_problem import NetworkProblem, get_series
from .network_regression import NEUTRAL_WIDTHS, NetworkRegression, Widths
from .network_samples import NetworkSample

FitsByFamily = Mapping[str, Fit]
MIN_FAMILIES_TO_SELECT = 5  # fewer families of architectures cannot choose between priors
SPARSE_WIDTHS: Widths = {"series/all": 1.0, "series/kind": 0.3}  # the prior in that case


class HeldOutNetwork(NamedTuple):
    """A sample, as predicted by a fit without its family of architectures."""

    sample: NetworkSample
    predicted_us: float
    time_by_basis: dict[Basis, float]


class NetworkFitResult(NamedTuple):
    fits: FitsByFamily
    held_out: list[HeldOutNetwork]
    fits_without_family: dict[str, FitsByFamily]  # by family of architectures
    widths: Widths


def multiply_factors(factors: Factors, logs_by_scope: Mapping[str, np.ndarray]) -> Factors:
    """Return `factors`, times the exponentials of `logs_by_scope`, which are indexed by coefficient."""
    products = dict(factors)
    for scope, logs in logs_by_scope.items():
        totals = logs + np.log([factors.get(scope, {}).get(name, 1) for name in COEFFICIENT_NAMES])
        products[scope] = {
            name: float(f"{np.exp(log):.4g}")
            for name, log in zip(COEFFICIENT_NAMES, totals, strict=True)
            if abs(log) > MIN_LOG_FACTOR
        }
    return {scope: values for scope, values in sorted(products.items()) if values}


def add_term_factors(fit: Fit, family: str, problem: NetworkProblem, term_logs: np.ndarray) -> Fit:
    """Return `fit` with the factors of the terms that apply to `family`.

    If the family has no captures of compiled graphs, the networks are also the best evidence for those.
    """
    timing = PLAN_TIMING if "graph" in fit.chips else "graph"
    logs_by_scope: dict[str, np.ndarray] = {}
    for term, logs in zip(problem.terms, term_logs, strict=True):
        if term.owner == (get_series(family) if term.is_shared else family):
            scope = f"{timing}/{term.scope}"
            logs_by_scope[scope] = logs_by_scope.get(scope, 0) + logs
    return fit.model_copy(update={"factors": multiply_factors(fit.factors, logs_by_scope)})


def compute_base_logs(problem: NetworkProblem, fits: FitsByFamily) -> np.ndarray:
    return problem.compute_base_logs({family: fit.factors for family, fit in fits.items()})


def predict_latencies_us(samples: Sequence[NetworkSample], fits: FitsByFamily) -> np.ndarray:
    """Return what `npuflow run` reports with `fits`, in the metric of each sample."""
    problem = NetworkProblem([sample.problem_entry for sample in samples])
    return problem.predict_latencies_us(compute_base_logs(problem, fits))


def _fit_training_samples(
    regression: NetworkRegression, samples: list[NetworkSample], training: np.ndarray, fits: FitsByFamily
) -> tuple[FitsByFamily, Widths]:
    """Choose the prior and fit the factors. Both use only the samples with the indices `training`."""
    if not training.size:
        return fits, {}
    problem, widths = regression.problem, SPARSE_WIDTHS
    base_logs = compute_base_logs(problem, fits)
    if len({samples[index].row.family for index in training}) >= MIN_FAMILIES_TO_SELECT:
        widths = regression.select_widths(regression.fit_terms(base_logs, training, NEUTRAL_WIDTHS))
    term_logs = regression.fit_terms(base_logs, training, widths).term_logs
    fits = {family: add_term_factors(fit, family, problem, term_logs) for family, fit in fits.items()}
    kernel_us = problem.split_by_sample(problem.predict_kernel_us(base_logs, term_logs))
    return add_measured_kinds(fits, [(samples[index], kernel_us[index]) for index in training]), widths


def _predict_held_out(
    sample: NetworkSample, kernel_us: np.ndarray, calibration: Calibration
) -> HeldOutNetwork:
    time_by_basis: dict[Basis, float] = {
        "calibrated": 0,
        "borrowed": sample.network.other_us,
        "extrapolated": 0,
    }
    for kernel, time_us in zip(sample.network.kernels, kernel_us.tolist(), strict=True):
        time_by_basis[calibration.get_basis(kernel.work, sample.chip_name, PLAN_TIMING)] += time_us
    return HeldOutNetwork(sample, float(kernel_us.sum()) + sample.fixed_us, time_by_basis)


def fit_networks(
    samples: list[NetworkSample],
    get_kernel_fits: Callable[[str | None], FitsByFamily],
    is_own_card: bool = False,
) -> NetworkFitResult:
    """`get_kernel_fits` returns the fits to start from, without the captures of a family of architectures."""
    regression, families = (
        NetworkRegression(samples, is_own_card),
        np.array([sample.row.family for sample in samples]),
    )
    problem, held_out, fits_without_family = regression.problem, {}, {}
    for family in np.unique(families).tolist():
        training = np.flatnonzero(families != family)
        fits, _ = _fit_training_samples(regression, samples, training, get_kernel_fits(family))
        fits_without_family[family] = fits
        kernel_us = problem.split_by_sample(problem.predict_kernel_us(compute_base_logs(problem, fits)))
        calibrations = {name: Calibration(fit) for name, fit in fits.items()}
        for index in np.flatnonzero(families == family).tolist():
            sample = samples[index]
            held_out[index] = _predict_held_out(sample, kernel_us[index], calibrations[sample.fitted_family])
    fits, widths = _fit_training_samples(regression, samples, np.arange(len(samples)), get_kernel_fits(None))
    return NetworkFitResult(
        fits, [held_out[index] for index in range(len(samples))], fits_without_family, widths
    )
