"""A kernel: a head op and the elementwise steps fused after it, for fixed types and formats."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ....data.errors import DeviceFaultError, ErrorCode
from ....data.tensors.dtypes import EXTENSION_DTYPES, is_float, to_numpy_dtype
from ....data.tensors.float16_cast import cast_array
from ....data.tensors.formats import GE_NUMBERS, ND, Shape
from ..base import Attrs, Invalid, Op, Operand, broadcast_shapes
from ..registry import cache_until_registration, find_op
from .prologue import PROLOGUE_ATTRIBUTE, attach_prologue

ABSENT = -1
OUTPUT_STAGE_ATTRIBUTE = "_output_stage_steps"  # how many leading fused steps need no vector unit
_ENCODER = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False)
CORES = ("cube", "vector", "mix", "")


class Step(NamedTuple):
    op: str
    attrs: Attrs
    args: Sequence[int]  # indices into the kernel's inputs, followed by the results of earlier steps
    dtype: str


class Port(NamedTuple):
    dtype: str
    format: str
    groups: int

    def to_operand(self, shape: Shape) -> Operand:
        return Operand(shape, *self)


# Takes a step's result, dtype and index. Rounds the result to the dtype and widens it for the next step.
Rounding = Callable[[np.ndarray, str, int], np.ndarray]


@dataclass(frozen=True, eq=False)
class Kernel:
    steps: tuple[Step, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    core: str
    registry: int = 0
    has_overflow_flag: bool = False  # its args end with the address of an overflow flag

    def to_bytes(self) -> bytes:
        fields = [self.steps, self.inputs, self.outputs, self.core, self.registry, self.has_overflow_flag]
        return _ENCODER.encode(fields).encode()

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        head, *others = (self._get_op(step.op) for step in self.steps)
        if prologue := self.attrs.get(PROLOGUE_ATTRIBUTE):
            head = attach_prologue(head, self._get_op(prologue[0]))
        return head, *others

    def _get_op(self, name: str) -> Op:
        if not (op := find_op(name, self.registry)):
            message = f"no op named {name} is registered; install the package that declares it"
            raise DeviceFaultError(ErrorCode.UNKNOWN_KERNEL, message)
        return op

    @property
    def head(self) -> Op:
        return self.ops[0]

    @property
    def attrs(self) -> Attrs:
        return self.steps[0].attrs

    @property
    def accumulates_in_output(self) -> bool:
        """Whether split sums are accumulated directly in the output, and not in a workspace."""
        return len(self.steps) == 1 and self.outputs[0].dtype == "float32" and self.outputs[0].format == ND

    @property
    def folds_inputs(self) -> bool:
        """Whether the dynamic executor passes all its inputs as one list."""
        return len(self.steps) == 1 and len(self.head.inputs) == 1 and self.head.inputs[0].endswith("*")

    @cached_property
    def cache_updates(self) -> list[tuple[int, int]]:
        """The index of each input that the head op may update in place, and the index of its output."""
        args = self.steps[0].args
        ports = self.head.list_updated_ports() if self.head.updated_inputs else ()
        return [(args[port], output) for port, output in ports if port < len(args) and args[port] != ABSENT]

    def select_head_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        return [None if arg == ABSENT else inputs[arg] for arg in self.steps[0].args]

    def infer_output_shapes(self, inputs: Sequence[Operand]) -> list[Shape]:
        """Return the output shapes, or their upper bounds if they depend on the input values."""
        infer = self.head.upper_bound if self.head.shape_from_data else self.head.infer
        head_outputs = infer(self.attrs, *self.select_head_inputs(inputs))
        shapes = [output.shape for output in head_outputs[: len(self.outputs)]]
        value_shapes = [*(operand.shape for operand in inputs), shapes[0]]
        for step in self.steps[1:]:
            shapes = [broadcast_shapes(*(value_shapes[arg] for arg in step.args if arg != ABSENT))]
            value_shapes += shapes
        return shapes * len(self.outputs) if len(self.steps) > 1 else shapes

    def get_output_step(self, port: int) -> int:
        """Return the index of the step whose result is output `port`."""
        return max(0, len(self.steps) - 1 - port)

    def apply_fused_steps(
        self, head_result: Any, inputs: Sequence[np.ndarray], round_result: Rounding
    ) -> list[np.ndarray]:
        """Return the kernel's outputs for `head_result`, before the final rounding.

        With fused steps, a second output is the result of the step before the last.
        """
        if len(self.steps) == 1:
            return to_array_list(head_result)[: len(self.outputs)]
        values, result = list(inputs), to_array_list(head_result)[0]
        for index, step in enumerate(self.steps[1:]):
            values.append(round_result(result, self.steps[index].dtype, index))
            args = (None if arg == ABSENT else values[arg] for arg in step.args)
            result = to_array(self.ops[index + 1].compute(step.attrs, *args))
        return [result, values[-1]][: len(self.outputs)]


def to_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but a traced array stays what it is."""
    return np.asarray(value, like=value if hasattr(value, "__array_function__") else None)


def to_array_list(result: Any) -> list[np.ndarray]:
    return [to_array(part) for part in (result if isinstance(result, list | tuple) else [result])]


def get_compute_dtype(dtype: str) -> str:
    """Return the dtype that ops compute in. Cores accumulate narrow floats in float32 and round once."""
    if dtype == "float16" or dtype in EXTENSION_DTYPES:
        return "float32" if is_float(dtype) else "int8"
    return dtype


@cache
def _get_numpy_compute_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(get_compute_dtype(dtype.name))


def widen_array(values: np.ndarray) -> np.ndarray:
    return cast_array(values, _get_numpy_compute_dtype(values.dtype))


def evaluate_op(
    op: Op, attrs: Attrs, inputs: Sequence[np.ndarray | None], index: int, output: Operand
) -> np.ndarray:
    """Return output `index` of `op` for the ND arrays `inputs`, in the dtype of `output`."""
    arrays = [array if array is None or op.keeps_types else widen_array(array) for array in inputs]
    with np.errstate(all="ignore"):
        result = check_output_shape(to_array_list(op.compute(attrs, *arrays))[index], output)
        return result.astype(to_numpy_dtype(output.dtype), copy=False)


def check_output_shape(result: np.ndarray, output: Operand) -> np.ndarray:
    if result.shape != output.shape:
        raise Invalid(f"the result has shape {list(result.shape)}, expected {list(output.shape)}")
    return result


@cache_until_registration
def decode_kernel(code: bytes) -> Kernel:
    try:
        steps, inputs, outputs, *options = json.loads(code)
        kernel = Kernel(
            tuple(Step(*step) for step in steps),
            tuple(Port(*port) for port in inputs),
            tuple(Port(*port) for port in outputs),
            *options,
        )
        for port in (*kernel.inputs, *kernel.outputs):
            _ = to_numpy_dtype(port.dtype), GE_NUMBERS[port.format]
        in_range = [
            ABSENT <= arg < len(inputs) + index
            for index, step in enumerate(kernel.steps)
            for arg in step.args
        ]
        if not (kernel.steps and kernel.outputs and all(in_range) and kernel.core in CORES):
            raise ValueError("it has no step, output or known core, or a step reads a missing value")
    except (ValueError, TypeError, KeyError) as error:
        raise DeviceFaultError(ErrorCode.BAD_KERNEL, f"the kernel's code is corrupt: {error}") from error
    return kernel
