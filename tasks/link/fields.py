"""Fills in the fields of a context draft: entry points, block dims, args and addresses."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ...data.chips.profiles import Chip
from ...data.layouts.addresses import ARGS_BASE, MEMSET_PC, compute_kernel_pc
from ...data.layouts.ffts import Condition, Context, ContextType
from ...data.layouts.packing import ADDRESS_SIZE
from ...data.tables.base import NONE
from ...data.tables.program import Args, ArgsRequest, ContextDraft
from ...simulator.device.aicpu import KERNEL_TYPES
from ...simulator.host.graph import HostGraph

_MAX_BURST_BYTES = 201_326_592  # the most that one data context covers
_FLAG_SIZE_LOG2 = 2
_MIXED_TYPES = (ContextType.MIX_AIC, ContextType.MIX_AIV)


class FilledContext(NamedTuple):
    context: Context
    buffers: dict[str, int]  # by address field, the buffer that relocates it


@lru_cache(maxsize=1024)
def _build_launch_fields(prefix: str, pc: int, block_dim: int, mixed_ratio: int | None) -> Mapping[str, int]:
    fields = {f"{prefix}_block_dim": block_dim}
    if mixed_ratio is None:
        return fields | {f"{prefix}_pc": pc}
    return fields | {f"aic_{prefix}_pc": pc, f"aiv_{prefix}_pc": pc, f"{prefix}_ratio_n": mixed_ratio}


class ContextFiller:
    def __init__(self, graph: HostGraph, chip: Chip) -> None:
        self.graph, self._core_ratio = graph, chip.vector_cores // chip.cube_cores
        self.args, self.requests = graph.tables.read_rows(Args), graph.tables.read_rows(ArgsRequest)

    def fill_context(self, draft: ContextDraft) -> FilledContext:
        context_type, buffers = ContextType[draft.type], {}
        tensors = [self.graph.tensors[tensor] for tensor in draft.tensors]
        fields = {"thread_dim": draft.slices} if draft.slices and context_type != ContextType.AT_END else {}
        if draft.lane != NONE:
            fields |= {"aten": 1, "thread_id": draft.lane}
            if draft.args != NONE or tensors:
                fields["atm"] = 1
        if context_type == ContextType.AICPU:
            fields |= self._build_aicpu_fields(draft)
        elif draft.args != NONE:
            fields |= self._build_aicore_fields(draft, context_type)
        elif context_type == ContextType.AT_START:
            fields |= {"thread_id_init": draft.lane, "thread_window_size": draft.window}
        elif context_type in (ContextType.NOTIFY_RECORD, ContextType.NOTIFY_WAIT):
            fields["id_base"] = draft.notify
        elif context_type == ContextType.WRITE_VALUE:
            fields |= {"aw_size": _FLAG_SIZE_LOG2, "value": 1}
            buffers["address"] = self.graph.tilings[draft.node].workspaces[0]
        elif context_type == ContextType.SDMA:
            source, target = tensors
            fields |= {"src_address": source.buffer_offset, "dst_address": target.buffer_offset}
            fields |= {"non_tail_len": target.bytes, "tail_len": target.bytes}
            buffers = {"src_address": source.buffer, "dst_address": target.buffer}
        elif draft.purpose == "switch":
            selector = tensors[0]
            fields |= {"load0_enable": 1, "load0_address": selector.buffer_offset}
            fields["ar_size"] = selector.bytes.bit_length() - 1
            if context_type == ContextType.COND_SWITCH:
                fields["condition"] = Condition.NE
            buffers["load0_address"] = selector.buffer
        elif tensors:
            first_slice, last_slice = tensors
            stride = (last_slice.buffer_offset - first_slice.buffer_offset) // max(1, draft.slices - 1)
            fields |= {"address": first_slice.buffer_offset, "offset": stride}
            for prefix, tensor in (("non_tail", first_slice), ("tail", last_slice)):
                fields |= {f"{prefix}_num_outer": 1, f"{prefix}_num_inner": 1}
                fields[f"{prefix}_len_inner"] = min(tensor.bytes, _MAX_BURST_BYTES)
            buffers["address"] = first_slice.buffer
        return FilledContext(Context(context_type, 0, 0, [], [], fields), buffers)

    def _build_aicpu_fields(self, draft: ContextDraft) -> dict[str, int]:
        args = self.args[draft.args]
        return {
            "kernel_type": KERNEL_TYPES[args.layout],
            "user_data": ARGS_BASE + args.offset,
            "user_data_len": ADDRESS_SIZE,
            "non_tail_block_dim": 1,
            "tail_block_dim": 1,
        }

    def _build_aicore_fields(self, draft: ContextDraft, context_type: ContextType) -> dict[str, int]:
        args, nodes = self.args[draft.args], self.requests[draft.args].nodes
        fields = {"args_address": ARGS_BASE + args.offset}
        if len(nodes) > 1:
            fields["args_offset"] = len(args.data) // len(nodes)
        is_mixed = context_type in _MIXED_TYPES
        if is_mixed:
            fields |= {f"aiv_{name}": value for name, value in fields.items()}
        for prefix, node in (("non_tail", min(nodes)), ("tail", max(nodes))):
            tiling, is_memset = self.graph.tilings[node], args.layout == "clean"
            pc = MEMSET_PC if is_memset else compute_kernel_pc(args.kernel, tiling.tiling_key)
            block_dim = 1 if is_memset else tiling.block_dim
            ratio = self._core_ratio if self.graph.nodes[node].core == "mix" else 0
            fields |= _build_launch_fields(prefix, pc, block_dim, ratio if is_mixed else None)
        return fields
