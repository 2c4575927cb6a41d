"""Runs a kernel with the native routines, from a program that is traced from the code of its ops."""

import mmap
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...data.layouts.addresses import ARENA_BASE, WEIGHT_BASE
from ...data.tensors.dtypes import is_float, to_numpy_dtype
from ...data.tensors.formats import NC1HWC0, unpack_tensor
from ..native.executor import Executor, allocate_bytes, is_supported
from ..native.expressions import Expression, load_view
from ..native.program import CONSTANTS_SLOT, FIRST_OPERAND_SLOT, BoundProgram, Program
from ..native.records import FLOAT_DTYPES, SCRATCH_SLOT, STORED_DTYPES, VECTOR_BYTES
from ..native.tracing import TracedArray
from ..native.views import MAX_ELEMENTS, UntraceableError, View, create_dense_axes, create_storage_axes
from ..ops.base import Invalid, Operand
from ..ops.kernel.definition import Kernel, check_output_shape, widen_array
from ..ops.kernel.workload import Workload
from .memory import Memory

_MAX_LITERAL_ELEMENTS = 64
_MAX_CACHED_PROGRAMS = 512
_MAX_EXTRA_CONSTANT_BYTES = 1 << 26  # by which the repacked weights may exceed the weights
_MIN_SCRATCH_LIMIT = 1 << 27
_SCRATCH_PER_OPERAND_BYTE = 8


class _StepResult(NamedTuple):
    step: int
    view: View  # dense, in the scratch buffer
    is_channels_last: bool


class _TracedKernel(NamedTuple):
    program: Program
    step_results: list[_StepResult]


def _create_view(index: int, operand: Operand) -> View:
    axes = create_storage_axes(operand.shape, operand.dtype, operand.format, operand.groups)
    if axes is None or operand.dtype not in STORED_DTYPES or not 0 < operand.storage_size <= MAX_ELEMENTS:
        raise UntraceableError(
            f"operand {index} is {operand.dtype} {list(operand.shape)} in {operand.format}"
        )
    return View(FIRST_OPERAND_SLOT + index, 0, operand.dtype, axes)


def _store_output(program: Program, index: int, output: Operand, values: TracedArray) -> None:
    view = _create_view(index, output)
    if not isinstance(values, TracedArray):
        raise UntraceableError(f"operand {index} does not depend on the data")
    if output.storage_size > output.size:
        TracedArray(program, Expression(())).store_into(
            view._replace(axes=create_dense_axes(output.storage_shape))
        )
    check_output_shape(values, output).store_into(view, program.add_range())  # pyright: ignore


@lru_cache(_MAX_CACHED_PROGRAMS)
def _trace_kernel(
    kernel: Kernel,
    operands: tuple[Operand, ...],
    constant_inputs: frozenset[int],
    accumulator: int | None,
    keeps_step_results: bool,
) -> _TracedKernel | None:
    """`operands` are the inputs, the outputs and any workspace. An input with `data` is a literal."""
    program, step_results, input_count = Program(len(operands)), [], len(kernel.inputs)
    program.constant_slots.update(FIRST_OPERAND_SLOT + index for index in constant_inputs)
    outputs = operands[input_count : input_count + len(kernel.outputs)]

    def load_input(index: int) -> np.ndarray | TracedArray:
        if (operand := operands[index]).data is not None:
            return widen_array(operand.value)
        return TracedArray(program, load_view(_create_view(index, operand)), operand.dtype == "bool", True)

    def round_values(values: TracedArray, dtype: str, step: int) -> TracedArray:
        if dtype not in FLOAT_DTYPES and dtype != values.dtype.name:
            raise UntraceableError(f"step {step} has dtype {dtype}")
        if not keeps_step_results:
            return values.round_to(dtype)
        is_channels_last = outputs[0].format == NC1HWC0 and values.ndim > 2
        order = [0, *range(2, values.ndim), 1] if is_channels_last else list(range(values.ndim))
        buffer = program.allocate_buffer(tuple(values.shape[axis] for axis in order), dtype)
        step_results.append(_StepResult(step, buffer, is_channels_last))
        values.store_into(view := buffer.transpose_axes(np.argsort(order).tolist()), program.add_range())
        return TracedArray(program, load_view(view), dtype == "bool", is_shared=True)

    try:
        with np.errstate(all="ignore"):
            inputs = list(map(load_input, range(input_count)))
            result = kernel.head.compute(kernel.attrs, *kernel.select_head_inputs(inputs))
            if accumulator is not None:
                view = _create_view(accumulator, Operand(outputs[0].shape, "float32"))
                total = TracedArray(program, load_view(view))
                (total + check_output_shape(result, outputs[0])).store_into(view)
                result = total
            results = kernel.apply_fused_steps(result, inputs, round_values)  # pyright: ignore
            for index, (output, values) in enumerate(zip(outputs, results, strict=True), input_count):
                _store_output(program, index, output, values)  # pyright: ignore
    except (
        UntraceableError,
        Invalid,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ):
        return None  # NumPy computes the kernel, and reports the error if it is one
    operand_bytes = sum(operand.nbytes for operand in operands)
    scratch_limit = max(_MIN_SCRATCH_LIMIT, _SCRATCH_PER_OPERAND_BYTE * operand_bytes)
    return (
        _TracedKernel(program, step_results) if program.buffer_sizes[SCRATCH_SLOT] <= scratch_limit else None
    )


