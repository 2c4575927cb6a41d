"""Builds each task's argument bytes, and the relocations that turn their slots into addresses."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, InvalidInputError
from ...data.layouts.addresses import ARGS_ALIGNMENT
from ...data.layouts.aicore_args import pack_static_args
from ...data.layouts.aicpu_args import HEAD_EXT_INFO_POINTER, TF_EXT_INFO_POINTER
from ...data.layouts.collectives import Collective, pack_hccl_args
from ...data.layouts.packing import ADDRESS_SIZE
from ...data.layouts.transfers import COPY_ARGS, SWITCH_ARGS
from ...data.tables.base import NONE
from ...data.tables.graph import Node
from ...data.tables.program import Args, ArgsLayout, ArgsRequest, Relocation
from ...data.tensors.formats import round_up
from ...simulator.host.aicpu_nodes import AicpuNodeBuilder
from ...simulator.host.graph import HostGraph
from ...simulator.ops.pseudo import get_pseudo_op
from ..stage import StageContext


class _ArgsBlock(NamedTuple):
    layout: ArgsLayout
    data: bytes
    relocations: list[tuple[int, Any, int]]  # offset, kind, target


def _build_slot_relocations(buffers: Iterable[int]) -> list[tuple[int, Any, int]]:
    return [(ADDRESS_SIZE * slot, "buffer", buffer) for slot, buffer in enumerate(buffers)]


@lru_cache(maxsize=1024)
def _pack_offsets(offsets: tuple[int, ...], workspace_count: int, has_overflow_flag: bool) -> bytes:
    return pack_static_args(offsets, (), [0] * workspace_count, 0, 0 if has_overflow_flag else None)


class _ArgsBuilder:
    def __init__(self, graph: HostGraph, chip: Chip) -> None:
        self.graph, self.aicpu = graph, AicpuNodeBuilder(graph, chip)

    def build_block(self, request: ArgsRequest) -> _ArgsBlock:
        node = self.graph.nodes[request.nodes[0]]
        if node.subgraphs:
            selector = self.graph.tensors[node.inputs[0]]
            data = SWITCH_ARGS.pack(
                selector.buffer_offset, selector.bytes, not get_pseudo_op(node.op).selects_by_index
            )
            return _ArgsBlock("switch", data, _build_slot_relocations([selector.buffer]))
        if collective := self.graph.get_collective(node):
            return self._build_hccl_block(node, collective)
        if node.engine in ("rts", "hccl"):
            source, target = self.graph.tensors[node.inputs[0]], self.graph.tensors[node.outputs[0]]
            data = COPY_ARGS.pack(source.buffer_offset, target.buffer_offset, target.bytes)
            return _ArgsBlock("copy", data, _build_slot_relocations((source.buffer, target.buffer)))
        if node.engine != "aicore":
            return self._build_aicpu_block(node, request.event)
        build_slice = self._build_memset_block if request.role == "clean" else self._build_aicore_block
        if len(request.nodes) == 1:
            return build_slice(node)
        blocks = [build_slice(self.graph.nodes[node_id]) for node_id in request.nodes]
        # A context reads the args of slice i at offset i * stride.
        stride = max(len(block.data) for block in blocks)
        relocations = [
            (index * stride + offset, kind, target)
            for index, block in enumerate(blocks)
            for offset, kind, target in block.relocations
        ]
        data = b"".join(block.data.ljust(stride, b"\0") for block in blocks)
        return _ArgsBlock(blocks[0].layout, data, relocations)

    def _build_hccl_block(self, node: Node, collective: Collective) -> _ArgsBlock:
        """The input slot of a Receive without an input points to its output, and is not read."""
        source, target = (
            self.graph.tensors[tensor] for tensor in ((node.inputs or node.outputs)[0], *node.outputs)
        )
        data = pack_hccl_args((source.buffer_offset, target.buffer_offset, 0), collective)
        buffers = (source.buffer, target.buffer, *self.graph.tilings[node.id].workspaces)
        return _ArgsBlock("hccl", data, _build_slot_relocations(buffers))

    def _build_aicore_block(self, node: Node) -> _ArgsBlock:
        tensors = [self.graph.tensors[tensor] for tensor in node.inputs + node.outputs]
        workspaces, overflow_flags = self.graph.get_workspace_buffers(node)
        relocations = _build_slot_relocations([*[tensor.buffer for tensor in tensors], *workspaces])
        relocations.append((ADDRESS_SIZE * len(relocations), "tiling", node.id))
        for flag in overflow_flags:
            relocations.append((ADDRESS_SIZE * len(relocations), "buffer", flag))
        offsets = tuple([tensor.buffer_offset for tensor in tensors])
        data = _pack_offsets(offsets, len(workspaces), bool(overflow_flags))
        return _ArgsBlock("aicore", data, relocations)

    def _build_memset_block(self, node: Node) -> _ArgsBlock:
        """A slice with nothing to clear gets null slots, which the memset skips."""
        tiling = self.graph.tilings[node.id]
        if not tiling.clear_atomic:
            return _ArgsBlock("clean", bytes(2 * ADDRESS_SIZE), [])
        outputs = [self.graph.tensors[node.outputs[index]] for index in tiling.cleared_outputs]
        workspaces, _ = self.graph.get_workspace_buffers(node)
        relocations = _build_slot_relocations((*(output.buffer for output in outputs), *workspaces))
        relocations.append((ADDRESS_SIZE * len(relocations), "clean_tiling", node.id))
        data = pack_static_args((), [output.buffer_offset for output in outputs], [0] * len(workspaces), 0)
        return _ArgsBlock("clean", data, relocations)

    def _build_aicpu_block(self, node: Node, event: int) -> _ArgsBlock:
        task = self.aicpu.build_node(node, event)
        buffer, relocations = task.buffer, []
        for slot, tensor_id in enumerate(task.slots):
            if tensor_id != NONE:
                tensor = self.graph.tensors[tensor_id]
                buffer.set_address(slot, tensor.buffer_offset)
                relocations.append((buffer.offsets.slots + ADDRESS_SIZE * slot, "buffer", tensor.buffer))
        relocations += ((pointer, "kernel_offset", target) for pointer, target in buffer.kernel_offsets)
        data = bytes(buffer.data)
        if task.layout == "host_cc":
            relocations.append((HEAD_EXT_INFO_POINTER, "kernel_offset", 0))
        elif buffer.device_ext_address is not None:
            pointer = TF_EXT_INFO_POINTER if task.layout == "tf" else HEAD_EXT_INFO_POINTER
            relocations.append((pointer, "device_ext_info", len(data)))
            data += bytes(task.ext_info.data)
        return _ArgsBlock(task.layout, data, relocations)


def run(context: StageContext) -> None:
    graph = HostGraph(context.tables)
    builder, rows, relocations, offset = _ArgsBuilder(graph, context.chip), [], [], 0
    for request in context.tables.read_rows(ArgsRequest):
        node = graph.nodes[request.nodes[0]]
        try:
            block = builder.build_block(request)
        except (DeviceFaultError, InvalidInputError) as error:
            message = f"Node {node.name!r} ({node.op}) cannot be launched. {error}"
            raise InvalidInputError(error.code, message) from error
        rows.append(Args(request.id, node.id, block.layout, node.kernel, offset, block.data))
        relocations += [
            Relocation(request.id, slot, kind, target) for slot, kind, target in block.relocations
        ]
        offset += round_up(len(block.data), ARGS_ALIGNMENT)
    context.out.write_rows(Args, rows, share=True)
    context.out.write_rows(Relocation, relocations, share=True)
