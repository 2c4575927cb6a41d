"""An AI Core. It reads tensor addresses from a kernel's args, and shapes and tiles from its tiling data."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.addresses import MEMSET_PC, split_pc
from ...data.layouts.aicore_args import FoldedInput
from ...data.layouts.packing import ADDRESS_SIZE
from ..ops.cost import Cost, estimate_kernel_cost
from ..ops.cost.kernels import NO_TASK_ATTRIBUTE
from ..ops.kernel.definition import Kernel, check_output_shape, decode_kernel, get_compute_dtype, widen_array
from ..ops.kernel.workload import ACCUMULATOR_BYTES, Tiles, Workload, decode_tiling, get_max_tiling_bytes
from .memory import Memory
from .operands import (
    apply_runtime_shape,
    check_no_overlap,
    load_operand,
    narrow_values,
    run_kernel_checked,
    store_operand,
)
from .operations import (
    AccessMode,
    BoundOperation,
    DeviceOperation,
    Fill,
    FloatException,
    NumericState,
    check_operand_sizes,
)

CORE_UNITS = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "mix": "MIX_AIC"}
FLAG_BYTES = 4  # of the overflow flag
MIN_IN_PLACE_BYTES = 1 << 26
_UNBOUND: Any = object()
_CLEAN_ARGS = struct.Struct("<QQ")  # the address of a split sum's accumulator, and the tiling pointer
_CLEAN_TILING = struct.Struct("<qq")


def list_shape_buffer_sizes(workload: Workload) -> list[int]:
    """Return the size of the buffer in which the kernel reports its int64 output dims, if it has one."""
    if not workload.kernel.head.shape_from_data:
        return []
    return [ADDRESS_SIZE * sum(output.rank for output in workload.outputs)]


def list_flag_sizes(workload: Workload) -> list[int]:
    """Return the size of the kernel's overflow flag, if it has one."""
    return [FLAG_BYTES] if workload.kernel.has_overflow_flag else []


def _is_large_temporary(values: np.ndarray, dtype: str, inputs: Sequence[np.ndarray]) -> bool:
    """Return whether `values` can be rounded to `dtype` in place, and is too large to copy."""
    return (
        values.nbytes >= MIN_IN_PLACE_BYTES
        and values.flags.writeable
        and values.dtype == get_compute_dtype(dtype)
        and not any(np.may_share_memory(values, array) for array in inputs)
    )


