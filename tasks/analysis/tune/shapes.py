"""The input shapes of the baseline, and the batch sizes that the search may try."""

import re
from contextlib import suppress
from typing import NamedTuple

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.assignments import parse_dim_sizes, parse_input_values
from ....data.options.declared_inputs import DeclaredInput
from ....data.options.job import Job
from ....data.options.shapes import ANY_SIZE, GEAR_FLAGS, Shapes, format_shapes, parse_shapes
from ....data.options.tune import TuneJob
from ...execution.symbolic_dimensions import resolve_symbolic_dimensions
from .settings import Dimension, Setting

DEFAULT_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_SEQUENCE_SYMBOL = re.compile(r"seq|len|time|frame|step|token|height|width|^[thwls]$", re.IGNORECASE)


class ShapeChoices(NamedTuple):
    job: Job  # of the baseline, with every shape in --input_shape
    settings: list[Setting]
    accuracy_job: Job | None = None  # accepts the user's --input, if `job` may not
    note: str = ""  # an assumption of the baseline, or why the batch size is not searched


def _find_batch_axes(inputs: list[DeclaredInput], shapes: Shapes) -> dict[str, list[int]]:
    """Return the axes of each input that have the batch size, which is axis 0 of the first input."""
    if not inputs or not inputs[0].shape:
        return {}
    if inputs[0].shape[0] >= 0:
        size = shapes.get(inputs[0].name, inputs[0].shape)[:1]
        return {
            declared.name: [0] for declared in inputs if shapes.get(declared.name, declared.shape)[:1] == size
        }
    if _SEQUENCE_SYMBOL.search(symbol := inputs[0].get_symbol(0)) and "batch" not in symbol.lower():
        return {}
    axes = {
        declared.name: [
            axis
            for axis, size in enumerate(declared.shape)
            if size < 0
            and (declared.get_symbol(axis) == symbol != "" or not (axis or declared.get_symbol(0)))
        ]
        for declared in inputs
    }
    return {name: indices for name, indices in axes.items() if indices}


def _set_batch_size(
    job: Job, inputs: list[DeclaredInput], axes: dict[str, list[int]], batch_size: int
) -> Job | None:
    """Return `job` with `batch_size` on `axes`, or None if another dimension of those inputs has no size."""
    shapes, dim_sizes = parse_shapes(job.input_shape), parse_dim_sizes(job.dim)
    for declared in inputs:
        dims = shapes.get(declared.name) or declared.substitute_symbols(dim_sizes)
        if declared.name in axes:
            dims = [batch_size if axis in axes[declared.name] else dim for axis, dim in enumerate(dims)]
            if None in dims:
                return None
            shapes[declared.name] = tuple(dim for dim in dims if dim is not None)
    return job.model_copy(update={"input_shape": format_shapes(shapes), "dim": ()})


def _create_batch_setting(job: Job, batch_size: int, is_override: bool) -> Setting:
    interface = f"Each call takes a batch of {batch_size:,}."
    if is_override:
        interface += " This overrides the size that the model declares, so its samples must be independent."
    return Setting(
        Dimension.SHAPE,
        f"batch {batch_size}",
        {"input_shape": job.input_shape},
        "The samples of a batch share each kernel launch and each read of the weights.",
        {"interface": interface},
        affects_values=is_override,
        overrides_batch_size=is_override,
    )


def fit_shapes_to_input(job: Job, inputs: list[DeclaredInput]) -> Job:
    """Return `job` with the static shapes of its --input files, or unchanged if they do not give them."""
    shapes = parse_shapes(job.input_shape)
    static_shapes = {name: dims for name, dims in shapes.items() if ANY_SIZE not in dims}
    with suppress(InvalidInputError):
        unsized_job = job.model_copy(update={"input_shape": format_shapes(static_shapes)})
        fitted_job = resolve_symbolic_dimensions(unsized_job, inputs)
        if parse_shapes(fitted_job.input_shape).keys() >= shapes.keys() - static_shapes.keys():
            return fitted_job
    return job


def resolve_shapes(options: TuneJob, job: Job, declared_inputs: list[DeclaredInput]) -> ShapeChoices:
    """Resolve the shapes as `run` does. A batch dimension that has no size gets the smallest batch size."""
    flag_shapes, dim_sizes = parse_shapes(job.input_shape), parse_dim_sizes(job.dim)
    job = resolve_symbolic_dimensions(job, declared_inputs)
    if any(getattr(job, flag) for flag in GEAR_FLAGS):
        return ShapeChoices(job, [])
    inputs = [entry for entry in declared_inputs if entry.name not in parse_input_values(job.input_value)]
    shapes, sizes, note = parse_shapes(job.input_shape), options.requested_batch_sizes, ""
    if not (axes := _find_batch_axes(inputs, shapes)):
        if sizes:
            names = "; ".join(map(str, inputs))
            message = f"--batch_sizes needs a batch axis, and the first input has none ({names}). Remove it."
            raise InvalidInputError(ErrorCode.BAD_FLAG, message)
        return ShapeChoices(job, [])
    first = inputs[0]
    is_override = first.shape[0] >= 0
    is_fixed = first.name in flag_shapes or first.get_symbol(0) in dim_sizes
    # A size of -1 has no latency without an input.
    is_unbounded = shapes.get(first.name, ())[:1] == (ANY_SIZE,)
    is_unsized = is_unbounded and (bool(sizes) or options.objective == "throughput" or not job.input)
    accuracy_job = fit_shapes_to_input(job, declared_inputs) if is_unsized and job.input else None
    if is_unsized or not (is_override or is_fixed or first.name in shapes):
        batch_size, is_fixed = min(sizes, default=1), False
        if not (sized := _set_batch_size(job, inputs, axes, batch_size)):
            return ShapeChoices(job, [])  # the `lower` stage names the dimensions that have no size
        job, note = sized, f"No flag sets the batch size of {first}, so the baseline uses {batch_size:,}."
    if not sizes and options.objective == "throughput":
        if is_fixed:
            note = "--input_shape or --dim fixes the batch size. To search it, pass --batch_sizes."
        elif is_override and (first.shape[0] != 1 or len(first.shape) < 2):
            note = f"Input {first} has a static batch size. To override it, pass --batch_sizes."
        else:
            sizes = DEFAULT_BATCH_SIZES
    baseline_size = parse_shapes(job.input_shape).get(first.name, first.shape)[:1]
    settings = [
        _create_batch_setting(sized, size, is_override)
        for size in sizes
        if (size,) != baseline_size and (sized := _set_batch_size(job, inputs, axes, size))
    ]
    return ShapeChoices(job, settings, accuracy_job, note)
