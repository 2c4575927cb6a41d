"""Computes the shipped fits: one per chip family, from the reference measurements only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ....data.chips.fit import Fit
from .coefficients import COEFFICIENT_NAMES
from .fitting import FitResult, fit_samples, fit_without_validation
from .network_fit import FitsByFamily, NetworkFitResult, fit_networks, multiply_factors
from .network_samples import NetworkSample
from .network_table import find_network_family
from .samples import Sample

StepRunner = Callable[[str, Callable[[], Any]], Any]
"""Runs one named step. The flow runs each as a Prefect task."""


def fit_kernel_families(samples: list[Sample], step: StepRunner) -> dict[str, FitResult]:
    families = sorted({sample.family for sample in samples})
    return {
        family: step(
            f"fit {family}", partial(fit_samples, [entry for entry in samples if entry.family == family], {})
        )
        for family in families
    }


def _reset_graph_factors(fit: Fit) -> Fit:
    """Cancel, for compiled graphs, the factors that come from a single capture of a framework's kernels."""
    if len(fit.sources) > 1 or "graph" in fit.chips:
        return fit
    inverse_logs = {
        f"graph/{scope}": -np.log([factors.get(name, 1) for name in COEFFICIENT_NAMES])
        for scope, factors in fit.factors.items()
        if "/" not in scope and not scope.startswith("style:")
    }
    return fit.model_copy(update={"factors": multiply_factors(fit.factors, inverse_logs)})


def fit_network_families(samples: list[NetworkSample], kernel_fits: dict[str, FitResult]) -> NetworkFitResult:
    def get_kernel_fit(chip_family: str, held_out_family: str | None) -> Fit:
        if chip_family not in kernel_fits:
            return Fit()
        result = kernel_fits[chip_family]
        sources = {source for source in result.fit.sources if find_network_family(source) != held_out_family}
        if len(sources) == len(result.fit.sources):
            return result.fit
        kept_samples = [sample for sample in result.samples if sample.source in sources]
        return fit_without_validation(kept_samples, {}) if kept_samples else Fit()

    def get_kernel_fits(held_out_family: str | None) -> FitsByFamily:
        chip_families = sorted({sample.fitted_family for sample in samples})
        return {name: _reset_graph_factors(get_kernel_fit(name, held_out_family)) for name in chip_families}

    return fit_networks(samples, get_kernel_fits)
