"""How a language model is distributed over ranks, and its quantization schemes. The names are vLLM's."""

from typing import Any, Literal, NamedTuple

LlmQuantization = Literal["w8a8", "w4a8", "w4a16"]


class RankCoordinates(NamedTuple):
    replica: int  # data parallelism
    stage: int  # pipeline parallelism
    shard: int  # tensor parallelism


class Parallelism(NamedTuple):
    """Ranks are numbered as in vLLM: the shard varies fastest, then the stage, then the replica."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False

    @property
    def rank_count(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def expert_rank_count(self) -> int:
        """The ranks that share the routed experts of a layer: all shards of all replicas."""
        return self.tensor_parallel_size * self.data_parallel_size

    def get_rank(self, replica: int = 0, stage: int = 0, shard: int = 0) -> int:
        return (replica * self.pipeline_parallel_size + stage) * self.tensor_parallel_size + shard

    def get_coordinates(self, rank: int) -> RankCoordinates:
        group_index, shard = divmod(rank, self.tensor_parallel_size)
        return RankCoordinates(*divmod(group_index, self.pipeline_parallel_size), shard)

    def list_tensor_group(self, rank: int) -> list[int]:
        replica, stage, _ = self.get_coordinates(rank)
        return [self.get_rank(replica, stage, shard) for shard in range(self.tensor_parallel_size)]

    def list_data_group(self, rank: int) -> list[int]:
        _, stage, shard = self.get_coordinates(rank)
        return [self.get_rank(replica, stage, shard) for replica in range(self.data_parallel_size)]

    def list_expert_group(self, rank: int) -> list[int]:
        return [member for peer in self.list_data_group(rank) for member in self.list_tensor_group(peer)]

    def list_stage_layers(self, layer_count: int, stage: int) -> range:
        """As in vLLM, the stages before the last one take the remaining layers: the last has the head."""
        base_count, remainder = divmod(layer_count, self.pipeline_parallel_size)
        first_larger_stage = self.pipeline_parallel_size - 1 - remainder
        start, stop = (
            index * base_count + min(max(index - first_larger_stage, 0), remainder)
            for index in (stage, stage + 1)
        )
        return range(start, stop)


def read_parallelism(options: Any) -> Parallelism:
    """Return the fields of `options`, such as a `Job`, that have the names of those of `Parallelism`."""
    return Parallelism(*(getattr(options, name) for name in Parallelism._fields))