class AiCoreOperation(DeviceOperation):
    def __init__(self, workload: Workload, tiles: Tiles, block_dim: int) -> None:
        self.workload, self.tiles, self.block_dim = workload, tiles, block_dim
        self.unit, workspace_sizes = CORE_UNITS[workload.kernel.core], workload.compute_workspace_sizes(tiles)
        accumulates_in_output = tiles.depth_per_block and not workspace_sizes
        output_mode = AccessMode.ACCUMULATE if accumulates_in_output else AccessMode.WRITE
        slot_groups = (
            ([operand.nbytes for operand in workload.inputs], AccessMode.READ),
            ([operand.nbytes for operand in workload.outputs], output_mode),
            (list_shape_buffer_sizes(workload), AccessMode.WRITE),
            (workspace_sizes, AccessMode.ACCUMULATE),
            (list_flag_sizes(workload), AccessMode.WRITE),
        )
        self.sizes = check_operand_sizes(*(size for sizes, _ in slot_groups for size in sizes))
        self.access_modes = [mode for sizes, mode in slot_groups for _ in sizes]

    @cached_property
    def accessed_bytes(self) -> Sequence[int]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if NO_TASK_ATTRIBUTE in self.workload.kernel.attrs:
            return [0] * len(self.sizes)
        sizes = [*self.workload.bytes_read, *self.sizes[len(self.workload.inputs) :]]
        return [0 if slot in self.cache_slots else size for slot, size in enumerate(sizes)]

    @cached_property
    def cache_slots(self) -> Sequence[int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        workload = self.workload
        updates = [pair for pair in workload.kernel.cache_updates if not workload.bytes_read[pair[0]]]
        return [slot for cache, output in updates for slot in (cache, len(workload.inputs) + output)]

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        return estimate_kernel_cost(self.workload, self.tiles, chip, cold[: len(self.workload.inputs)])

    def _check_addresses(self, addresses: Sequence[int]) -> None:
        sizes, input_count = list(self.sizes), len(self.workload.inputs)
        for cache, output in self.workload.kernel.cache_updates:
            if addresses[cache] == addresses[input_count + output]:  # it is updated in place
                sizes[cache] = 0
        check_no_overlap(addresses, sizes, self.access_modes)

    def _run_traced(self, numerics: NumericState, addresses: Sequence[int]) -> bool:
        """Return False if NumPy must compute the kernel."""
        if not numerics.binder or (self.tiles.depth_per_block and numerics.rng):
            return False
        key, bound_kernels = (self, not numerics.on_result, *addresses), numerics.memory.bound_kernels
        if (bound := bound_kernels.get(key, _UNBOUND)) is _UNBOUND:
            self._check_addresses(addresses)
            accumulator = (
                self.access_modes.index(AccessMode.ACCUMULATE) if self.tiles.depth_per_block else None
            )
            bound = numerics.binder.bind_kernel(
                self.workload, addresses, accumulator, bool(numerics.on_result)
            )
            bound_kernels[key] = bound
        if not (bound and bound.run_passes()):
            return False
        if numerics.on_result:
            with np.errstate(all="ignore"):
                bound.report_results(numerics.memory, self.workload, addresses, numerics.on_result)
        return True

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        if self.workload.kernel.has_overflow_flag:
            self._check_addresses(addresses)
            flag = numerics.memory.get_view(addresses[-1], FLAG_BYTES, writable=True)
            report_exception = numerics.on_float_exception
            flag[:] = 0

            def set_overflow_flag(exception: FloatException, step: int, values: np.ndarray) -> None:
                flag[0] |= exception == FloatException.OVERFLOW
                report_exception(exception, step, values)

            numerics = replace(numerics, on_float_exception=set_overflow_flag)
        if not self._run_traced(numerics, addresses):
            self._check_addresses(addresses)
            run_kernel_checked(lambda: self._compute_outputs(numerics, addresses), self.workload.inputs)

    def _compute_outputs(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        workload, kernel = self.workload, self.workload.kernel
        inputs = [
            load_operand(numerics, address, operand, kernel.head.only_moves)
            for address, operand in zip(addresses, workload.inputs, strict=False)
        ]
        if self.tiles.depth_per_block:
            accumulator = addresses[self.access_modes.index(AccessMode.ACCUMULATE)]
            result = self._accumulate_partial_sums(numerics, accumulator, inputs)
        else:
            result = kernel.head.compute(kernel.attrs, *kernel.select_head_inputs(inputs))

        def round_values(values: np.ndarray, dtype: str, step: int) -> np.ndarray:
            narrowed = narrow_values(numerics, values, dtype, step)
            if step == 0 and _is_large_temporary(values, dtype, inputs):
                values[...] = narrowed
                return values
            return widen_array(narrowed)

        results, outputs = kernel.apply_fused_steps(result, inputs, round_values), workload.outputs
        if kernel.head.shape_from_data:
            slot = len(inputs) + len(outputs)
            outputs = list(map(apply_runtime_shape, outputs, results, strict=False))
            dims = numerics.memory.get_view(addresses[slot], self.sizes[slot], writable=True).view(np.int64)
            dims[:] = [dim for output in outputs for dim in output.shape]
        for port, (output, values) in enumerate(zip(outputs, results, strict=False)):
            store_operand(
                numerics, addresses[len(inputs) + port], output, values, kernel.get_output_step(port)
            )

    def _accumulate_partial_sums(
        self, numerics: NumericState, address: int, inputs: list[np.ndarray]
    ) -> np.ndarray:
        """Add each block's partial sum to the memory at `address`, including its previous content."""
        kernel, output, block_depth = (
            self.workload.kernel,
            self.workload.outputs[0],
            self.tiles.depth_per_block,
        )
        data = numerics.memory.get_view(address, output.size * ACCUMULATOR_BYTES, writable=True)
        total = data.view(np.float32).reshape(output.shape)
        starts = list(range(0, self.workload.depth, block_depth))
        if numerics.rng:
            numerics.rng.shuffle(starts)
        for start in starts:
            part = kernel.head.partial(
                kernel.attrs, start, start + block_depth, *kernel.select_head_inputs(inputs)
            )
            total += check_output_shape(np.asarray(part), output)
        return total.copy()


class _EntryPoint(NamedTuple):
    kernel: Kernel
    tiling_key: int
    header_size: int  # bytes before the first slot
    has_folded_inputs: bool
    slots: struct.Struct
    tiling_slot: int


class AiCore:
    def __init__(self, memory: Memory, code: Sequence[bytes], chip: Chip) -> None:
        self.memory, self.code, self.chip = memory, code, chip
        self._entry_points: dict[int, _EntryPoint] = {}
        self._operations: dict[tuple[int, int, int], AiCoreOperation] = {}

    def _decode_entry_point(self, pc: int) -> _EntryPoint:
        index, tiling_key, is_dynamic = split_pc(pc)
        if not 0 <= index < len(self.code):
            message = f"there is no kernel at its entry point {pc:#x}"
            raise DeviceFaultError(ErrorCode.BAD_ENTRY_POINT, message)
        kernel = decode_kernel(self.code[index])
        if not kernel.core:
            raise DeviceFaultError(ErrorCode.BAD_ENTRY_POINT, f"its entry point {pc:#x} is not AI Core code")
        has_folded_inputs = is_dynamic and kernel.folds_inputs
        tiling_slot = (1 if has_folded_inputs else len(kernel.inputs)) + len(kernel.outputs)
        if kernel.head.shape_from_data:
            tiling_slot += 1  # the shape buffer
        if tiling_key & 1 and not kernel.accumulates_in_output:
            tiling_slot += 1  # the workspace of a split sum
        entry = self._entry_points[pc] = _EntryPoint(
            kernel=kernel,
            tiling_key=tiling_key,
            header_size=ADDRESS_SIZE if is_dynamic and kernel.core == "mix" else 0,
            has_folded_inputs=has_folded_inputs,
            slots=struct.Struct(f"<{tiling_slot + (2 if kernel.has_overflow_flag else 1)}Q"),
            tiling_slot=tiling_slot,
        )
        return entry

    def decode_launch(self, pc: int, args: int, block_dim: int) -> BoundOperation:
        if pc == MEMSET_PC:
            return self._decode_memset(args)
        entry = self._entry_points.get(pc) or self._decode_entry_point(pc)
        first_slot, tiling_slot = args + entry.header_size, entry.tiling_slot
        values = entry.slots.unpack(self.memory.read_bytes(first_slot, entry.slots.size))
        addresses, slots = (
            values[:tiling_slot],
            range(first_slot, first_slot + ADDRESS_SIZE * tiling_slot, ADDRESS_SIZE),
        )
        key = (pc, values[tiling_slot], block_dim)
        if key not in self._operations:
            self._operations[key] = self._decode_operation(entry, values[tiling_slot], block_dim)
        if entry.kernel.has_overflow_flag:
            addresses, slots = (*addresses, values[-1]), (*slots, slots.stop + ADDRESS_SIZE)
        if entry.has_folded_inputs:
            inputs, input_slots = self._unfold_inputs(entry.kernel, values[0])
            addresses, slots = (*inputs, *addresses[1:]), (*input_slots, *slots[1:])
        return BoundOperation(self._operations[key], addresses, slots)

    def _decode_operation(self, entry: _EntryPoint, address: int, block_dim: int) -> AiCoreOperation:
        data = self.memory.read_up_to(address, get_max_tiling_bytes(entry.kernel))
        workload, tiles = decode_tiling(
            entry.kernel, entry.tiling_key, struct.unpack_from(f"<{len(data) // 8}q", data)
        )
        workload.check_tiles(tiles, block_dim, self.chip)
        return AiCoreOperation(workload, tiles, block_dim)

    def _unfold_inputs(self, kernel: Kernel, address: int) -> tuple[Sequence[int], range]:
        data = self.memory.read_up_to(address, 2 * get_max_tiling_bytes(kernel))
        inputs = FoldedInput.from_bytes(data).addresses
        if len(inputs) != len(kernel.inputs):
            message = f"it takes {len(kernel.inputs)} inputs, but its folded list has {len(inputs)}"
            raise DeviceFaultError(ErrorCode.IO_COUNT_MISMATCH, message)
        first_slot = address + int.from_bytes(data[:ADDRESS_SIZE], "little")
        return inputs, range(first_slot, first_slot + ADDRESS_SIZE * len(inputs), ADDRESS_SIZE)

    def _decode_memset(self, args: int) -> BoundOperation:
        address, tiling = _CLEAN_ARGS.unpack(self.memory.read_bytes(args, _CLEAN_ARGS.size))
        if not address and not tiling:
            return BoundOperation(Fill("AI_VECTOR_CORE", ()), (), ())
        count, size = _CLEAN_TILING.unpack(self.memory.read_bytes(tiling, _CLEAN_TILING.size))
        if count != 1 or size < 0:
            message = f"the tiling data of its memset specifies {count} ranges of {size} bytes"
            raise DeviceFaultError(ErrorCode.BAD_TILING, message)
        return BoundOperation(Fill("AI_VECTOR_CORE", (size,)), (address,), (args,))
