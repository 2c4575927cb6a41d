"""The host's view of the lowered graph: each node's kernel, operands and tiling context."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from ...data.chips.profiles import Chip
from ...data.layouts.collectives import Collective
from ...data.options.job import Job
from ...data.tables.base import NONE, Tables
from ...data.tables.control_flow import ControlFlow
from ...data.tables.graph import KernelCode, Node, NodeTiling, Tensor
from ..ops.base import Operand
from ..ops.hccl.definition import describe_collective
from ..ops.kernel.definition import Kernel, decode_kernel
from ..ops.kernel.workload import Workload
from ..ops.tiling.context import TilingContext, build_context


def create_operand(tensor: Tensor) -> Operand:
    data = tensor.value if tensor.has_value else None
    return Operand(tensor.shape, tensor.dtype, tensor.format, tensor.groups, data)


class HostGraph:
    """Tables are read when first needed."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    @cached_property
    def nodes(self) -> list[Node]:
        return self.tables.read_rows(Node)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return self.tables.read_rows(Tensor)

    @cached_property
    def _tensor_buffers(self) -> list[int]:
        return [tensor.buffer for tensor in self.tensors]

    @cached_property
    def tilings(self) -> list[NodeTiling]:
        return self.tables.read_rows(NodeTiling)

    @cached_property
    def members(self) -> defaultdict[int, list[Node]]:
        """Each graph's nodes, in topological order."""
        members = defaultdict(list)
        for node in self.nodes:
            members[node.graph].append(node)
        return members

    @cached_property
    def control_flow(self) -> dict[int, ControlFlow]:
        """The control-flow rows by node id. The table is optional."""
        rows = self.tables.read_rows(ControlFlow) if self.tables.has_table(ControlFlow) else ()
        return {row.node: row for row in rows}

    def get_trip_count(self, node: Node) -> int:
        """Return the constant trip count of a While node, or NONE."""
        row = self.control_flow.get(node.id)
        return row.trip_count if row and not row.limit_tensors else NONE

    def iterate_nested_nodes(self, node: Node) -> Iterator[Node]:
        """Yield `node`, then all nodes of its subgraphs, recursively."""
        yield node
        for graph in node.subgraphs:
            for inner in self.members[graph]:
                yield from self.iterate_nested_nodes(inner)

    def get_kernel(self, node: Node) -> Kernel:
        return decode_kernel(self.tables.read_rows(KernelCode)[node.kernel].code)

    def get_operands(self, tensors: tuple[int, ...]) -> tuple[Operand, ...]:
        return tuple(create_operand(self.tensors[tensor]) for tensor in tensors)

    def get_collective(self, node: Node) -> Collective | None:
        """Return the collective of `node`, if it is one among the ranks of a cluster."""
        if node.engine != "hccl" or node.kernel == NONE:
            return None
        return describe_collective(self.get_kernel(node), self.get_operands(node.inputs + node.outputs))

    def compute_communication_bytes(self) -> int:
        """Return the size of the buffers of all communicators that the plan uses."""
        communicators = {row.communicator for row in map(self.get_collective, self.nodes) if row}
        return sum(communicator.buffer_bytes for communicator in communicators)

    def get_workload(self, node: Node) -> Workload:
        return Workload(
            self.get_kernel(node), self.get_operands(node.inputs), self.get_operands(node.outputs)
        )

    def build_tiling_context(self, node: Node, chip: Chip, job: Job) -> TilingContext:
        """The node's hints override the job's `deterministic` and `deterministic_level`."""
        hints = node.scheduling_hints
        return build_context(
            node.name,
            self.get_kernel(node),
            chip,
            self.get_operands(node.inputs),
            self.get_operands(node.outputs),
            job.deterministic if hints.deterministic is None else hints.deterministic,
            job.deterministic_level if hints.deterministic_level is None else hints.deterministic_level,
            hints.infer_depends,
        )

    def get_workspace_buffers(self, node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the node's workspaces, and its overflow flag's buffer if it has one."""
        buffers = self.tilings[node.id].workspaces
        if buffers and self.get_kernel(node).has_overflow_flag:
            return buffers[:-1], buffers[-1:]
        return buffers, ()

    def list_accessed_buffers(self, node: Node) -> tuple[list[int], list[int]]:
        """Return the buffers that the node's own task reads, and those that it writes."""
        if node.engine == "local":
            return [], []
        buffers = self._tensor_buffers
        reads = [buffers[tensor] for tensor in node.inputs]
        if node.subgraphs or node.engine == "host":
            return reads, []
        writes = [buffers[tensor] for tensor in node.outputs]
        writes += self.tilings[node.id].workspaces
        return reads, writes
