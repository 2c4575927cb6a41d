"""Computes a tiling context and result for each kernel, and builds the tiling resource table."""

from typing import Any, NamedTuple

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.layouts.run_info import RunInfo
from ...data.options.job import Job
from ...data.tables.base import NONE
from ...data.tables.graph import Buffer, Node, NodeTiling
from ...data.tables.plan_kind import PlanKind
from ...data.tables.program import SavedTiling
from ...simulator.host.graph import HostGraph
from ...simulator.host.tiling_resources import TiledNode, TilingResources
from ...simulator.ops.base import Invalid, Operand
from ...simulator.ops.cost import Cost, estimate_copy_cost, estimate_cpu_cost, estimate_kernel_cost
from ...simulator.ops.hccl.algorithms import compute_workspace_size
from ...simulator.ops.hccl.cost import estimate_collective_cost
from ...simulator.ops.kernel.definition import Kernel
from ...simulator.ops.pseudo import get_pseudo_op
from ...simulator.ops.tiling.context import derive_clean_context, run_clean_tiling, run_tiling
from ...simulator.ops.user_ops import NodeErrorContext
from ..common.estimates import with_cost
from ..stage import StageContext

_FLAG_BYTES = 32


class _TilingResult(NamedTuple):
    row: NodeTiling
    workspace_sizes: tuple[int, ...] = ()
    run_info: RunInfo | None = None
    memset_run_info: RunInfo | None = None


def _format_slot(slot: Any) -> str:
    if isinstance(slot, Operand):
        value = "" if slot.data is None else f" on host: {slot.value.ravel()[:8].tolist()}"
        return f"{slot.dtype} {list(slot.shape)} as {slot.format} {list(slot.storage_shape)}{value}"
    if isinstance(slot, Kernel):
        return f"compile info: {'+'.join(step.op for step in slot.steps)}"
    return f"platform: {slot.name}" if hasattr(slot, "name") else "null" if slot is None else str(slot)


class _Tiler:
    def __init__(self, graph: HostGraph, buffers: list[Buffer], chip: Chip, job: Job) -> None:
        self.graph, self.chip, self.job = graph, chip, job
        self._is_weight = [buffers[tensor.buffer].space == "weight" for tensor in graph.tensors]
        key_ids: dict[object, int] = {}
        self._tensor_keys = [
            key_ids.setdefault((tensor.shape, tensor.has_value, tensor.value, is_weight), len(key_ids))
            for tensor, is_weight in zip(graph.tensors, self._is_weight, strict=True)
        ]
        self._cache: dict[object, _TilingResult] = {}
        self.has_dynamic_shapes = graph.tables.plan_kind is PlanKind.DYNAMIC_SHAPES

    def tile_node(self, node: Node) -> _TilingResult:
        """Equal nodes share one result, which the resource table then stores once."""
        if node.kernel == NONE:
            return _TilingResult(NodeTiling(node.id))
        if self.has_dynamic_shapes:  # the host tiles at each launch
            return _TilingResult(NodeTiling(node.id, self.chip.overheads.kernel, block_dim=1))
        tensor_keys = [self._tensor_keys[tensor] for tensor in node.inputs + node.outputs]
        key = (node.kernel, node.engine, node.hints, *tensor_keys)
        if key not in self._cache:
            is_weight = tuple(self._is_weight[tensor] for tensor in node.inputs)
            try:
                with NodeErrorContext(node.name):
                    self._cache[key] = (
                        self._tile_kernel(node, is_weight)
                        if node.engine == "aicore"
                        else self._estimate_untiled_node(node)
                    )
            except (Invalid, DeviceFaultError) as error:
                message = f"Node {node.name!r} ({node.op}) cannot be tiled: {error}. Correct the node."
                raise InvalidInputError(ErrorCode.BAD_NODE, message) from error
        return self._cache[key]

    def _estimate_untiled_node(self, node: Node) -> _TilingResult:
        if collective := self.graph.get_collective(node):
            row = with_cost(NodeTiling(NONE), estimate_collective_cost(collective, self.chip))
            workspace_size = compute_workspace_size(collective)
            return _TilingResult(row, (workspace_size,) if workspace_size else ())
        workload = self.graph.get_workload(node)
        if node.engine in ("rts", "hccl"):
            cost = estimate_copy_cost(2 * workload.outputs[0].nbytes, self.chip)
            workspace_sizes = (_FLAG_BYTES,) if node.engine == "hccl" else ()
            return _TilingResult(with_cost(NodeTiling(NONE), cost), workspace_sizes)
        cost = estimate_cpu_cost(workload.scalar_work, self.chip, on_host=node.engine == "host_cpu")
        return _TilingResult(with_cost(NodeTiling(NONE, block_dim=1), cost))

    def _tile_kernel(self, node: Node, is_weight: tuple[bool, ...]) -> _TilingResult:
        context = self.graph.build_tiling_context(node, self.chip, self.job)
        workload, tiles, run_info = run_tiling(context)
        workload.check_tiles(tiles, run_info.block_dim, self.chip)
        row = NodeTiling(
            NONE,
            context=tuple(map(_format_slot, context.slots)),
            tiling_key=run_info.tiling_key,
            block_dim=run_info.block_dim,
            tiling=" ".join(f"{name}={size}" for name, size in tiles._asdict().items()),
        )
        row = with_cost(row, estimate_kernel_cost(workload, tiles, self.chip, is_weight))
        if not run_info.clear_atomic:
            return _TilingResult(row, run_info.workspaces, run_info)
        memset_context = derive_clean_context(context, workload, run_info)
        memset_cost = estimate_copy_cost(
            sum(memset_context.workspaces + memset_context.output_sizes), self.chip
        )
        row = row._replace(
            estimate_us=row.estimate_us + memset_cost.total_us,
            clear_atomic=True,
            cleared_outputs=tuple(range(len(memset_context.output_sizes))),
            clean_context=tuple(map(_format_slot, memset_context.slots)),
        )
        return _TilingResult(row, run_info.workspaces, run_info, run_clean_tiling(memset_context))


