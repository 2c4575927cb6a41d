"""The memory of a rank, and the tokens that its KV cache holds."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ....data.chips.profiles import Chip
from ....data.chips.topologies import resolve_topology
from ....data.limits import MAX_PARALLEL_SIZE
from ....data.options.llm import LlmJob
from ....data.options.parallelism import Parallelism
from ....data.storage.store import Store
from ...ingest.frontends.huggingface.config import ModelConfig
from ...partition.deployment import ShardedModel
from ...partition.splits import list_splits
from .engine import load_engine_fit
from .results import MemoryParts
from .scheduler import BLOCK_TOKENS, count_blocks
from .step_plans import StepCompiler

_COMMUNICATOR_BYTES = 2 * 200 << 20  # twice the default HCCL_BUFFSIZE
_SERVER_DEVICES = 8
_MAX_TRIED_SPLITS = 100


class MemoryPlan(NamedTuple):
    parts: MemoryParts  # of the stage that holds the fewest blocks
    weight_bytes: int  # of the stage that has the most
    block_count: int
    state_blocks: int  # per request
    shortfall_bytes: int  # 0 if the longest request fits


def shard_model(config: ModelConfig, job: LlmJob, chip: Chip) -> ShardedModel:
    quantization = None if job.quantization == "none" else job.quantization
    return ShardedModel(config, job.parallelism, quantization, chip.family)


def _count_communicators(model: ShardedModel) -> int:
    shard_count, stage_count, replica_count, _ = model.parallelism
    # The replicas of a mixture of experts use a data group and an expert group.
    expert_groups = (
        (replica_count > 1) + (replica_count > 1 and shard_count > 1) if model.config.experts else 0
    )
    return (shard_count > 1) + (stage_count > 1) + expert_groups


def plan_memory(
    model: ShardedModel, job: LlmJob, chip: Chip, activation_bytes: int, request_tokens: int
) -> MemoryPlan:
    """Divide the memory budget as vLLM does. All stages get the number of blocks of the fullest one."""
    fit, stage_plans = load_engine_fit(), []
    visible_bytes = int((job.device_memory_gib or chip.memory_gib - chip.reserved_memory_gib) * 2**30)
    budget_bytes = int(visible_bytes * job.gpu_memory_utilization)
    for stage in range(model.parallelism.pipeline_parallel_size):
        footprint = model.compute_footprint(stage)
        layer_count = sum(count for block, count in model.list_blocks(stage) if block.layer)
        graph_units = 0 if job.graph_mode == "none" else layer_count * model.config.hidden_size
        fixed_parts = {
            "weight_bytes": footprint.weight_bytes,
            "activation_bytes": activation_bytes,
            "runtime_bytes": fit.runtime_bytes,
            "communication_bytes": _count_communicators(model) * _COMMUNICATOR_BYTES,
            "graph_bytes": int(graph_units * fit.graph_bytes_per_unit),
        }
        free_bytes = budget_bytes - sum(fixed_parts.values())
        # A stage that has only linear attention layers has no bytes per token.
        block_bytes = BLOCK_TOKENS * max(footprint.kv_bytes_per_token, 1)
        state_blocks = -(-footprint.state_bytes_per_request // block_bytes)
        shortfall_bytes = max(0, (count_blocks(request_tokens) + state_blocks) * block_bytes - free_bytes)
        parts = MemoryParts(
            visible_bytes=visible_bytes,
            budget_bytes=budget_bytes,
            kv_cache_bytes=max(0, free_bytes),
            **fixed_parts,
        )
        block_count = parts.kv_cache_bytes // block_bytes
        stage_plans.append(
            MemoryPlan(parts, footprint.weight_bytes, block_count, state_blocks, shortfall_bytes)
        )
    fullest = min(
        stage_plans,
        key=lambda plan: (
            -plan.shortfall_bytes,
            plan.block_count / (count_blocks(request_tokens) + plan.state_blocks),
        ),
    )
    return fullest._replace(weight_bytes=max(plan.weight_bytes for plan in stage_plans))


def _iterate_splits(
    config: ModelConfig, least_device_count: float, server_size: int
) -> Iterator[Parallelism]:
    """Yield splits of 1, 2 or 4 devices and of whole servers, smallest first. Of equal sizes, the simplest
    whose tensor group stays in a server comes first."""
    for device_count in (1, 2, 4, *range(_SERVER_DEVICES, MAX_PARALLEL_SIZE + 1, _SERVER_DEVICES)):
        if device_count >= least_device_count:
            splits = list_splits(config, device_count)
            # Replicas of a dense model add no memory for its weights.
            splits = [split for split in splits if config.experts or split.data_parallel_size == 1]
            yield from sorted(
                splits,
                key=lambda split: (
                    split.tensor_parallel_size > server_size,
                    *split[1:3],
                    not split.enable_expert_parallel,
                ),
            )


def find_smallest_deployment(
    config: ModelConfig, job: LlmJob, chip: Chip, store: Store, request_tokens: int
) -> LlmJob | None:
    """Return `job` with the split on the fewest devices that holds the model and its longest request."""
    single_job = job.apply_split(Parallelism())
    parts = plan_memory(shard_model(config, single_job, chip), single_job, chip, 0, request_tokens).parts
    if parts.budget_bytes <= parts.runtime_bytes:
        return None
    server_size = resolve_topology(chip.family, job.topology, None)[0].server_size
    least_device_count = parts.weight_bytes / (parts.budget_bytes - parts.runtime_bytes)
    for split in islice(_iterate_splits(config, least_device_count, server_size), _MAX_TRIED_SPLITS):
        candidate = job.apply_split(split)
        model = shard_model(config, candidate, chip)
        # The activations need a compilation, so the other parts are checked first.
        if not plan_memory(model, candidate, chip, 0, request_tokens).shortfall_bytes:
            activation_bytes = StepCompiler(model, candidate, chip, store).measure_activation_bytes()
            if not plan_memory(model, candidate, chip, activation_bytes, request_tokens).shortfall_bytes:
                return candidate
    return None
