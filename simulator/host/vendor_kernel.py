"""A vendor's kernel. Its args cannot be decoded, so its accesses and cost come from its node."""

import json
from collections.abc import Iterator

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.tables.base import NONE
from ...data.tables.graph import CPU_ENGINES, Buffer, Node, Tensor
from ...data.tables.program import Task
from ...data.tables.vendor import Description
from ...data.tensors.dtypes import GE_NUMBERS
from ...data.vendor.dtypes import ELEMENT_TYPES
from ...data.vendor.graph import CLEAN_OP_TYPES, MAX_PADDING_BYTES
from ..device.aicore import CORE_UNITS
from ..device.operations import AccessMode, BoundOperation, DeviceOperation
from ..ops.base import Operand
from ..ops.cost import Cost, estimate_copy_cost, estimate_cpu_cost, estimate_vendor_kernel_cost
from ..ops.work import ScalarWork
from .graph import HostGraph
from .program import Program

_ENGINE_UNITS = {
    "aicpu": "AI_CPU",
    "aicpu_tf": "AI_CPU",
    "host_cpu": "HOST_CPU",
    "hccl": "HCCL",
    "rts": "SDMA",
}
_ANY_VECTOR_OP = "AutomaticBufferFusionOp"
_MODELLED_DTYPES = {*GE_NUMBERS, "bfloat16", "int4"}
_BITS = {element.name: element.bits for element in ELEMENT_TYPES.values()}
_SUBSTITUTE_DTYPES = {16: "float16", 32: "float32", 64: "int64", 128: "int64"}


def _create_operand(tensor: Tensor) -> Operand:
    dtype = (
        tensor.dtype
        if tensor.dtype in _MODELLED_DTYPES
        else _SUBSTITUTE_DTYPES.get(_BITS.get(tensor.dtype, 0), "int8")
    )
    return Operand(tuple(abs(dim) for dim in tensor.storage_shape), dtype, tensor.format, tensor.groups)


class _AsynchronousTask(DeviceOperation):
    """A task that has no node, such as a cache operation. It runs concurrently with later kernels."""

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        return Cost(chip.overheads.gap)


class OpaqueKernel(DeviceOperation):
    def __init__(self, graph: HostGraph, node: Node) -> None:
        self.graph, self.node = graph, node
        self.description = graph.tables.read_rows(Description)[node.id]
        self.unit = _ENGINE_UNITS.get(node.engine) or CORE_UNITS.get(node.core, self.unit)
        self.block_dim = graph.tilings[node.id].block_dim
        accesses = list(self._iterate_accesses())
        self.buffers, self.offsets, self.sizes, self.access_modes = (
            zip(*accesses, strict=True) if accesses else ((),) * 4
        )
        self.moved_bytes = sum(self.sizes)

    def _iterate_accesses(self) -> Iterator[tuple[int, int, int, AccessMode]]:
        """Yield (buffer, offset, size, mode). Reads are first, so an output that overlaps one is found."""
        tensors, buffers = self.graph.tensors, self.graph.tables.read_rows(Buffer)
        tiling = self.graph.tilings[self.node.id]
        for tensor in (tensors[index] for index in dict.fromkeys(self.node.inputs)):
            yield tensor.buffer, tensor.buffer_offset, tensor.bytes, AccessMode.READ
        for port, tensor in enumerate(tensors[index] for index in self.node.outputs):
            # The last bytes of a buffer are padding, which the kernel's last burst may write.
            remaining = buffers[tensor.buffer].size - tensor.buffer_offset
            size = remaining if 0 <= remaining - tensor.bytes < MAX_PADDING_BYTES else tensor.bytes
            mode = AccessMode.ACCUMULATE if port in tiling.cleared_outputs else AccessMode.WRITE
            yield tensor.buffer, tensor.buffer_offset, size, mode
        memset_node = self.description.cleared_by
        for buffer in tiling.workspaces:
            cleared = memset_node != NONE and buffer in self.graph.tilings[memset_node].workspaces
            yield buffer, 0, buffers[buffer].size, AccessMode.ACCUMULATE if cleared else AccessMode.WRITE

    def _list_operands(self) -> tuple[list[Operand], list[Operand]]:
        if self.node.op in CLEAN_OP_TYPES:
            return [], [Operand((self.moved_bytes // 4,), "float32")]
        tensors = self.graph.tensors
        inputs, outputs = (
            [_create_operand(tensors[tensor]) for tensor in side]
            for side in (self.description.operands, self.node.outputs)
        )
        return inputs, outputs

    def estimate_modelled_cost(self, chip: Chip) -> Cost | None:
        """Return None if the cost model does not support the kernel."""
        engine, (inputs, outputs) = self.node.engine, self._list_operands()
        if engine in CPU_ENGINES:
            element_count = max((operand.size for operand in inputs + outputs), default=0)
            return estimate_cpu_cost(ScalarWork(element_count, self.moved_bytes), chip)
        if engine == "rts":
            return estimate_copy_cost(self.moved_bytes, chip)
        return self._estimate_as_op(self.description.op, chip)

    def _estimate_as_op(self, op: str, chip: Chip) -> Cost | None:
        attributes = json.loads(self.description.attributes)
        try:
            return estimate_vendor_kernel_cost(
                op, *self._list_operands(), attributes, chip, self.block_dim or None
            )
        except InvalidInputError:
            return None

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        if cost := self.estimate_modelled_cost(chip):
            return cost
        approximation = self._estimate_as_op(_ANY_VECTOR_OP, chip) or estimate_copy_cost(
            self.moved_bytes, chip
        )
        return approximation._replace(basis="extrapolated")


def bind_opaque_kernel(graph: HostGraph, program: Program, task: Task) -> BoundOperation:
    if task.node == NONE:
        return BoundOperation(_AsynchronousTask(), (), ())
    try:
        kernel = OpaqueKernel(graph, graph.nodes[task.node])
        spaces = [graph.tables.read_rows(Buffer)[buffer].space for buffer in kernel.buffers]
    except IndexError as error:
        message = f"Task {task.id} references node {task.node}, but it or its tensors are not in the tables."
        raise DeviceFaultError(ErrorCode.BAD_TASK, message) from error
    bases = [program.bases[buffer] for buffer in kernel.buffers]
    if any(base == NONE and space != "weight" for base, space in zip(bases, spaces, strict=True)):
        message = f"Task {task.id} uses a buffer that has no address."
        raise DeviceFaultError(ErrorCode.BUFFER_NOT_PLACED, message)
    # Some buffers, such as variables, have no address in the plan, so their accesses are not checked.
    kernel.sizes = [0 if base == NONE else size for base, size in zip(bases, kernel.sizes, strict=True)]
    addresses = [base + offset for base, offset in zip(bases, kernel.offsets, strict=True)]
    return BoundOperation(kernel, addresses, program.create_virtual_slots(list(kernel.buffers)))
