"""Decodes queue entries and FFTS+ contexts into operations."""

import operator
from collections.abc import Sequence

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.ffts import CONTEXT_BYTES, Context, ContextType, Sqe, get_address_offset, unpack_context
from ...data.layouts.packing import ADDRESS_SIZE
from ...data.layouts.transfers import COPY_ARGS, SWITCH_ARGS
from .aicore import AiCore
from .aicpu import decode_aicpu
from .collectives import decode_collective
from .memory import Memory
from .operations import BoundOperation, CacheOperation, Copy, Fill, Switch
from .queue import QueueEntry

_CONDITIONS = (operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le)
_CACHE_UNITS = {
    ContextType.FLUSH_DATA: "PREFETCH",
    ContextType.INVALIDATE_DATA: "INVALIDATE",
    ContextType.WRITEBACK_DATA: "WRITEBACK",
}
# The unit of a context's kernel, unless its ratio adds cores of the other kind.
_CORE_UNITS = {
    ContextType.AICORE: "AI_CORE",
    ContextType.AIV: "AI_VECTOR_CORE",
    ContextType.MIX_AIC: "AI_CORE",
    ContextType.MIX_AIV: "AI_VECTOR_CORE",
}
# The field prefixes of a mixed context's primary and secondary cores.
_MIXED_PREFIXES = {ContextType.MIX_AIC: ("aic_", "aiv_"), ContextType.MIX_AIV: ("aiv_", "aic_")}
_NOT_SIMULATED = (ContextType.DSA, ContextType.WRITE_VALUE_RDMA, ContextType.PERSISTENT_CACHE)
_ARGS_FIELDS, _VECTOR_ARGS_FIELDS = ("args_address", "args_offset"), ("aiv_args_address", "aiv_args_offset")
_MAX_VALUE_BYTES = 16


