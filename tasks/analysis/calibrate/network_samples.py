"""Builds samples from whole-network latencies: the kernels of each network, as `npuflow run` times them."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ....data.chips.profiles import Chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.process.gc_control import disable_gc
from ....data.storage.store import Store
from ....data.tables.base import Tables, TableWriter
from ....simulator.device.aicore import AiCoreOperation
from ....simulator.ops.cost.calibration import PLAN_TIMING
from ....simulator.ops.cost.formula import compute_nominal_load
from ....simulator.ops.cost.kernels import describe_tiled_workload
from ....simulator.timing.l2_residency import L2Residency
from ....simulator.timing.timeline import Timeline
from ...execution.runner import run_pipeline
from ...simulate.timing_only import time_without_inputs
from ...stage import StageContext
from .network_graphs import create_network_job
from .network_table import KERNEL_SUM, NetworkRow
from .samples import SampleKernel


class CompiledNetwork(NamedTuple):
    kernels: tuple[SampleKernel, ...]  # on the AI Core
    gap_us: float  # between tasks
    other_us: float  # copies, memsets, AI CPU tasks and synchronization
    kernel_us: float = 0  # the sum over `kernels`, with the fit that timed the plan

    @property
    def floor_us(self) -> float:
        """The lower bound of `kernel_us`, at the chip's peak rates."""
        return sum(kernel.load.floor * kernel.repeat_count for kernel in self.kernels)


class NetworkSample(NamedTuple):
    row: NetworkRow
    chip_name: str
    fitted_family: str
    network: CompiledNetwork

    @property
    def fixed_us(self) -> float:
        """The part of the row's metric that no coefficient changes."""
        return self.network.other_us + (0 if self.row.metric == KERNEL_SUM else self.network.gap_us)

    @property
    def problem_entry(self) -> tuple[str, tuple[SampleKernel, ...], float]:
        """This sample, as `NetworkProblem` takes it."""
        return self.fitted_family, self.network.kernels, self.fixed_us


def time_plan(tables: Tables, job: Job, chip: Chip) -> Timeline:
    """Return the timeline of a compiled plan on `chip`, or raise if it has no latency without inputs."""
    with TemporaryDirectory() as directory:
        run = time_without_inputs(StageContext(job, chip, tables, TableWriter(Path(directory))), None)
    if run.skipped or not run.timeline.trace.is_complete:
        reason = run.skipped[0].reason if run.skipped else "Its plan does not complete; run `npuflow verify`."
        raise InvalidInputError(ErrorCode.NEEDS_INPUT, f"The model has no latency to calibrate. {reason}")
    return run.timeline


def describe_timeline(timeline: Timeline) -> CompiledNetwork:
    chip, steps = timeline.chip, timeline.trace.steps
    residency, launches = L2Residency(steps, chip), Counter[tuple[AiCoreOperation, tuple[float, ...]]]()
    kernel_us = gap_us = 0.0
    for step, cost in zip(steps, timeline.costs, strict=False):
        gap_us += cost.gap_us
        if step.work and step.entry >= 0:
            operation, cold = step.work.operation, residency.record_access(step.work)
            if isinstance(operation, AiCoreOperation) and cost.core_us:
                launches[operation, cold] += 1
                kernel_us += cost.launch_us + cost.core_us
    kernels = Counter[SampleKernel]()
    for (operation, cold), count in launches.items():
        work, split = describe_tiled_workload(operation.workload, operation.tiles, chip, cold)
        kernels[SampleKernel(work, compute_nominal_load(work, split, chip, PLAN_TIMING))] += count
    return CompiledNetwork(
        tuple(kernel._replace(repeat_count=count) for kernel, count in kernels.items()),
        gap_us,
        other_us=max(0.0, timeline.latency_us - kernel_us - gap_us),
        kernel_us=kernel_us,
    )


@disable_gc()
def _compile_row(row: NetworkRow, chip: Chip) -> CompiledNetwork:
    # Tiling is chosen by cost. Removing the fit keeps one calibration from affecting the next.
    chip = chip.model_copy(update={"fit": "{}"})
    with TemporaryDirectory() as directory:
        try:
            job = create_network_job(row, Path(directory))
            pipeline = run_pipeline(job, Store(Path(directory, "cache")), until="link", chip=chip)
            return describe_timeline(time_plan(pipeline.tables, pipeline.job, chip))
        except InvalidInputError as error:
            raise InvalidInputError(error.code, f"{row.location} ({row.model}): {error.message}") from error


def build_network_samples(rows: list[tuple[NetworkRow, Chip]]) -> list[NetworkSample]:
    """Compile each row for its chip. Rows with the same graph, chip and flags share one compilation."""
    networks: dict[object, CompiledNetwork] = {}
    samples = []
    for row, chip in rows:
        key = (row.graph, chip.name, row.batch, row.is_int8, row.has_aipp, row.has_small_channel)
        if key not in networks:
            networks[key] = _compile_row(row, chip)
        samples.append(NetworkSample(row, chip.name, chip.fitted_family, networks[key]))
    return samples
