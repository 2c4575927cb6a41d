"""Compares what the device decodes for each step with the step's node: kernel, shapes and addresses."""

from collections.abc import Iterator, Sequence
from math import prod

from ...data.errors import ErrorCode
from ...data.layouts import node_def
from ...data.layouts.collectives import Collective
from ...data.tables.base import NONE
from ...data.tables.findings import Finding
from ...data.tables.graph import CPU_ENGINES, Buffer, Node, Tensor
from ...simulator.device.aicore import AiCoreOperation
from ...simulator.device.aicpu import AiCpuOperation
from ...simulator.device.collectives import CollectiveOperation
from ...simulator.device.operations import BoundOperation, Copy, Fill, Switch
from ...simulator.device.trace import Step
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.ops.kernel.definition import Kernel
from ...simulator.ops.kernel.workload import ACCUMULATOR_BYTES
from ...simulator.ops.pseudo import get_pseudo_op

_COPY_ENGINES = ("rts", "hccl")
_NODE_OPERATIONS = (AiCoreOperation, AiCpuOperation, CollectiveOperation, Copy, Fill, Switch)

type _Mismatch = tuple[ErrorCode, str]
"""A finding code, and the predicate of a sentence about the step."""


def describe_kernel_difference(actual: Kernel, expected: Kernel) -> str:
    """Return the first field in which two kernels differ, or "" if they are equal."""
    if actual is expected or actual.to_bytes() == expected.to_bytes():
        return ""
    for actual_step, step in zip(actual.steps, expected.steps, strict=False):
        if actual_step.op == step.op and isinstance(actual_step.attrs, dict):
            for name in sorted(actual_step.attrs.keys() | step.attrs.keys()):
                value, expected_value = repr(actual_step.attrs.get(name)), repr(step.attrs.get(name))
                if value != expected_value:
                    return f"attribute {name!r} of {step.op} is {value:.80} instead of {expected_value:.80}"
        if actual_step != step:
            return f"a step is {tuple(actual_step)!r:.200} instead of {tuple(step)!r:.200}"
    fields = ("steps", "inputs", "outputs", "core", "registry", "has_overflow_flag")
    name = next((name for name in fields if getattr(actual, name) != getattr(expected, name)), "steps")
    return f"field {name!r} is {getattr(actual, name)!r:.200} instead of {getattr(expected, name)!r:.200}"


def _encode_head(kernel: Kernel) -> bytes:
    """Return the head op and its attributes as an AI CPU receives them, with floats as float32."""
    return node_def.encode_node(kernel.steps[0].op, kernel.attrs, (), ())


