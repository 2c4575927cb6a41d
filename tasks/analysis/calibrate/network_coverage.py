"""Records which kinds of kernel, at which sizes and on which chips, the whole networks have measured."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ....data.chips.fit import Fit
from ....simulator.ops.cost.calibration import PLAN_TIMING
from .network_problem import get_series
from .network_samples import NetworkSample

# A latency measures a kind of kernel only if that kind takes this share of it. One family of architectures
# cannot separate the kind from its publisher's settings.
MIN_TIME_SHARE, MIN_FAMILY_COUNT = 0.05, 2
MIN_CHIP_FAMILY_COUNT = 8  # a chip with fewer families of architectures depends on the other chips

TimedSample = tuple[NetworkSample, np.ndarray]
"""A sample, and the predicted time of each of its kernels."""


def _merge_range(sizes: dict[str, tuple[float, float]], scope: str, byte_counts: Sequence[float]) -> None:
    bounds = (*byte_counts, *sizes.get(scope, ()))
    sizes[scope] = (round(min(bounds)), round(max(bounds)))


def _add_to_fit(fit: Fit, family: str, timed_samples: Sequence[TimedSample]) -> Fit:
    byte_counts, families_by_kind, families_by_chip = defaultdict(list), defaultdict(set), defaultdict(set)
    for sample, kernel_us in timed_samples:
        if get_series(sample.fitted_family) != get_series(family) or not sample.row.is_exact:
            continue
        time_by_kind = Counter[str]()
        for kernel, time_us in zip(sample.network.kernels, kernel_us.tolist(), strict=True):
            byte_counts[kernel.work.op.kind].append(kernel.work.read + kernel.work.written)
            time_by_kind[kernel.work.op.kind] += time_us
        if sample.fitted_family == family:
            families_by_chip[sample.chip_name].add(sample.row.family)
            for kind, time_us in time_by_kind.items():
                if time_us >= MIN_TIME_SHARE * kernel_us.sum():
                    families_by_kind[kind].add(sample.row.family)
    sizes = dict(fit.sizes)
    for kind, counts in byte_counts.items():
        _merge_range(sizes, f"kind:{kind}", counts)
        if len(families_by_kind[kind]) >= MIN_FAMILY_COUNT:
            _merge_range(sizes, f"{PLAN_TIMING}/kind:{kind}", counts)
    new_chips = [
        name for name, families in families_by_chip.items() if len(families) >= MIN_CHIP_FAMILY_COUNT
    ]
    chips = sorted({*fit.chips.get(PLAN_TIMING, ()), *new_chips})
    sources = {sample.row.source for sample, _ in timed_samples if sample.fitted_family == family}
    update = {
        "sizes": dict(sorted(sizes.items())),
        "chips": fit.chips | ({PLAN_TIMING: chips} if chips else {}),
        "sources": sorted({*fit.sources, *sources}),
    }
    return fit.model_copy(update=update)


def add_measured_kinds(fits: Mapping[str, Fit], timed_samples: Sequence[TimedSample]) -> dict[str, Fit]:
    return {family: _add_to_fit(fit, family, timed_samples) for family, fit in fits.items()}
