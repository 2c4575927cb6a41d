"""--real_shapes: times possible gears, and chooses those with the lowest mean latency."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ....data.errors import ErrorCode, InvalidInputError
from ....data.limits import MAX_DISTINCT_REAL_SHAPES, check_limit
from ....data.options.assignments import parse_dim_sizes, parse_input_values
from ....data.options.declared_inputs import DeclaredInput
from ....data.options.job import Job
from ....data.options.shapes import (
    ANY_SIZE,
    GEAR_FLAGS,
    DimRange,
    Gear,
    Gears,
    Shapes,
    format_shapes,
    parse_gears,
    parse_shapes,
)
from ....data.results import Verdict
from ....data.tensors.formats import FRACTAL, round_up
from ...execution.gears import create_gear_job
from ...execution.padding import read_real_shapes
from ...execution.symbolic_dimensions import resolve_symbolic_dimensions
from . import gear_selection
from .settings import Dimension, Setting
from .trials import JobRunner

DEFAULT_GEAR_COUNT = 4
MAX_TIMED_GEARS = 48
"""With more possible gears than this, the latencies of most are interpolated."""
_INITIAL_SAMPLE_COUNT = 24
_FAILED_GEAR_LATENCY_US = 1e18  # finite, so that it can be multiplied by a count of 0


class GearChoice(NamedTuple):
    setting: Setting | None  # None if one static shape is best
    note: str


def _create_template(job: Job, inputs: list[DeclaredInput]) -> Shapes:
    """Return the shapes of --input_shape and --dim, with -1 for each dimension that has no single size."""
    job = resolve_symbolic_dimensions(job.model_copy(update={"input": None}), inputs)
    shapes, dim_sizes = parse_shapes(job.input_shape), parse_dim_sizes(job.dim)
    constant_names = parse_input_values(job.input_value)
    declared_shapes = {
        declared.name: declared.substitute_symbols(dim_sizes)
        for declared in inputs
        if declared.has_shape and declared.name not in shapes and declared.name not in constant_names
    }
    return {
        name: tuple(dim if isinstance(dim, int) else ANY_SIZE for dim in dims)
        for name, dims in (shapes | declared_shapes).items()
    }


def _select_gear_flag(template: Shapes) -> str:
    dynamic_axes = {
        (axes, len(dims))
        for dims in template.values()
        if (axes := tuple(axis for axis, dim in enumerate(dims) if isinstance(dim, DimRange)))
    }
    if not dynamic_axes:
        raise InvalidInputError(
            ErrorCode.BAD_GEARS,
            f'--real_shapes needs a dynamic dimension, and "{format_shapes(template)}" has none. Write -1 in '
            "--input_shape for each dimension that varies.",
        )
    if all(axes == (0,) for axes, _ in dynamic_axes):
        return "dynamic_batch_size"
    return "dynamic_image_size" if dynamic_axes == {((2, 3), 4)} else "dynamic_dims"


def _sample_options(options: list[Gear]) -> list[int]:
    """Return the indices of the gears to time first.

    The cube pads to whole fractals, so the best gear is often the largest of those with one padded size.
    """
    largest_indices = {
        tuple(round_up(size, FRACTAL) for size in gear.sizes): index for index, gear in enumerate(options)
    }
    return sorted({0, *gear_selection.select_evenly(sorted(largest_indices.values()), _INITIAL_SAMPLE_COUNT)})


class Traffic:
    """The real shapes of a job. Without a gear flag, the baseline pads them all to one static shape."""

    def __init__(self, job: Job, inputs: list[DeclaredInput]) -> None:
        assert job.real_shapes
        user_flag = next((flag for flag in GEAR_FLAGS if getattr(job, flag)), None)
        self._user_gears = parse_gears(job) if user_flag else None
        template = self._user_gears.template if self._user_gears else _create_template(job, inputs)
        self._flag, self._path = user_flag or _select_gear_flag(template), job.real_shapes
        self._gears = Gears(self._flag, None, format_shapes(template))
        counts = Counter(shape.sizes for shape in read_real_shapes(self._gears, self._path))
        check_limit("The number of distinct shapes in --real_shapes", len(counts), MAX_DISTINCT_REAL_SHAPES)
        self._shapes = np.array(sorted(counts))
        self._counts = np.array([counts[sizes] for sizes in sorted(counts)], float)
        self._largest = self._gears.build_gear(tuple(self._shapes.max(axis=0).tolist()))
        job = job.model_copy(update={"dim": ()})
        self.baseline_job = job if user_flag else create_gear_job(job, self._largest, numerics=True)
        # It accepts an input of any shape.
        self.dynamic_job = self.baseline_job.model_copy(
            update={**dict.fromkeys(GEAR_FLAGS), "real_shapes": None, "input_shape": format_shapes(template)}
        )

    def _select_gears(self, options: list[Gear], latencies: np.ndarray, count: int) -> tuple[list[int], bool]:
        sizes = np.array([gear.sizes for gear in options])
        contains = np.array([(self._shapes <= row).all(axis=1) for row in sizes])
        if not gear_selection.is_totally_ordered(sizes):
            return gear_selection.select_unordered_gears(contains, self._counts, latencies, count)
        counts = np.bincount(contains.argmax(axis=0), self._counts, len(options))
        return gear_selection.select_ordered_gears(counts, latencies, count), True

    def _create_setting(self, gears: list[Gear]) -> Setting:
        text = ("," if self._flag == "dynamic_batch_size" else ";").join(gear.label for gear in gears)
        return Setting(
            Dimension.SHAPE,
            f"gears {text}",
            {self._flag: text, "input_shape": self.dynamic_job.input_shape, "real_shapes": self._path},
            "The gears fit the real shapes, so less time is spent on padding.",
            {"interface": "Pad each input to the smallest gear that contains it, and select that gear."},
        )

    def choose_gears(self, gear_count: int | None, is_exhaustive: bool, runner: JobRunner) -> GearChoice:
        """Time a sample of the possible gears. Then select and time gears until all selected are timed."""
        gear_count = gear_count or (len(self._user_gears.all) if self._user_gears else DEFAULT_GEAR_COUNT)
        options = sorted(
            map(self._gears.build_gear, gear_selection.list_gear_options(self._shapes)),
            key=lambda gear: gear.element_count,
        )
        element_counts = np.array([gear.element_count for gear in options], float)
        is_small = is_exhaustive or len(options) <= MAX_TIMED_GEARS
        pending = list(range(len(options))) if is_small else _sample_options(options)
        latencies, is_timed = np.full(len(options), _FAILED_GEAR_LATENCY_US), np.zeros(len(options), bool)
        while True:
            jobs = [create_gear_job(self.baseline_job, options[index]) for index in pending]
            for index, run in zip(pending, runner.run_jobs(jobs), strict=True):
                result = None if isinstance(run, InvalidInputError) else run.result
                is_valid = result and result.verdict is Verdict.PASSED and result.latency_us is not None
                latencies[index] = result.latency_us if result and is_valid else _FAILED_GEAR_LATENCY_US
            is_timed[pending] = True
            if not (is_known := is_timed & (latencies < _FAILED_GEAR_LATENCY_US)).any():
                return GearChoice(
                    None, "No gears were chosen, because none of the real shapes has a latency."
                )
            estimates = np.interp(element_counts, element_counts[is_known], latencies[is_known])
            if is_timed.sum() >= MAX_TIMED_GEARS + gear_count:
                estimates[:] = _FAILED_GEAR_LATENCY_US  # select only among the timed gears
            indices, is_optimal = self._select_gears(
                options, np.where(is_timed, latencies, estimates), gear_count
            )
            if not (pending := [index for index in indices if not is_timed[index]]):
                break
        if is_optimal and is_timed.all():
            note = f"The gears are the optimal choice of at most {gear_count} among {len(options):,} shapes."
        else:
            note = f"The gears may not be optimal: {is_timed.sum():,} of {len(options):,} shapes were timed"
            note += "." if is_optimal else ", and a local search chose among them."
        if not self._user_gears:
            note += f" The baseline pads every input to {format_shapes(self._largest.shapes)}."
        gears = [options[index] for index in indices]
        return GearChoice(self._create_setting(gears) if len(gears) > 1 else None, note)
