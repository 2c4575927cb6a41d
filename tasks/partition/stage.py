"""The `ingest` stage of a Hugging Face model: one rank's part of one prefill step becomes source tables."""

from math import prod

import numpy as np

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.input_files import list_input_files
from ...data.options.job import Job
from ...data.options.parallelism import read_parallelism
from ...data.options.shapes import parse_shapes
from ...data.tables.findings import Finding
from ..ingest.frontends.huggingface.checkpoint import Checkpoint, convert_graph
from ..ingest.frontends.huggingface.config import ModelConfig, read_model_config
from ..ingest.frontends.huggingface.decoder import INPUT_NAME, build_prefill_graph, list_layer_blocks
from ..ingest.frontends.huggingface.graph import Input
from ..ingest.stage import write_source_tables
from ..stage import StageContext
from .deployment import resolve_quantization, select_half_dtype
from .placement import RankPlacement
from .ranks import partition_graph
from .replicas import count_replica_requests

_TIMING_REMEDY = "Remove --input and --pure_data_type for time and memory only"


def _check_token_ids(job: Job, vocab_size: int) -> str:
    """Return the dtype of the ids. Under tensor parallelism, an invalid id would silently select zeros."""
    dtypes = []
    for path in (file for entry in job.input_paths for file in list_input_files(entry)):
        try:
            is_raw = path.suffix.lower() == ".bin"
            token_ids = np.fromfile(path, np.int64) if is_raw else np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            message = f"{path} is not a complete numeric .npy file ({error}). Save it with numpy.save."
            raise InvalidInputError(ErrorCode.BAD_INPUT_FILE, message) from error
        if token_ids.dtype.kind not in "iu":
            message = f'{path} holds {token_ids.dtype}, not token ids. Save it with .astype("int64").'
            raise InvalidInputError(ErrorCode.WRONG_INPUT_TYPE, message)
        if (invalid_ids := token_ids[(token_ids < 0) | (token_ids >= vocab_size)]).size:
            raise InvalidInputError(
                ErrorCode.BAD_DATA,
                f"{path} has the token id {invalid_ids[0]}, and vocab_size allows 0 to {vocab_size - 1}. "
                "Use this model's tokenizer.",
            )
        dtypes.append(token_ids.dtype.name)
    return dtypes[0] if dtypes else "int64"


def _open_checkpoint(job: Job, config: ModelConfig) -> Checkpoint:
    if not config.supports_numerics:
        message = f"npuflow computes no outputs for model_type {config.model_type}. {_TIMING_REMEDY}."
        raise InvalidInputError(ErrorCode.UNSUPPORTED_OP, message)
    if config.quantization or config.quantization_error:
        raise InvalidInputError(
            ErrorCode.UNSUPPORTED_TYPE,
            f"{job.model_path} describes a quantized checkpoint (quantization_config or quantize), for which "
            f"npuflow computes no outputs. {_TIMING_REMEDY}, or use the unquantized checkpoint.",
        )
    return Checkpoint(job.model_path, config)


def run(context: StageContext) -> None:
    job, family = context.job, context.chip.family
    config, parallelism = read_model_config(job.model_path), read_parallelism(job)
    checkpoint = _open_checkpoint(job, config) if job.input_paths or job.pure_data_type else None
    shape = tuple(dim for dim in parse_shapes(job.input_shape)[INPUT_NAME] if isinstance(dim, int))
    token_ids = Input(INPUT_NAME, _check_token_ids(job, config.vocab_size), shape)
    is_float32 = job.precision_mode_v2 == "fp32" or config.dtype == "float32"
    graph = build_prefill_graph(
        config,
        list_layer_blocks(config, resolve_quantization(config, job.quantization)),
        request_count=count_replica_requests(prod(shape[:-1]), parallelism.data_parallel_size),
        length=shape[-1],
        dtype="float32" if is_float32 else select_half_dtype(config, family),
    )
    placement = RankPlacement(parallelism, job.partition_rank or 0)
    rank_graph = partition_graph(
        graph, placement, token_ids, config.layer_count, family, assumes_uniform_routing=not checkpoint
    )

    notes, warnings = [], list(config.notes)
    if not job.input_paths:
        notes.append(
            f"This is one prefill step for {INPUT_NAME} {list(shape)}. To change that shape, pass "
            "--dim batch=SIZE and --dim sequence=SIZE. `npuflow llm` predicts serving latency."
        )
    if shape[-1] > (config.max_position_embeddings or shape[-1]) and config.rope.rope_type == "default":
        warnings.append(
            f"The {shape[-1]:,} tokens exceed max_position_embeddings ({config.max_position_embeddings:,})."
        )
    if checkpoint and any(node.op == "HcomAllToAll" for node in rank_graph.nodes):
        notes.append(
            "Messages between experts have their worst-case size, so that any routing gives correct outputs. "
            "Without --input and --pure_data_type, latency and memory are those of uniform routing."
        )
    if checkpoint and (unused_names := checkpoint.list_unused_tensors(graph)):
        warnings.append(
            f"The configuration does not use {len(unused_names):,} of the checkpoint's tensors, such as "
            f"{unused_names[0]!r}. Check that config.json and the weights are of the same model."
        )
    findings = [Finding(ErrorCode.ASSUMED_SEMANTICS, "warning", message) for message in warnings]
    findings += [Finding(ErrorCode.ASSUMED_SEMANTICS, "note", message) for message in notes]
    model = checkpoint.bind_weights(rank_graph) if checkpoint else convert_graph(rank_graph)
    write_source_tables(context, model, findings=findings)
