"""Converts measurements to samples: a measured time with the kernels that it covers."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from math import isnan
from typing import NamedTuple

from ....data.chips.profiles import load_chip
from ....data.errors import InvalidInputError
from ....simulator.ops.cost.formula import NominalLoad, PipeTimes, compute_nominal_load
from ....simulator.ops.cost.splits import split_work
from ....simulator.ops.work import Work
from ..predict.dialects import KernelRecord, KernelTable
from ..predict.rows import RecordParser
from .counters import read_pipe_ratios

SHAPE_GROUP_COUNT = 5
INDEPENDENT_ROWS = 1.5
# Relative to a duration. The mac, mte2 and mte3 counters include stalls, which the formula does not model.
PIPE_WEIGHTS = PipeTimes(products=0.03, feed=0.1, vector=0.5, load=0.03, store=0.03)
PIPE_OFFSET = 0.1  # of the core time
MAX_COUNTER_ROWS = 800  # per fit, which limits its time
MIN_COUNTER_US = 4  # the setup dominates a shorter core time
_CAPTURE_SUFFIX = re.compile(r"-(b\d+|level\d|rank\d|decode|prefill)$")
_UNRECORDED_WORK = ("AtomicAddrClean",)  # its operands are not the memory that it clears


class SampleKernel(NamedTuple):
    work: Work
    load: NominalLoad
    repeat_count: int = 1


class Sample(NamedTuple):
    """One measured time of a kernel."""

    kernels: tuple[SampleKernel, ...]
    measured_us: float
    timing: str
    chip: str
    series: str  # the chip's family
    family: str  # the family whose fit includes it
    source: str
    group: str  # cross-validation holds out a whole group
    shape_group: str = ""  # replaces `group` if there is only one capture
    fixed_us: float = 0.0  # the time outside the formula: the offset of a pipe time
    pipe_ratios: tuple[float, ...] = ()  # by field of `PipeTimes`: the busy share of the core time, or 0
    pipe: int | None = None  # the field of `PipeTimes` that `measured_us` measures, instead of the duration


def get_shape_group(record: KernelRecord, kind: str) -> str:
    """Return a group that is independent of batch size and sequence length, so a sweep stays in one."""
    shapes = record.input_shapes.split(";")
    if kind == "attention":
        key = [shape.partition(",")[2] for shape in shapes[:2]]
    else:
        key = shapes[1:2] if kind in ("matmul", "experts") else [record.input_shapes or record.attributes]
    return f"shapes {zlib.crc32(repr(key).encode()) % SHAPE_GROUP_COUNT}"


def build_kernel_samples(table: KernelTable, soc_version: str | None) -> Iterator[Sample]:
    """Skip rows that have no time or no prediction, ran on the AI CPU, or name another chip."""
    # A new fit is relative to the shipped chip, also if `soc_version` is a profile of an earlier release.
    parser = RecordParser(soc_version and load_chip(soc_version).name)
    rows = zip(table.records, table.measured_us, table.sources, read_pipe_ratios(table.table), strict=True)
    for record, measured_us, source, pipe_ratios in rows:
        try:
            work, chip, timing, on_aicpu = parser.parse_record(record)
        except InvalidInputError:
            continue
        if (
            record.chip not in ("", chip.name)
            or isnan(measured_us)
            or on_aicpu
            or record.op_type in _UNRECORDED_WORK
        ):
            continue
        capture = _CAPTURE_SUFFIX.sub("", source)
        in_model = timing in ("task", "graph") and work.op.kind != "collective"
        kernel = SampleKernel(work, compute_nominal_load(work, split_work(work, chip), chip, timing))
        shape_group = get_shape_group(record, work.op.kind)
        yield Sample(
            kernels=(kernel,),
            measured_us=measured_us,
            timing=timing,
            chip=chip.name,
            series=chip.family,
            family=chip.fitted_family,
            source=capture,
            group=capture if in_model else shape_group,
            shape_group=shape_group,
            pipe_ratios=pipe_ratios,
        )


def _compute_core_time(sample: Sample) -> float:
    load = sample.kernels[0].load
    return sample.measured_us - load.launch - load.wide


def build_pipe_samples(samples: list[Sample]) -> Iterator[Sample]:
    """Yield a sample for each pipe with a counter, unless fixed costs dominate the kernel's duration.

    The profiler's pipe times can assume another clock, so they are recomputed from the ratios. The measured
    and the predicted time both include an offset, so that the error of a nearly idle pipe is small.
    """
    candidates = [
        sample
        for sample in samples
        if any(sample.pipe_ratios)
        and _compute_core_time(sample) > max(MIN_COUNTER_US, sample.measured_us / 2)
    ]
    for sample in candidates[:: 1 + len(candidates) // MAX_COUNTER_ROWS]:
        core_us = _compute_core_time(sample)
        offset_us = PIPE_OFFSET * core_us
        for pipe, ratio in enumerate(sample.pipe_ratios):
            # Without vector passes, the counter is not that of the segments, which are transfers.
            if ratio and (sample.kernels[0].work.vector or PipeTimes._fields[pipe] != "vector"):
                yield sample._replace(pipe=pipe, measured_us=ratio * core_us + offset_us, fixed_us=offset_us)


def compute_sample_weights(samples: list[Sample]) -> list[float]:
    """Reduce the weight of rows that share an op and a source, because their errors are correlated."""
    keys = [(sample.source, sample.timing, sample.kernels[0].work.op.name, sample.pipe) for sample in samples]
    counts = Counter(keys)
    return [
        (1 if sample.pipe is None else PIPE_WEIGHTS[sample.pipe])
        * (1 + counts[key] / INDEPENDENT_ROWS) ** -0.5
        for sample, key in zip(samples, keys, strict=True)
    ]