class OperandCheck:
    """Detects steps that compute a wrong result without a race, such as a read of the wrong live buffer."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.graph, self.program = diagnosis, diagnosis.graph, diagnosis.program
        # The dynamic executor builds these args from the graph itself.
        self._host_args = {launch.address for launch in self.program.launches}
        self._visited: set[tuple[object, ...]] = set()  # the locations of steps
        self._matching_kernels: set[tuple[object, ...]] = (
            set()
        )  # the inputs for which `_compare_aicore` passed
        self.findings: list[Finding] = []

    def visit_work(self, step: Step, node: Node | None, work: BoundOperation) -> None:
        key = (step.entry, step.context, step.thread)
        if key in self._visited or self.program.entries[step.entry].args in self._host_args:
            return
        self._visited.add(key)
        if mismatch := next(self._compare_work(node, work), None):
            (code, predicate), location = mismatch, step.location
            message = f"{self.diagnosis.describe_location(location)} {predicate}."
            self.findings.append(self.diagnosis.create_finding(code, message, [location]))

    def _compare_work(self, node: Node | None, work: BoundOperation) -> Iterator[_Mismatch]:
        operation = work.operation
        if not isinstance(operation, _NODE_OPERATIONS) or not operation.sizes:
            return
        if node is None:
            yield ErrorCode.WRONG_KERNEL, "belongs to no node of the graph"
            return
        tensors = [self.graph.tensors[tensor] for tensor in node.inputs + node.outputs]
        is_control = bool(node.subgraphs) and get_pseudo_op(node.op).is_control_flow
        if isinstance(operation, AiCoreOperation) and node.engine == "aicore" and not node.subgraphs:
            tiling = self.graph.tilings[node.id]
            key = (operation, node.kernel, tiling.tiling, *[tensor.shape for tensor in tensors])
            if key not in self._matching_kernels:
                if mismatch := next(self._compare_aicore(node, operation, tensors), None):
                    yield mismatch
                else:
                    self._matching_kernels.add(key)
            yield from self._compare_addresses(work, tensors, tiling.workspaces)
        elif isinstance(operation, AiCpuOperation) and node.engine in CPU_ENGINES and not node.subgraphs:
            yield from self._compare_aicpu(node, operation, work)
        elif collective := self.graph.get_collective(node):
            yield from self._compare_collective(node, collective, work)
        elif isinstance(operation, Copy) and node.engine in _COPY_ENGINES and not node.subgraphs:
            yield from self._compare_size(work, tensors[-1].bytes)
            yield from self._compare_addresses(work, [tensors[0], tensors[-1]])
        elif isinstance(operation, Switch) and is_control:
            yield from self._compare_size(work, tensors[0].bytes)
            yield from self._compare_addresses(work, tensors[:1])
            yield from self._compare_switch(node, operation)
        elif operation.op == "MemSet" and (tiling := self.graph.tilings[node.id]).clear_atomic:
            output = tensors[len(node.inputs)]
            yield from self._compare_size(work, prod(output.shape) * ACCUMULATOR_BYTES)
            targets = ([output], ()) if tiling.cleared_outputs else ([], tiling.workspaces[:1])
            yield from self._compare_addresses(work, *targets)
        elif operation.op == "WriteValue" and node.engine == "hccl":
            yield from self._compare_addresses(work, [], self.graph.tilings[node.id].workspaces[:1])
        else:
            yield ErrorCode.WRONG_KERNEL, f"runs {operation.op or operation.unit} work, unlike its node"

    def _compare_aicore(
        self, node: Node, operation: AiCoreOperation, tensors: list[Tensor]
    ) -> Iterator[_Mismatch]:
        workload = operation.workload
        if difference := describe_kernel_difference(workload.kernel, self.graph.get_kernel(node)):
            yield ErrorCode.WRONG_KERNEL, f"runs a kernel that differs from its node's: {difference}"
        for operand, tensor in zip(workload.inputs + workload.outputs, tensors, strict=True):
            if operand.shape != tensor.shape:
                shapes = f"{list(operand.shape)} for {tensor.name!r}, whose shape is {list(tensor.shape)}"
                yield ErrorCode.WRONG_SHAPE, f"has tiling data with shape {shapes}"
        # Another split of a sum rounds differently.
        field = f"depth_per_block={operation.tiles.depth_per_block}"
        tiling = self.graph.tilings[node.id].tiling
        if field not in tiling.split():
            yield ErrorCode.BAD_TILING, f"has {field}, but its node was tiled with {tiling}"

    def _compare_aicpu(
        self, node: Node, operation: AiCpuOperation, work: BoundOperation
    ) -> Iterator[_Mismatch]:
        workload, expected = operation.workload, self.graph.get_kernel(node)
        kernel = workload.kernel
        if _encode_head(kernel) != _encode_head(expected) or kernel.registry != expected.registry:
            heads = [f"{head.steps[0].op} with attributes {head.attrs!r:.200}" for head in (kernel, expected)]
            yield ErrorCode.WRONG_KERNEL, f"runs {heads[0]}, but its node is {heads[1]}"
        tensor_ids = (*expected.select_head_inputs(node.inputs), *node.outputs)
        tensors = [None if tensor is None else self.graph.tensors[tensor] for tensor in tensor_ids]
        operands = [*kernel.select_head_inputs(workload.inputs), *workload.outputs]
        actual_types = [operand and (operand.dtype, list(operand.shape)) for operand in operands]
        types = [tensor and (tensor.dtype, list(tensor.storage_shape)) for tensor in tensors]
        if actual_types != types:
            yield ErrorCode.WRONG_SHAPE, f"has operands {actual_types}, but its node has {types}"
        yield from self._compare_addresses(work, [tensor for tensor in tensors if tensor])

    def _compare_collective(
        self, node: Node, expected: Collective, work: BoundOperation
    ) -> Iterator[_Mismatch]:
        if not isinstance(work.operation, CollectiveOperation):
            yield ErrorCode.WRONG_KERNEL, f"runs {work.operation.unit} work instead of a collective"
            return
        for name, value, expected_value in zip(
            Collective._fields, work.operation.collective, expected, strict=True
        ):
            if value != expected_value:
                yield ErrorCode.WRONG_KERNEL, f"has {name} {value!r:.200} instead of {expected_value!r:.200}"
        tensors = [self.graph.tensors[tensor] for tensor in ((node.inputs or node.outputs)[0], *node.outputs)]
        yield from self._compare_addresses(work, tensors, self.graph.tilings[node.id].workspaces or (NONE,))

    def _compare_switch(self, node: Node, switch: Switch) -> Iterator[_Mismatch]:
        pseudo_op = get_pseudo_op(node.op)
        count = len(node.subgraphs) if pseudo_op.selects_by_index else 2
        if switch.branch_count != count:
            yield ErrorCode.WRONG_JUMP, f"has {switch.branch_count} targets instead of {count}"
        for value in range(-1 if switch.sizes[0] > 1 else 0, count + 1):
            expected = pseudo_op.select_branch(value, count)
            if (choice := switch.select_branch(value)) != expected:
                yield ErrorCode.WRONG_JUMP, f"takes branch {choice} instead of {expected} for value {value}"

    def _compare_size(self, work: BoundOperation, expected: int) -> Iterator[_Mismatch]:
        if (size := work.operation.sizes[0]) != expected:
            yield ErrorCode.WRONG_SHAPE, f"uses {size:,} bytes, but its node's tensor has {expected:,}"

    def _compare_addresses(
        self, work: BoundOperation, tensors: Sequence[Tensor], workspaces: Sequence[int] = ()
    ) -> Iterator[_Mismatch]:
        addresses, count = work.addresses, len(tensors) + len(workspaces)
        if len(addresses) != count:
            yield ErrorCode.WRONG_OPERAND, f"has {len(addresses)} operands instead of {count}"
            return
        slot_buffers, bases = self.program.slot_buffers, self.program.bases
        for index in range(count):
            if index < len(tensors):
                buffer, offset = tensors[index].buffer, tensors[index].buffer_offset
            else:
                buffer, offset = workspaces[index - len(tensors)], 0
            actual_buffer = slot_buffers.get(work.slots[index], NONE)
            # HazardCheck reports an address that has no relocation.
            if actual_buffer == NONE:
                continue
            actual_offset = addresses[index] - bases[actual_buffer]
            if (actual_buffer != buffer or actual_offset != offset) and work.operation.sizes[index]:
                actual, expected = (
                    self._describe_range(actual_buffer, actual_offset),
                    self._describe_range(buffer, offset),
                )
                yield ErrorCode.WRONG_OPERAND, f"has operand {index} at {actual} instead of {expected}"

    def _describe_range(self, buffer: int, offset: int) -> str:
        return f"offset {offset:,} of buffer {buffer} ({self.graph.tables.read_rows(Buffer)[buffer].name!r})"