class _Fields(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return 0


class Decoder:
    def __init__(self, memory: Memory, code: Sequence[bytes], chip: Chip) -> None:
        self.memory, self.chip, self.core = memory, chip, AiCore(memory, code, chip)
        self._tasks: dict[bytes, tuple[Sqe, list[Context]]] = {}

    def decode_entry(self, entry: QueueEntry) -> BoundOperation:
        if entry.kind == "kernel":
            return self.core.decode_launch(entry.pc, entry.args + entry.args_offset, entry.block_dim)
        if entry.kind == "aicpu":
            return decode_aicpu(self.memory, entry.pc, entry.args, entry.block_dim)
        if entry.kind == "memcpy":
            *addresses, size = COPY_ARGS.unpack(self.memory.read_bytes(entry.args, COPY_ARGS.size))
            return BoundOperation(Copy(size), addresses, (entry.args, entry.args + ADDRESS_SIZE))
        if entry.kind == "hccl":
            return decode_collective(self.memory, entry.args)
        if entry.work:
            return entry.work
        address, size, is_condition = SWITCH_ARGS.unpack(self.memory.read_bytes(entry.args, SWITCH_ARGS.size))
        label_count = len(entry.labels)
        if size > ADDRESS_SIZE or label_count < 1 + bool(is_condition):
            message = f"it loads {size} bytes to choose among {label_count} labels"
            raise DeviceFaultError(ErrorCode.BAD_SWITCH, message)

        def select_label(value: int) -> int:
            if is_condition:
                return 0 if value else 1
            return value if 0 <= value < label_count else label_count - 1

        return BoundOperation(
            Switch((size,), label_count, select_label, bool(is_condition)), (address,), (entry.args,)
        )

    def decode_task(self, queue_entry: bytes) -> tuple[Sqe, list[Context]]:
        if queue_entry not in self._tasks:
            sqe = Sqe.from_bytes(queue_entry)
            if not self.chip.ffts_plus:
                message = f"it is an FFTS+ task, and {self.chip.name} has no FFTS+"
                raise DeviceFaultError(ErrorCode.NEEDS_FFTS_PLUS, message)
            if not 0 < sqe.ready_contexts <= sqe.total_contexts:
                message = f"{sqe.ready_contexts} of its {sqe.total_contexts} contexts are ready"
                raise DeviceFaultError(ErrorCode.BAD_READY_COUNT, message)
            data = self.memory.read_bytes(sqe.context_address, sqe.total_contexts * CONTEXT_BYTES)
            contexts = [
                unpack_context(data[offset : offset + CONTEXT_BYTES])
                for offset in range(0, len(data), CONTEXT_BYTES)
            ]
            for index, context in enumerate(contexts):
                context.fields = _Fields(context.fields)
                if context.type in _NOT_SIMULATED:
                    message = f"its context {index} is of type {context.type.name}"
                    raise DeviceFaultError(ErrorCode.UNSUPPORTED_CONTEXT, message)
            self._tasks[queue_entry] = sqe, contexts
        return self._tasks[queue_entry]

    def decode_context(self, context: Context, address: int, thread: int) -> BoundOperation | None:
        """Decode the `context` at `address` for the slice with index `thread`."""
        context_type, fields = context.type, context.fields
        thread = thread if fields.get("atm") else 0
        side = "tail" if thread == fields.get("thread_dim", 0) - 1 else "non_tail"
        if context_type in _CORE_UNITS:
            return self._decode_kernel_context(context, thread, side)

        def read_addresses(*names: str) -> tuple[list[int], list[int]]:
            addresses = [fields[name] + thread * fields[name.replace("address", "offset")] for name in names]
            return addresses, [address + get_address_offset(context_type, name) for name in names]

        if context_type == ContextType.AICPU:
            args = fields["user_data"] + thread * fields["task_param_offset"]
            return decode_aicpu(self.memory, fields["kernel_type"], args, fields[f"{side}_block_dim"])
        if context_type == ContextType.SDMA:
            return BoundOperation(Copy(fields[f"{side}_len"]), *read_addresses("src_address", "dst_address"))
        if context_type in _CACHE_UNITS:
            size = fields[f"{side}_num_outer"] * fields[f"{side}_num_inner"] * fields[f"{side}_len_inner"]
            return BoundOperation(
                CacheOperation(_CACHE_UNITS[context_type], size), *read_addresses("address")
            )
        if context_type == ContextType.WRITE_VALUE:
            value = fields["value"].to_bytes(_MAX_VALUE_BYTES, "little")[: 1 << fields["aw_size"]]
            return BoundOperation(Fill("WRITE_VALUE", (len(value),), value), *read_addresses("address"))
        loads = [f"load{side}_address" for side in (0, 1) if fields[f"load{side}_enable"]]
        if context_type == ContextType.COND_SWITCH or (context_type == ContextType.CASE_SWITCH and loads):
            return BoundOperation(_decode_switch_context(context, len(loads)), *read_addresses(*loads))
        return None

    def _decode_kernel_context(self, context: Context, thread: int, side: str) -> BoundOperation:
        fields, unit = context.fields, _CORE_UNITS[context.type]
        primary, secondary = _MIXED_PREFIXES.get(context.type, ("", ""))
        pc, args = _get_entry_point(fields, primary, side, thread)
        if secondary and fields[f"{side}_ratio_n"]:
            unit = "MIX_AIC"
            if _get_entry_point(fields, secondary, side, thread) != (pc, args):
                message = "its cube and vector cores have different kernels or args"
                raise DeviceFaultError(ErrorCode.MIX_CORES_DIFFER, message)
        work = self.core.decode_launch(pc, args, fields[f"{side}_block_dim"])
        if work.operation.unit != unit:
            message = f"a context of type {context.type.name} cannot run a {work.operation.unit} kernel"
            raise DeviceFaultError(ErrorCode.WRONG_CORE, message)
        return work


def _get_entry_point(fields: dict[str, int], prefix: str, side: str, thread: int) -> tuple[int, int]:
    """Return the pc and the args address. Only the vector side's args fields have a prefix."""
    address, offset = _VECTOR_ARGS_FIELDS if prefix == "aiv_" else _ARGS_FIELDS
    return fields[f"{prefix}{side}_pc"], fields[address] + thread * fields.get(offset, 0)


def _decode_switch_context(context: Context, load_count: int) -> Switch:
    """A cond switch selects 0 for true and 1 for false. A case switch selects a slot, or the slot count."""
    fields, slot_count = context.fields, len(context.successors)
    sizes = (1 << fields["ar_size"],) * load_count
    if context.type == ContextType.CASE_SWITCH:

        def select_slot(index: int, *_: int) -> int:
            slot = index - fields["start_label_id"]
            return slot if 0 <= slot < min(slot_count, fields["label_list_len"]) else slot_count

        return Switch(sizes, slot_count + 1, select_slot, may_loop=False)
    if fields["condition"] >= len(_CONDITIONS):
        raise DeviceFaultError(ErrorCode.BAD_SWITCH, f"it has the unknown condition {fields['condition']}")

    def compare_values(*loaded: int) -> int:
        values = iter(loaded)
        operands = (
            next(values) if fields[f"load{index}_enable"] else fields[f"cmp_value_{index + 1}"]
            for index in (0, 1)
        )
        return int(not _CONDITIONS[fields["condition"]](*operands))

    return Switch(sizes, 2, compare_values, may_loop=True)
