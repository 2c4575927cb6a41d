"""Turns a job with --rank_models or --rank_size into one job per rank."""

from collections.abc import Callable, Iterable

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_SIMULATED_RANKS
from ...data.options.declared_inputs import DeclaredInput, list_symbols
from ...data.options.job import Job
from ...data.options.model_directory import is_model_config
from ...data.options.rank_inputs import assign_input_paths
from ...data.options.shapes import GEAR_FLAGS, format_shapes, parse_shapes
from ...data.vendor.reader import is_vendor_file
from .symbolic_dimensions import resolve_symbolic_dimensions

_CLUSTER_FLAGS = ("topology", "hccl_op_expansion_mode", "hccl_buffsize")


def _reject_flag(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorCode.BAD_FLAG, message)


def check_single_device(job: Job, command: str) -> None:
    if job.rank_size:
        raise _reject_flag(
            f"`npuflow {command}` takes a model for one device. For a cluster, use `npuflow run`."
        )


def check_rank_count(rank_count: int) -> None:
    if rank_count > MAX_SIMULATED_RANKS:
        message = (
            f"The cluster has {rank_count:,} ranks, and npuflow simulates at most {MAX_SIMULATED_RANKS}."
        )
        raise InvalidInputError(
            ErrorCode.TOO_LARGE, f"{message} Use fewer ranks, or `npuflow llm` for an LLM."
        )


def resolve_cluster_job(job: Job) -> Job:
    """Check the flags of a cluster. With --rank_models, set `rank_size`, and `model` to that of rank 0."""
    if models := job.rank_models:
        if job.model not in (None, models[0]) or (job.model and not job.rank_size):
            raise _reject_flag(f"--rank_models lists every rank's model, so remove the model {job.model}.")
        if job.rank_size not in (None, len(models)):
            raise _reject_flag(
                f"--rank_size is {job.rank_size}, but --rank_models lists {len(models)}. Remove it."
            )
        job = job.model_copy(update={"model": models[0], "rank_size": len(models)})
    if not job.rank_size:
        if flags := [flag for flag in _CLUSTER_FLAGS if getattr(job, flag) != Job.model_fields[flag].default]:
            raise _reject_flag(f"--{flags[0]} applies to a cluster. Add --rank_models or --rank_size.")
        return job
    check_rank_count(job.rank_size)
    if flags := [flag for flag in GEAR_FLAGS if getattr(job, flag)]:
        raise _reject_flag(f"--{flags[0]} is not supported for a cluster. Run each shape with --input_shape.")
    for model in models or filter(None, [job.model]):
        if is_vendor_file(model) or model.is_dir() or is_model_config(model):
            raise _reject_flag(f"{model} cannot be the model of a rank. Give an ONNX model or a graph file.")
    return job


def _get_name(assignment: str) -> str:
    return assignment.rpartition("=")[0].strip()


def _select_rank_flags(job: Job, inputs: list[DeclaredInput], all_inputs: list[DeclaredInput]) -> Job:
    """Drop the entries for inputs and dimensions that only other ranks have."""
    foreign_names = {row.name for row in all_inputs} - {row.name for row in inputs}
    foreign_symbols = set(list_symbols(all_inputs)) - set(list_symbols(inputs))
    shapes = {name: dims for name, dims in parse_shapes(job.input_shape).items() if name not in foreign_names}

    def select_assignments(entries: Iterable[str], excluded_names: set[str]) -> tuple[str, ...]:
        return tuple(entry for entry in entries if _get_name(entry) not in excluded_names)

    changes = {
        "input_shape": format_shapes(shapes) or None,
        "dim": select_assignments(job.dim, foreign_symbols),
        "input_value": select_assignments(job.input_value, foreign_names),
    }
    return job.model_copy(update=changes)


def list_model_jobs(job: Job, read_inputs: Callable[[Job], list[DeclaredInput]]) -> list[Job]:
    """Return the job that compiles each rank. It has the rank's shapes, and no file of --input."""
    models = job.rank_models or [job.model_path] * (job.rank_size or 1)
    # Any input data makes the pipeline prepare the weights.
    changes = {
        "rank_models": (),
        "input": None,
        "pure_data_type": "zero" if job.input or job.pure_data_type else None,
    }
    jobs = [job.model_copy(update=changes | {"model": model}) for model in models]
    inputs = [
        read_inputs(rank_job.model_copy(update={"input_shape": None, "dim": (), "input_value": ()}))
        for rank_job in jobs
    ]
    all_inputs, constant_names = (
        [row for rows in inputs for row in rows],
        set(map(_get_name, job.input_value)),
    )
    names = [[row.name for row in rows if row.name not in constant_names] for rows in inputs]
    for rank, paths in enumerate(assign_input_paths(job.input_paths, names)):
        rank_job = _select_rank_flags(jobs[rank], inputs[rank], all_inputs)
        rank_job = rank_job.model_copy(update={"input": ",".join(map(str, paths)) or None})
        jobs[rank] = resolve_symbolic_dimensions(rank_job, inputs[rank]).model_copy(update=changes)
    return jobs
