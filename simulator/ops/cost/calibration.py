"""A chip's fitted coefficients, corrections, prediction intervals and basis, by work class."""

from collections.abc import Mapping
from functools import lru_cache
from math import inf
from typing import Literal

from ....data.chips.fit import ADDED_TERMS, Fit, parse_fit
from ....data.errors import ErrorCode, InvalidInputError
from ..work import CUBE_KINDS, SPECIFIC_FEATURE_COUNT, Work, WorkClass
from .correction import COMMON_FEATURE_COUNT, Correction
from .formula import Coefficients

Timing = Literal["task", "graph", "plan", "event", "operator", "core"]
"""How a duration is measured: as a profiler's task, as a task of a compiled graph, between two events around
a repeated call, as the sum over a framework operator's kernels, or on the core only. `plan` is a
kernel that npuflow compiled: it is timed as `graph`, with further factors from whole networks."""

Basis = Literal["calibrated", "borrowed", "extrapolated"]

PLAN_TIMING: Timing = "plan"
NETWORK_SCOPE, TASK_SCOPE = "network", "task/all"
# These kernels are one simple loop. The others have much more code to fetch and initialize.
PLAIN_KINDS = ("elementwise", "cast", "copy", "fill", "update", "channel_norm")
SHORT_KERNEL_US = 4
SIZE_MARGIN = 2  # a kernel within this factor of the measured sizes counts as measured
WEAK_BASIS_THRESHOLD = 0.25  # a weaker basis applies to a whole run if it covers more of the run's time
DEFAULT_INTERVAL_FACTORS = (0.6, 1.9)  # assumed if no scope has measurements
INTERVAL_EXPONENTS: dict[Basis, float] = {"calibrated": 1, "borrowed": 1.25, "extrapolated": 1.5}  # assumed
# Rounded from the errors of held-out networks.
RUN_INTERVAL_EXPONENTS: dict[Basis, float] = {"calibrated": 1, "borrowed": 1.25, "extrapolated": 2}


def list_timing_scopes(op: WorkClass, timing: str) -> tuple[str, str, str]:
    return f"{timing}/all", f"{timing}/kind:{op.kind}", f"{timing}/op:{op.name}"


def list_coefficient_scopes(op: WorkClass, timing: str) -> tuple[str, ...]:
    """Return the scopes whose factors apply to `op`. Other timings are relative to the shared scopes."""
    if timing == PLAN_TIMING:
        return *list_coefficient_scopes(op, "graph"), *list_timing_scopes(op, timing)
    style = "cube" if op.kind in CUBE_KINDS else "plain" if op.kind in PLAIN_KINDS else "library"
    shared_scopes = ("all", f"kind:{op.kind}", f"op:{op.name}")
    timing_scopes = [TASK_SCOPE] if timing == "task" else list_timing_scopes(op, timing)
    return (f"style:{style}", *shared_scopes, *timing_scopes)


def list_interval_scopes(op: WorkClass, timing: str, predicted_us: float) -> tuple[str, ...]:
    """Return the scopes, widest first. Short kernels are separate, as fixed costs dominate their error."""
    timing = "collective" if op.kind == "collective" else timing
    length = "short" if predicted_us < SHORT_KERNEL_US else "long"
    scope = f"{timing}/{length}"
    return f"{timing}/all", scope, f"{scope}/kind:{op.kind}", f"{scope}/op:{op.name}"


def list_network_scopes(fitted_family: str) -> tuple[str, ...]:
    return NETWORK_SCOPE, f"{NETWORK_SCOPE}/{fitted_family}"


def compute_interval_exponent(time_by_basis: Mapping[Basis, float]) -> float:
    """Return the multiplier of a run's logarithmic interval: the mean over the time of its tasks."""
    weighted_us = sum(RUN_INTERVAL_EXPONENTS[basis] * time_us for basis, time_us in time_by_basis.items())
    return weighted_us / sum(time_by_basis.values()) if weighted_us else 1


def find_run_basis(time_by_basis: Mapping[Basis, float]) -> Basis:
    threshold_us = WEAK_BASIS_THRESHOLD * sum(time_by_basis.values())
    extrapolated_us = time_by_basis.get("extrapolated", 0)
    if extrapolated_us > threshold_us:
        return "extrapolated"
    return "borrowed" if extrapolated_us + time_by_basis.get("borrowed", 0) > threshold_us else "calibrated"


class Calibration:
    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._coefficients: dict[tuple[str, str, str], Coefficients] = {}
        self._corrections: dict[str, Correction] = {}
        names = {name for factors in fit.factors.values() for name in factors}
        feature_counts = {len(trees.lowest) for trees in fit.corrections.values()}
        if names - set(Coefficients._fields) or feature_counts - {
            COMMON_FEATURE_COUNT + SPECIFIC_FEATURE_COUNT
        }:
            raise InvalidInputError(
                ErrorCode.BAD_CHIP_PROFILE,
                "The chip profile has coefficients that this cost model does not support. "
                "Regenerate it with `npuflow calibrate`.",
            )

    def get_coefficients(self, op: WorkClass, timing: str) -> Coefficients:
        key = (op.name, op.kind, timing)
        if key not in self._coefficients:
            values = Coefficients()._asdict()
            if self.fit.predates_added_terms:
                values |= dict.fromkeys(ADDED_TERMS, 0.0)
            for scope in list_coefficient_scopes(op, timing):
                for name, factor in self.fit.factors.get(scope, {}).items():
                    values[name] *= factor
            self._coefficients[key] = Coefficients(**values)
        return self._coefficients[key]

    def get_correction(self, op: WorkClass, timing: str) -> Correction | None:
        for scope in (f"{timing}/op:{op.name}", f"{timing}/kind:{op.kind}"):
            if scope in self.fit.corrections:
                if scope not in self._corrections:
                    self._corrections[scope] = Correction(self.fit.corrections[scope])
                return self._corrections[scope]
        return None

    def get_basis(self, work: Work, chip_name: str, timing: str) -> Basis:
        min_bytes, max_bytes = self.fit.sizes.get(f"kind:{work.op.kind}") or (inf, 0)
        if not (
            work.op.known and min_bytes / SIZE_MARGIN <= work.read + work.written <= max_bytes * SIZE_MARGIN
        ):
            return "extrapolated"
        is_measured = any(
            chip_name in self.fit.chips.get(method, ()) and f"{method}/kind:{work.op.kind}" in self.fit.sizes
            for method in ((timing, "graph") if timing == PLAN_TIMING else (timing,))
        )
        return "calibrated" if is_measured else "borrowed"

    def get_interval_factors(self, scopes: tuple[str, ...], basis: Basis) -> tuple[float, float]:
        """Return the factors that bound the 80% prediction interval, from the narrowest fitted scope."""
        fitted_factors = (self.fit.spreads[scope] for scope in reversed(scopes) if scope in self.fit.spreads)
        low, high = next(fitted_factors, DEFAULT_INTERVAL_FACTORS)
        return low ** INTERVAL_EXPONENTS[basis], high ** INTERVAL_EXPONENTS[basis]

    def get_run_factors(
        self, fitted_family: str, time_by_basis: Mapping[Basis, float]
    ) -> tuple[float, float]:
        """Return the factors that bound the 80% prediction interval of a run."""
        low, high = self.get_interval_factors(list_network_scopes(fitted_family), "calibrated")
        exponent = compute_interval_exponent(time_by_basis)
        return low**exponent, high**exponent


@lru_cache(maxsize=16)
def load_calibration(fit_text: str) -> Calibration:
    return Calibration(parse_fit(fit_text))