def _copy_padded(array: np.ndarray) -> np.ndarray:
    data = allocate_bytes(array.nbytes)
    data.view(array.dtype).reshape(array.shape)[...] = array
    return data


def _can_read_past_end(data: np.ndarray) -> bool:
    """Return whether the vector that starts at the last byte of `data` ends in the same page."""
    return (data.ctypes.data + data.nbytes - 1) % mmap.PAGESIZE + VECTOR_BYTES <= mmap.PAGESIZE


class BoundKernel:
    """A traced kernel on fixed addresses. It keeps its repacked weights, because weights are read-only."""

    def __init__(
        self,
        bound: BoundProgram,
        executor: Executor,
        step_results: list[_StepResult],
        accumulator: np.ndarray | None,
    ) -> None:
        self._bound, self._executor = bound, executor
        self._step_results, self._accumulator = step_results, accumulator

    def run_passes(self) -> bool:
        """Return False if a result is outside fp16's normal range. NumPy must then compute and report it."""
        if self._accumulator is None:
            return self._executor.run_launch(self._bound.launch_address)
        previous = self._accumulator.copy()
        if not (is_in_range := self._executor.run_launch(self._bound.launch_address)):
            self._accumulator[...] = previous
        return is_in_range

    def report_results(
        self,
        memory: Memory,
        workload: Workload,
        addresses: Sequence[int],
        on_result: Callable[[int, np.ndarray], None],
    ) -> None:
        for step, view, is_channels_last in self._step_results:
            values = self._executor.read_scratch(view.offset, view.shape, to_numpy_dtype(view.dtype))
            on_result(step, np.moveaxis(values, -1, 1) if is_channels_last else values)
        for port, output in enumerate(workload.outputs):
            stored = memory.get_storage_view(addresses[len(workload.inputs) + port], output, False)
            values = unpack_tensor(stored.copy(), output.shape, output.format, output.groups)
            on_result(workload.kernel.get_output_step(port), values)


def _is_literal(kernel: Kernel, index: int, operand: Operand) -> bool:
    """Return whether the ops may need the value of constant input `index` while they are traced."""
    if operand.size > _MAX_LITERAL_ELEMENTS:
        return False
    names = [kernel.head.input_name(port) for port, arg in enumerate(kernel.steps[0].args) if arg == index]
    is_value_input = not set(names).isdisjoint((*kernel.head.value_inputs, *kernel.head.tiling_inputs))
    return is_value_input or operand.size <= 1 or not is_float(operand.dtype)


class KernelBinder:
    """Binds traced kernels to one `Memory`, once for each set of addresses."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._executor = memory, Executor()
        self._constants: dict[object, np.ndarray] = {}
        self._constant_bytes = 0

    def _bind_constant(
        self, kernel: Kernel, index: int, operand: Operand, data: np.ndarray
    ) -> tuple[Operand, np.ndarray]:
        is_literal = _is_literal(kernel, index, operand)
        if not is_literal and create_storage_axes(*operand[:4]) is not None:
            return operand, data if _can_read_past_end(data) else _copy_padded(data)
        values = unpack_tensor(data, operand.shape, operand.format, operand.groups)
        return Operand(
            operand.shape, operand.dtype, data=values.tobytes() if is_literal else None
        ), _copy_padded(values)

    def bind_kernel(
        self, workload: Workload, addresses: Sequence[int], accumulator: int | None, keeps_step_results: bool
    ) -> BoundKernel | None:
        """Return None if NumPy must compute the kernel. `accumulator` is the slot of a split sum."""
        kernel, input_count = workload.kernel, len(workload.inputs)
        is_traceable = all(op.builtin_name and op.is_pure for op in kernel.ops)
        if not is_traceable or kernel.head.shape_from_data or kernel.cache_updates:
            return None
        operands = [*workload.inputs, *workload.outputs]
        if accumulator == len(operands):
            operands.append(Operand(workload.outputs[0].shape, "float32"))
        buffers, constant_inputs = [], {}
        for index, (address, operand) in enumerate(zip(addresses, operands, strict=False)):
            if address < WEIGHT_BASE and operand.size:
                return None  # the args space can change and move
            data = self._memory.get_storage_view(address, operand, writable=index >= input_count)
            if index < input_count and (address < ARENA_BASE or not operand.size):
                constant_inputs[index] = address
                operands[index], data = self._bind_constant(kernel, index, operand, data)
            buffers.append(data)
        traced = _trace_kernel(
            kernel, tuple(operands), frozenset(constant_inputs), accumulator, keeps_step_results
        )
        if not (traced and is_supported()):
            return None
        key = (traced.program, *constant_inputs.values())
        if key not in self._constants:
            size = self._constant_bytes + traced.program.buffer_sizes[CONSTANTS_SLOT]
            if size > self._memory.weight_bytes + _MAX_EXTRA_CONSTANT_BYTES:
                return None
            self._constant_bytes = size
        bound = BoundProgram(traced.program, buffers, self._executor, self._constants.get(key))
        self._constants[key] = bound.constants
        return BoundKernel(
            bound, self._executor, traced.step_results, None if accumulator is None else buffers[accumulator]
        )