def _register_tiling_results(
    graph: HostGraph, results: list[_TilingResult]
) -> tuple[list[TiledNode], TilingResources]:
    tiled_nodes = [
        TiledNode(node.name, node.op, node.id, result.run_info, result.memset_run_info)
        for node, result in zip(graph.nodes, results, strict=True)
    ]
    resources, super_kernel_graphs = TilingResources(), set()
    for node, tiled_node in zip(graph.nodes, tiled_nodes, strict=True):
        if get_pseudo_op(node.op).is_super_kernel:
            tiled_node.inner = [tiled_nodes[member.id] for member in graph.members[node.subgraphs[0]]]
            super_kernel_graphs.add(node.subgraphs[0])
        if node.graph not in super_kernel_graphs:
            resources.register_node(tiled_node)
    return tiled_nodes, resources


def run(context: StageContext) -> None:
    graph, buffers, chip = HostGraph(context.tables), list(context.tables.read_rows(Buffer)), context.chip
    tiler = _Tiler(graph, buffers, chip, context.job)
    results = [tiler.tile_node(node) for node in graph.nodes]
    tiled_nodes, resources = _register_tiling_results(graph, results)

    def add_buffer(name: str, size: int) -> int:
        buffers.append(Buffer(len(buffers), name, "workspace", size))
        return len(buffers) - 1

    rows = []
    for node, result, tiled_node in zip(graph.nodes, results, tiled_nodes, strict=True):
        workspaces = tuple([add_buffer(f"{node.name}/workspace", size) for size in result.workspace_sizes])
        if node.hints and result.run_info and node.scheduling_hints.overflow_address:
            workspaces += (add_buffer(f"{node.name}/overflow", _FLAG_BYTES),)
        tiling_ids = tuple(tiled_node.tiling_ids)
        rows.append(result.row._replace(node=node.id, tiling_ids=tiling_ids, workspaces=workspaces))
    for node in reversed(graph.nodes):
        if node.subgraphs:
            subgraphs = (graph.members[subgraph] for subgraph in node.subgraphs)
            totals = [sum(rows[member.id].estimate_us for member in members) for members in subgraphs]
            estimate_us = sum(totals) if get_pseudo_op(node.op).is_loop else max(totals)
            # The subgraphs' kernels may occupy every core at any time.
            cost = Cost(cube_cores=chip.cube_cores, vector_cores=chip.vector_cores)
            cost = cost._replace(core_us=estimate_us, memory_us=estimate_us)
            rows[node.id] = with_cost(rows[node.id], cost)
    context.out.write_rows(NodeTiling, rows, share=True)
    if len(buffers) > context.tables.count_rows(Buffer):
        context.out.write_rows(Buffer, buffers, share=True)
    context.out.write_rows(SavedTiling, [SavedTiling(resources.save_table())])
