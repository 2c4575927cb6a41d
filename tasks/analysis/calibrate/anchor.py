"""Changes a fit so that it reproduces one measured latency of one model.

Of all changes that do so, it takes the most probable one under the prior. So a latency that launches dominate
mostly changes the launch costs, and has less effect on a large batch of the same model.
"""

from math import log

import numpy as np

from ....data.chips.fit import Fit
from ....simulator.ops.cost.calibration import PLAN_TIMING
from .coefficients import COEFFICIENT_NAMES, PRIOR_DEVIATIONS
from .network_fit import multiply_factors
from .network_problem import NetworkProblem
from .network_samples import CompiledNetwork

# The multipliers of the coefficients' prior deviations, by level of term.
_WIDTHS = {"series/all": 1.5, "series/kind": 1.0}
# Much of one latency's error is specific to its batch size: it comes from fixed costs or from the use of L2.
_DEVIATIONS = PRIOR_DEVIATIONS._replace(setup=1, capacity=0.6, memory=0.2, pace=0.05, scale=0)
UNIFORM_DEVIATION = 0.05  # of a common factor on every kernel's duration
_UNIFORM_COEFFICIENTS = ("launch", "wide", "scale")
MAX_ITERATIONS, TOLERANCE = 40, 1e-4
MAX_STEP, MAX_LOG_FACTOR = 0.3, 3  # of the logarithm of one factor


def anchor_fit(fit: Fit, family: str, network: CompiledNetwork, kernel_us: float) -> Fit:
    """Return `fit`, changed so that the AI Core kernels of `network` take `kernel_us` in total.

    If the chip's peak rates do not allow that time, the result comes as close as it can.
    """
    problem = NetworkProblem([(family, network.kernels, 0.0)])
    base_logs = problem.compute_base_logs({family: fit.factors})
    variances = np.outer([_WIDTHS.get(term.level, 0) for term in problem.terms], _DEVIATIONS) ** 2
    uniform = UNIFORM_DEVIATION * np.outer(
        [term.level == "series/all" for term in problem.terms],
        np.isin(COEFFICIENT_NAMES, _UNIFORM_COEFFICIENTS),
    )
    term_logs = np.zeros(variances.shape)
    for _ in range(MAX_ITERATIONS):
        (predicted_log,), jacobian = problem.compute_jacobian(base_logs, term_logs)
        if abs(error := log(kernel_us) - predicted_log) < TOLERANCE:
            break
        gradient = jacobian.reshape(variances.shape)
        direction = variances * gradient + uniform * (uniform * gradient).sum()
        step = direction * error / max((direction * gradient).sum(), TOLERANCE)
        term_logs += step / max(1, np.abs(step).max() / MAX_STEP)
        term_logs = term_logs.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)
    logs_by_scope = {
        f"{PLAN_TIMING}/{term.scope}": logs
        for term, logs in zip(problem.terms, term_logs, strict=True)
        if term.level in _WIDTHS
    }
    return fit.model_copy(update={"factors": multiply_factors(fit.factors, logs_by_scope)})
