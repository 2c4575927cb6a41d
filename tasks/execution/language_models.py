"""Jobs whose model is a Hugging Face directory: their checks, their defaults and one job per rank."""

from math import prod

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_STEP_TOKENS, check_limit
from ...data.options.assignments import parse_dim_sizes
from ...data.options.declared_inputs import DeclaredInput
from ...data.options.input_files import list_input_files, read_npy_shape
from ...data.options.job import Job
from ...data.options.parallelism import Parallelism, read_parallelism
from ...data.options.shapes import parse_shapes
from .symbolic_dimensions import resolve_symbolic_dimensions

_INPUT_NAME = "input_ids"
_DEFAULT_SIZES = {"batch": 1, "sequence": 128}
_ONNX_FLAGS = (
    "dynamic_batch_size", "dynamic_image_size", "dynamic_dims", "insert_op_conf", "input_value", "framework",
    "rank_models",
)  # fmt: skip


def _reject_flag(message: str) -> InvalidInputError:
    return InvalidInputError(ErrorCode.BAD_FLAG, message)


def check_no_language_model_flags(job: Job) -> None:
    """Raise if `job`, whose model is of another kind, has a flag that only a Hugging Face model takes."""
    flags = [flag for flag, default in Parallelism._field_defaults.items() if getattr(job, flag) != default]
    if job.partition_rank is not None:
        flags.append("partition_rank")
    if flags:
        raise _reject_flag(
            f"--{flags[0]} needs a Hugging Face directory or config.json as the model. To run ONNX models or "
            "graph files on several devices, use --rank_models."
        )
    if job.quantization not in (None, "int8"):
        raise _reject_flag(
            f"--quantization {job.quantization} needs a Hugging Face directory or config.json as the model. "
            "For an ONNX model, use --quantization int8."
        )


def _check_flags(job: Job, rank_count: int) -> None:
    for flag in (*_ONNX_FLAGS, *(["out_nodes"] if rank_count > 1 else [])):
        if getattr(job, flag, None):
            raise _reject_flag(f"--{flag} does not apply to this Hugging Face model. Remove it.")
    if job.quantization == "int8":
        raise _reject_flag("--quantization int8 is for ONNX models. Valid values here: w8a8, w4a8, w4a16.")
    if job.rank_size not in (None, rank_count):
        raise _reject_flag(
            f"--rank_size is {job.rank_size}, but the parallel sizes give {rank_count} ranks. Remove it."
        )
    if job.partition_rank is not None:
        if job.partition_rank >= rank_count:
            raise _reject_flag(
                f"--partition_rank is {job.partition_rank}. Valid values: 0 to {rank_count - 1}."
            )
        if job.input or job.pure_data_type:
            raise _reject_flag("--partition_rank times one rank, but outputs need all of them. Remove it.")


def _resolve_input_shape(job: Job) -> Job:
    """Return `job` with a static --input_shape: [batch, sequence], or [sequence] for one request."""
    shape = parse_shapes(job.input_shape).get(_INPUT_NAME)
    first_file = list_input_files(job.input_paths[0])[0] if job.input_paths else None
    if shape is None and first_file and first_file.suffix.lower() == ".npy" and first_file.is_file():
        shape = read_npy_shape(first_file)
    symbols = ("sequence",) if shape and len(shape) == 1 else tuple(_DEFAULT_SIZES)
    if shape is None:
        given_sizes = parse_dim_sizes(job.dim)
        defaults = (f"{name}={size}" for name, size in _DEFAULT_SIZES.items() if name not in given_sizes)
        job = job.model_copy(update={"dim": (*job.dim, *defaults)})
    job = resolve_symbolic_dimensions(job, [DeclaredInput(_INPUT_NAME, True, (-1,) * len(symbols), symbols)])
    shape = parse_shapes(job.input_shape).get(_INPUT_NAME, ())
    sizes = [dim for dim in shape if isinstance(dim, int) and dim > 0]
    if not len(shape) == len(sizes) == len(symbols):
        raise InvalidInputError(
            ErrorCode.BAD_INPUT_SHAPE,
            f"{_INPUT_NAME} has shape [{', '.join(map(str, shape))}]. It must be [batch, sequence] or "
            "[sequence], with static sizes above 0.",
        )
    check_limit("The number of tokens in one step", prod(sizes), MAX_STEP_TOKENS)
    return job


def resolve_language_model_job(job: Job) -> Job:
    """Check the flags. The default precision mode is origin: the model's dtype, as in a serving engine."""
    from ..ingest.frontends.huggingface.config import read_model_config
    from ..partition.splits import check_split

    parallelism = read_parallelism(job)
    check_split(read_model_config(job.model_path), parallelism)
    _check_flags(job, parallelism.rank_count)
    changes: dict[str, object] = {"rank_size": parallelism.rank_count} if parallelism.rank_count > 1 else {}
    if "precision_mode_v2" not in job.model_fields_set:
        changes["precision_mode_v2"] = "origin"
    return _resolve_input_shape(job.model_copy(update=changes))


def list_rank_jobs(job: Job) -> list[Job]:
    return [
        job.model_copy(update={"partition_rank": rank}) for rank in range(read_parallelism(job).rank_count)
    ]
