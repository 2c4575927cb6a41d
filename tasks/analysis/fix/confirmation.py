"""Simulates the original and the fixed model on the same inputs, and compares their outputs."""

from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.options.shapes import GEAR_FLAGS
from ....data.storage.store import Store
from ....data.tables.graph import Binding
from ....data.tensors.dtypes import is_float, to_numpy_dtype
from ....simulator.host.program import get_largest_shape
from ...execution.jobs import compute_run
from ...execution.runner import UnsavedRun
from ..check.blockers import BLOCKER_CODES
from .rewriter import RewrittenModel

_INPUT_OPTIONS = {"input", "input_shape", "input_fp16_nodes", "input_value", "dim", "gear", *GEAR_FLAGS}
_AIPP_OPTIONS = {"insert_op_conf", "aipp_config", "soc_version"}  # with them, --input holds raw images
_SIMULATION_CODES = {*BLOCKER_CODES, ErrorCode.BAD_DATA, ErrorCode.BAD_INPUT_SHAPE, ErrorCode.NEEDS_INPUT}
_DEFAULT_TOLERANCE = 1e-4
_TOLERANCES: dict[int, float] = {TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 8e-2}


class Confirmation(NamedTuple):
    """The outputs are confirmed to be unchanged if both `difference` and `skip_reason` are empty."""

    sample_count: int = 0
    max_error: float | None = None
    difference: str = ""
    skip_reason: str = ""


class _SimulationError(Exception):
    """The simulator cannot compute the outputs of a model."""


def _get_tolerance(element_types: Collection[int]) -> float:
    """Return the largest error that rounding explains in a model with these `element_types`."""
    return max(
        (_TOLERANCES.get(entry, _DEFAULT_TOLERANCE) for entry in element_types), default=_DEFAULT_TOLERANCE
    )


def measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest error of an element, relative to its magnitude plus the median magnitude.

    Integers, shapes, dtypes, Inf and NaN must be equal. Otherwise the error is infinite.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if not is_float(expected.dtype.name):
        return 0.0 if np.array_equal(actual, expected) else np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    errors, magnitudes = np.abs(actual[is_finite] - expected[is_finite]), np.abs(expected[is_finite])
    typical_magnitude = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 1.0
    return float((errors / (magnitudes + typical_magnitude)).max(initial=0))


def _simulate_model(job: Job, store: Store) -> UnsavedRun:
    try:
        run = compute_run(job, store)
    except InvalidInputError as error:
        if error.code in _SIMULATION_CODES:
            raise _SimulationError(error.message) from error
        raise
    if run.result.errors:
        raise _SimulationError(run.result.errors[0].message)
    return run


def _list_bindings(run: UnsavedRun, direction: str) -> list[Binding]:
    return [binding for binding in run.tables.read_rows(Binding) if binding.direction == direction]


def _generate_samples(job: Job, store: Store, directory: Path) -> Iterator[Job]:
    """Yield `job` with signed inputs, then with positive ones, which suit Log, Sqrt and divisors."""
    bindings, rng = _list_bindings(_simulate_model(job, store), "input"), np.random.default_rng(0)
    if not bindings:
        yield job.model_copy(update={"pure_data_type": "zero"})
        return
    try:
        shapes = [get_largest_shape(binding) for binding in bindings]
    except InvalidInputError as error:
        raise _SimulationError(error.message) from error
    for is_signed in (True, False):
        paths = [directory / f"{is_signed:d}_{index}.npy" for index in range(len(bindings))]
        for binding, shape, path in zip(bindings, shapes, paths, strict=True):
            if is_float(binding.dtype):
                values = rng.standard_normal(shape) if is_signed else rng.uniform(0.05, 1, shape)
            else:  # 0 and 1 suit ids, masks and flags
                values = rng.integers(0, 2, shape) if is_signed else np.ones(shape)
            np.save(path, np.asarray(values).astype(binding.dtype))
        yield job.model_copy(update={"input": ",".join(map(str, paths))})


def _iterate_outputs(run: UnsavedRun) -> Iterator[tuple[str, np.ndarray]]:
    dtypes = {binding.name: to_numpy_dtype(binding.dtype) for binding in _list_bindings(run, "output")}
    for output in run.result.outputs:
        array = np.load(run.files[output.path])
        # NumPy saves extension dtypes as raw bytes.
        yield output.name, array.view(dtypes[output.name]) if array.dtype.kind == "V" else array


def _compare_samples(
    samples: Iterator[Job], fixed_path: Path, rewritten: RewrittenModel, store: Store
) -> Confirmation:
    sample_count, max_error, failure = 0, 0.0, None
    tolerance = _get_tolerance(rewritten.element_types)
    has_evidence: dict[str, bool] = {}  # by output name
    for job in samples:
        try:
            original = _simulate_model(job, store)
        except _SimulationError as error:
            failure = error  # a generated sample may be invalid for this model
            continue
        try:
            fixed = _simulate_model(job.model_copy(update={"model": fixed_path}), store)
        except _SimulationError as error:
            return Confirmation(difference=f"The original model runs, but the fixed one does not: {error}")
        for (name, expected), (_, actual) in zip(
            _iterate_outputs(original), _iterate_outputs(fixed), strict=True
        ):
            if (output_error := measure_error(actual, expected)) > tolerance:
                return Confirmation(
                    difference=f"After the rewrites, output {name!r} has a relative error of "
                    f"{output_error:.2g}. The limit is {tolerance:g}."
                )
            max_error = max(max_error, output_error)
            # An empty output, such as a list of detections, does not test the arithmetic of an expansion.
            has_values = bool(np.isfinite(expected).any()) if expected.size else not rewritten.has_expansions
            has_evidence[name] = has_evidence.get(name, False) or has_values
        sample_count += len(original.result.outputs) // len(_list_bindings(original, "output"))
    if not sample_count:
        raise failure or _SimulationError("It has no outputs.")
    if names := [name for name, has_values in has_evidence.items() if not has_values]:
        reason = f"Output {names[0]!r} has no finite value for these inputs. Pass real data with --input."
        return Confirmation(sample_count, max_error, skip_reason=reason)
    return Confirmation(sample_count, max_error)


def confirm_outputs(job: Job, fixed_path: Path, rewritten: RewrittenModel, store: Store) -> Confirmation:
    """Compare every output of the two models in their own dtypes, on `job.input` or on seeded inputs."""
    names = _INPUT_OPTIONS | _AIPP_OPTIONS if job.input and job.insert_op_conf else _INPUT_OPTIONS
    options = job.model_dump(include=names, exclude_defaults=True)
    job = Job(model=job.model, precision_mode_v2="origin", **options)
    with TemporaryDirectory() as directory:
        samples = iter([job]) if job.input else _generate_samples(job, store, Path(directory))
        try:
            return _compare_samples(samples, fixed_path, rewritten, store)
        except _SimulationError as error:
            return Confirmation(skip_reason=f"npuflow cannot run the original model. {error}")
