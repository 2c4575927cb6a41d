"""Which part of each axis one rank holds, and the collectives that it can issue."""

from typing import Any, Literal

from ...data.options.parallelism import Parallelism
from ..ingest.frontends.huggingface.graph import Axis, Dim, Extent, Interval, StepGraph, get_size

GroupName = Literal["tensor", "data", "expert"]


class RankPlacement:
    def __init__(self, parallelism: Parallelism, rank: int) -> None:
        self.parallelism, self.rank = parallelism, rank
        self.replica, self.stage, self.shard = parallelism.get_coordinates(rank)
        self.groups: dict[GroupName, list[int]] = {
            "tensor": parallelism.list_tensor_group(rank),
            "data": parallelism.list_data_group(rank),
            "expert": parallelism.list_expert_group(rank),
        }

    def select_units(self, axis: Axis) -> range:
        """Return the units of `axis` on this rank. Those of the vocabulary may extend past its end."""
        group = self.groups["expert" if axis.kind in ("experts", "expert_channels") else "tensor"]
        whole_kind = "expert_channels" if self.parallelism.enable_expert_parallel else "experts"
        if axis.kind == whole_kind:
            return range(axis.unit_count)
        index, part_size = group.index(self.rank), -(-axis.unit_count // len(group))
        if axis.kind == "kv_heads" and axis.unit_count < len(group):
            index //= len(group) // axis.unit_count
        return range(index * part_size, (index + 1) * part_size)

    def resolve_dim(self, dim: Dim | Any) -> Interval | Any:
        """Return this rank's interval of an `Extent`. Any other value is returned unchanged."""
        if not isinstance(dim, Extent):
            return dim
        units = self.select_units(dim.axis)
        start = dim.compute_size(units.start)
        return Interval(start, start + dim.compute_size(len(units)), get_size(dim))

    def apply_collective(self, graph: StepGraph, op: str, tensor: str, group_name: GroupName) -> str:
        """Return the result of the collective `op`, which is `tensor` itself in a group of one rank."""
        ranks = self.groups[group_name]
        if len(ranks) == 1:
            return tensor
        name = f"{tensor}/{op.removeprefix('Hcom')}"
        return graph.apply_op(name, op, tensor, group=f"{group_name}_{ranks[0]}", group_ranks=ranks)

    def describe_transfer(self, source_stage: int) -> dict[str, Any]:
        """Return the attributes of the communicator between this rank's peers in two consecutive stages."""
        ranks = [self.parallelism.get_rank(self.replica, source_stage + step, self.shard) for step in (0, 1)]
        return {"group": f"pipeline_{ranks[0]}", "group_ranks": ranks}
