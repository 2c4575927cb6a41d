"""Which parallel sizes a model allows. The rules are vLLM's, so that a valid split can also be deployed."""

from collections.abc import Iterator
from typing import NamedTuple

from ...data.errors import ErrorCode, InvalidInputError
from ...data.limits import MAX_PARALLEL_SIZE
from ...data.options.parallelism import Parallelism
from ..ingest.frontends.huggingface.config import GroupedAttention, ModelConfig


class _Constraint(NamedTuple):
    field: str
    unit_count: int
    allows_replication: bool = False  # several ranks may hold the same element

    def is_satisfied(self, rank_count: int) -> bool:
        return self.unit_count % rank_count == 0 or (
            self.allows_replication and rank_count % self.unit_count == 0
        )


def _iterate_tensor_constraints(config: ModelConfig) -> Iterator[_Constraint]:
    yield _Constraint("num_attention_heads", config.attention.head_count)
    if isinstance(config.attention, GroupedAttention):
        yield _Constraint("num_key_value_heads", config.attention.kv_head_count, allows_replication=True)
    if config.linear_attention:
        yield _Constraint("linear_num_key_heads", config.linear_attention.key_head_count)
    yield _Constraint("intermediate_size", config.intermediate_size)
    if config.experts:
        yield _Constraint("the intermediate size of the shared experts", config.experts.shared_size)


def _find_tensor_violation(config: ModelConfig, size: int) -> str | None:
    for constraint in _iterate_tensor_constraints(config):
        if not constraint.is_satisfied(size):
            relation = (
                "is neither a divisor nor a multiple of"
                if constraint.allows_replication
                else "does not divide"
            )
            return f"{relation} {constraint.field} ({constraint.unit_count})"
    if -(-config.vocab_size // size) * (size - 1) >= config.vocab_size:
        return f"leaves a rank with no part of vocab_size ({config.vocab_size})"
    return None


def _format_sizes(sizes: Iterator[int]) -> str:
    return ", ".join(map(str, sizes))


def _find_expert_violation(config: ModelConfig, parallelism: Parallelism) -> str | None:
    experts, rank_count = config.experts, parallelism.expert_rank_count
    if not experts:
        if parallelism.enable_expert_parallel:
            return (
                f"--enable_expert_parallel needs a mixture of experts, and this {config.model_type} model "
                "has no experts (num_experts). Remove the flag."
            )
        return None
    field, count, remedy = experts.count_field, experts.expert_count, ""
    if not parallelism.enable_expert_parallel:
        field, count = experts.size_field, experts.intermediate_size
        remedy = " With --enable_expert_parallel, each rank holds whole experts instead."
    if count % rank_count == 0:
        return None
    valid_sizes = (size for size in range(1, min(count, MAX_PARALLEL_SIZE) + 1) if count % size == 0)
    return (
        f"The experts are divided over --tensor_parallel_size x --data_parallel_size = {rank_count} ranks, "
        f"which does not divide {field} ({count}). Valid products: {_format_sizes(valid_sizes)}.{remedy}"
    )


def _find_violation(config: ModelConfig, parallelism: Parallelism) -> str | None:
    for flag, size in zip(Parallelism._fields, parallelism[:3], strict=False):
        if not 1 <= size <= MAX_PARALLEL_SIZE:
            return f"--{flag} is {size}. Valid values: 1 to {MAX_PARALLEL_SIZE:,}."
    if violation := _find_tensor_violation(config, parallelism.tensor_parallel_size):
        sizes = range(1, min(config.attention.head_count, MAX_PARALLEL_SIZE) + 1)
        valid_sizes = (
            size
            for size in sizes
            if not _find_tensor_violation(config, size)
            and not (
                config.experts
                and _find_expert_violation(
                    config, Parallelism(size, 1, 1, parallelism.enable_expert_parallel)
                )
            )
        )
        return (
            f"--tensor_parallel_size {parallelism.tensor_parallel_size} {violation}. "
            f"Valid values: {_format_sizes(valid_sizes)}."
        )
    if parallelism.pipeline_parallel_size > config.layer_count:
        return (
            f"--pipeline_parallel_size {parallelism.pipeline_parallel_size} exceeds num_hidden_layers "
            f"({config.layer_count}). Valid values: 1 to {config.layer_count}."
        )
    return _find_expert_violation(config, parallelism)


def check_split(config: ModelConfig, parallelism: Parallelism) -> None:
    if violation := _find_violation(config, parallelism):
        raise InvalidInputError(ErrorCode.BAD_FLAG, violation)


def list_splits(config: ModelConfig, device_count: int) -> list[Parallelism]:
    """Return every valid and distinct split that has `device_count` ranks."""
    divisors = [
        size for size in range(1, min(device_count, MAX_PARALLEL_SIZE) + 1) if device_count % size == 0
    ]
    candidates = (
        Parallelism(shard_count, stage_count, device_count // (shard_count * stage_count), uses_experts)
        for shard_count in divisors
        for stage_count in divisors
        if device_count % (shard_count * stage_count) == 0
        for uses_experts in ((False, True) if stage_count < device_count else (False,))
    )
    return [parallelism for parallelism in candidates if not _find_violation(config, parallelism)]
