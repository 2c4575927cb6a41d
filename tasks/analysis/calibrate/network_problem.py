"""The latencies of whole networks, and their derivatives, as functions of the factors that they add.

A kernel's coefficients are those of its chip family's kernel fit, times one factor for each of its terms. A
term is a scope on one chip family, or on all families of a series.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ....simulator.ops.cost.calibration import PLAN_TIMING, list_coefficient_scopes
from ....simulator.ops.cost.formula import Coefficients, NominalLoad, compute_resource_times
from .autodiff import Traced
from .coefficients import COEFFICIENT_NAMES, Factors
from .samples import SampleKernel

# These families have the same vendor kernels. A network on 1, 2 and 8 cores separates core from memory time.
_SERIES = {"310P": "310 series", "310B": "310 series", "310": "310 series"}


class Term(NamedTuple):
    owner: str  # a series, or a family
    scope: str  # without the timing method
    is_shared: bool  # by the families of a series

    @property
    def level(self) -> str:
        return f"{'series' if self.is_shared else 'family'}/{self.scope.partition(':')[0]}"


def get_series(family: str) -> str:
    return _SERIES.get(family, family)


def _list_terms(family: str, kind: str, op_name: str) -> list[Term]:
    shared_terms = [
        Term(get_series(family), scope, True) for scope in ("all", f"kind:{kind}", f"op:{op_name}")
    ]
    return [*shared_terms, Term(family, "all", False), Term(family, f"kind:{kind}", False)]


class NetworkProblem:
    """The samples as arrays. Kernels of one family and work class, a class here, share their coefficients."""

    def __init__(self, samples: Sequence[tuple[str, Sequence[SampleKernel], float]]) -> None:
        """Each sample is a chip family, the kernels of a network, and the time outside them."""
        families, kernel_lists, fixed_us = zip(*samples, strict=True)
        kernels = [kernel for kernel_list in kernel_lists for kernel in kernel_list]
        self.sample_indices = np.repeat(range(len(samples)), list(map(len, kernel_lists)))
        self.load = NominalLoad(*np.array([kernel.load for kernel in kernels], float).T.copy())
        self.repeat_counts = np.array([kernel.repeat_count for kernel in kernels], float)
        self.fixed_us = np.array(fixed_us)
        self._classes: dict[tuple[str, str, str], int] = {}
        self._scopes: list[tuple[str, ...]] = []
        class_indices = []
        for kernel, sample_index in zip(kernels, self.sample_indices.tolist(), strict=True):
            key = (families[sample_index], kernel.work.op.kind, kernel.work.op.name)
            if key not in self._classes:
                self._classes[key] = len(self._classes)
                self._scopes.append(list_coefficient_scopes(kernel.work.op, PLAN_TIMING))
            class_indices.append(self._classes[key])
        self._class_indices = np.array(class_indices)
        self.terms = sorted({term for key in self._classes for term in _list_terms(*key)})
        self._membership = np.array(
            [[term in _list_terms(*key) for term in self.terms] for key in self._classes]
        )
        # Sums the kernels' derivatives into one row for each sample and term.
        kernel_terms = sparse.coo_array(sparse.csr_array(self._membership)[self._class_indices])
        rows = self.sample_indices[kernel_terms.row] * len(self.terms) + kernel_terms.col
        self._term_sums = sparse.csr_array(
            (self.repeat_counts[kernel_terms.row], (rows, kernel_terms.row)),
            (len(samples) * len(self.terms), len(kernels)),
        )

    def compute_base_logs(self, factors_by_family: Mapping[str, Factors]) -> np.ndarray:
        """Return the logarithms of the coefficients that these factors give, by class and coefficient."""
        logs = np.tile(np.log(Coefficients()), (len(self._classes), 1))
        for (family, _, _), index in self._classes.items():
            for scope in self._scopes[index]:
                for name, factor in factors_by_family[family].get(scope, {}).items():
                    logs[index, COEFFICIENT_NAMES.index(name)] += np.log(factor)
        return logs

    def _compute_coefficients(self, base_logs: np.ndarray, term_logs: np.ndarray | None) -> np.ndarray:
        logs = base_logs if term_logs is None else base_logs + self._membership @ term_logs
        return np.exp(logs).T.copy().take(self._class_indices, axis=1)

    def _compute_durations(self, launch_us: Any, core_us: Any) -> np.ndarray:
        return self.repeat_counts * (launch_us + np.maximum(core_us, self.load.floor))

    def sum_by_sample(self, kernel_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.sample_indices, kernel_values, len(self.fixed_us))

    def split_by_sample(self, kernel_values: np.ndarray) -> list[np.ndarray]:
        return np.split(kernel_values, np.searchsorted(self.sample_indices, range(1, len(self.fixed_us))))

    def predict_kernel_us(self, base_logs: np.ndarray, term_logs: np.ndarray | None = None) -> np.ndarray:
        """Return each kernel's time in all its repeats. `term_logs` is indexed by term and coefficient."""
        times = compute_resource_times(
            self.load, Coefficients(*self._compute_coefficients(base_logs, term_logs))
        )
        return self._compute_durations(times.launch, times.core)

    def predict_latencies_us(self, base_logs: np.ndarray, term_logs: np.ndarray | None = None) -> np.ndarray:
        return self.sum_by_sample(self.predict_kernel_us(base_logs, term_logs)) + self.fixed_us

    def compute_jacobian(self, base_logs: np.ndarray, term_logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log latencies, and their derivatives by sample and flat index of `term_logs`."""
        tape: list[Traced] = []
        coefficients = [Traced(values, tape) for values in self._compute_coefficients(base_logs, term_logs)]
        times = compute_resource_times(self.load, Coefficients(*coefficients))
        latencies = self.sum_by_sample(self._compute_durations(times.launch.value, times.core.value))
        latencies += self.fixed_us
        (times.launch + times.core * (times.core.value > self.load.floor)).propagate_gradients()
        derivatives = self._term_sums @ np.array([entry.gradient * entry.value for entry in coefficients]).T
        return np.log(latencies), derivatives.reshape(len(latencies), -1) / latencies[:, None]
