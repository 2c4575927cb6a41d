"""Converts work into a duration, the resources that it occupies, and the basis of the estimate."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, cast

from ....data.chips.profiles import Chip
from ..work import CoreSplit, ScalarWork, Work
from .calibration import Basis, Timing, find_run_basis, load_calibration
from .correction import build_feature_matrix
from .formula import ResourceTimes, compute_nominal_load, compute_resource_times

AICPU_CYCLES_PER_OPERATION = 1  # assumed


class Cost(NamedTuple):
    gap_us: float = 0.0  # before the task starts
    launch_us: float = 0.0  # part of the duration, before any core is occupied
    core_us: float = 0.0  # on the cores, without contention for memory
    memory_us: float = 0.0  # the part of `core_us` in which the task saturates the memory bandwidth
    cube_cores: int = 0
    vector_cores: int = 0
    aicpu_cores: int = 0
    bound: str = ""
    macs: int = 0
    bytes: int = 0
    basis: Basis = "calibrated"

    @property
    def total_us(self) -> float:
        return self.gap_us + self.launch_us + self.core_us


def _find_bottleneck(times: ResourceTimes) -> str:
    longest_us = max(times.cube, times.vector, times.transfer, times.memory, times.link, times.saturating)
    overhead_us = times.launch + times.core - longest_us if times.launch > longest_us else 0
    return max(
        (overhead_us, "launch"),
        (times.cube, "cube"),
        (times.vector, "vector"),
        (times.transfer, "transfer"),
        (times.memory, "memory"),
        (times.link, "link"),
    )[1]


def _count_occupied_cores(block_count: int, core: str, chip: Chip) -> tuple[int, int]:
    """Return the cube cores and the vector cores that `block_count` blocks of type `core` occupy."""
    if core == "vector":
        core_count = min(block_count, chip.vector_cores)
        return (0, core_count) if chip.split_cores else (core_count, 0)
    core_count = min(block_count, chip.cube_cores)
    if core == "mix" and chip.split_cores:
        return core_count, core_count * (chip.vector_cores // chip.cube_cores)
    return core_count, 0


def estimate_cost(
    work: Work, split: CoreSplit, chip: Chip, timing: Timing, core: str = "", factor: float | None = None
) -> Cost:
    """Return the cost of `work` on the AI Core. `factor` is the learned correction, if it is precomputed."""
    calibration = load_calibration(chip.fit)
    load = compute_nominal_load(work, split, chip, timing)
    times = compute_resource_times(load, calibration.get_coefficients(work.op, timing))
    if factor is None:
        correction = calibration.get_correction(work.op, timing)
        factor = float(correction.compute_factors(build_feature_matrix([work]))[0]) if correction else 1.0
    core_us = max(times.core * factor, load.floor)
    core = core or ("vector" if not work.product else "mix" if work.vector and chip.split_cores else "cube")
    block_count = 0 if work.op.kind == "collective" else split.blocks
    cube_cores, vector_cores = _count_occupied_cores(block_count, core, chip)
    return Cost(
        gap_us=chip.overheads.mix_gap if core == "mix" else chip.overheads.gap,
        launch_us=times.launch * factor,
        core_us=core_us,
        memory_us=min(times.saturating, core_us),
        cube_cores=cube_cores,
        vector_cores=vector_cores,
        bound=_find_bottleneck(times),
        macs=work.macs,
        bytes=int(work.read + work.written),
        basis=calibration.get_basis(work, chip.name, timing),
    )


def estimate_copy_cost(size: int, chip: Chip) -> Cost:
    """Return the cost of a copy or memset that moves `size` bytes. It occupies no core."""
    time_us = size / (chip.memory_gbps * 1e3)
    return Cost(
        gap_us=chip.overheads.gap,
        launch_us=chip.overheads.kernel,
        core_us=time_us,
        memory_us=time_us,
        bound="memory" if time_us > chip.overheads.kernel else "launch",
        bytes=size,
        basis="borrowed",
    )


def estimate_cpu_cost(work: ScalarWork, chip: Chip, block_dim: int = 1, on_host: bool = False) -> Cost:
    """Return the cost of `work` on the AI CPU, whose cores also spend the launch overhead, or on the host."""
    memory_us, core_count = work.byte_count / (chip.memory_gbps * 1e3), min(block_dim, chip.aicpu_cores)
    compute_us = work.operation_count * AICPU_CYCLES_PER_OPERATION / (chip.mhz * core_count)
    core_us = chip.overheads.aicpu + max(memory_us, compute_us)
    return Cost(
        gap_us=chip.overheads.gap,
        launch_us=work.operand_count * chip.host.blocking_copy if on_host else 0,
        core_us=core_us - chip.overheads.aicpu if on_host else core_us,
        memory_us=memory_us,
        aicpu_cores=0 if on_host else core_count,
        bound="host" if on_host else "aicpu",
        bytes=int(work.byte_count),
        basis="extrapolated",
    )


def compute_latency_interval(
    chip: Chip, latency_us: float, tasks: Iterable[tuple[str, float]]
) -> tuple[float, float, Basis]:
    """Return the 80% prediction interval of a run's `latency_us`, and its basis.

    `tasks` holds the basis and the duration of each task on the critical path.
    """
    time_by_basis = defaultdict[Basis, float](float)
    for basis, duration_us in tasks:
        time_by_basis[cast(Basis, basis or "calibrated")] += duration_us
    low, high = load_calibration(chip.fit).get_run_factors(chip.fitted_family, time_by_basis)
    return latency_us * low, latency_us * high, find_run_basis(time_by_basis)
