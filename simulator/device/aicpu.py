"""An AI CPU. It reads its op from the NodeDef in its args, and its shapes from the ext info."""

from collections.abc import Sequence

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode
from ...data.layouts.aicpu_args import Launch, read_cc_launch, read_tf_launch
from ...data.layouts.ext_info import SUMMARY_DATA_POINTER, SUMMARY_SIZE, ResultSummary, ShapeType
from ...data.layouts.packing import ADDRESS_SIZE
from ...data.tensors.dtypes import GE_NUMBERS
from ...data.tensors.formats import ND
from ..ops.base import Operand
from ..ops.cost import Cost, estimate_cpu_cost
from ..ops.kernel.definition import ABSENT, Kernel, Port, Step, to_array_list
from ..ops.kernel.workload import Workload
from .memory import Memory
from .operands import apply_runtime_shape, check_no_overlap, load_operand, run_kernel_checked, store_operand
from .operations import AccessMode, BoundOperation, DeviceOperation, NumericState, check_operand_sizes

REGISTRY_ATTRIBUTE = "_opp_path"
KERNEL_TYPES = {"tf": 1, "cc": 2, "custom_cc": 4, "host_cc": 0x40}  # host_cc is not a GE type
_DTYPES = {number: name for name, number in GE_NUMBERS.items()}


class AiCpuOperation(DeviceOperation):
    def __init__(self, workload: Workload, launch: Launch, on_host: bool, block_dim: int) -> None:
        self.workload, self.launch, self.block_dim = workload, launch, block_dim
        self.unit = "HOST_CPU" if on_host else "AI_CPU"
        self.sizes = check_operand_sizes(
            *(operand.nbytes for operand in (*workload.inputs, *workload.outputs))
        )
        self.access_modes = [AccessMode.READ] * len(workload.inputs)
        self.access_modes += [AccessMode.WRITE] * len(workload.outputs)
        self.completion_event = launch.ext_info.wait_event  # a blocking op records it when it finishes

    def estimate_cost(self, chip: Chip, cold: tuple[float, ...]) -> Cost:
        return estimate_cpu_cost(self.workload.scalar_work, chip, self.block_dim, self.unit == "HOST_CPU")

    def run(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        check_no_overlap(addresses, self.sizes, self.access_modes)
        run_kernel_checked(lambda: self._compute_outputs(numerics, addresses), self.workload.inputs)

    def _compute_outputs(self, numerics: NumericState, addresses: Sequence[int]) -> None:
        workload, kernel, ext_info = self.workload, self.workload.kernel, self.launch.ext_info
        inputs = [load_operand(numerics, *pair) for pair in zip(addresses, workload.inputs, strict=False)]
        results = to_array_list(kernel.head.compute(kernel.attrs, *kernel.select_head_inputs(inputs)))
        results = results[: len(workload.outputs)]
        # With these two shape types, the outputs are allocated for their upper bounds.
        reports_shapes = ext_info.shape_type in (ShapeType.RANGE, ShapeType.COMPUTE)
        for address, output, values in zip(addresses[len(inputs) :], workload.outputs, results, strict=True):
            operand = apply_runtime_shape(output, values) if reports_shapes else output
            store_operand(numerics, address, operand, values, step=0)
        if ext_info.shape_type == ShapeType.RANGE:
            ext_info.set_output_shapes([values.shape for values in results])
            numerics.memory.write_bytes(self.launch.ext_info_address, bytes(ext_info.data))
        for address, summary, values in zip(
            self.launch.output_addresses, _read_summaries(numerics.memory, self.launch), results, strict=False
        ):
            dims = np.array(values.shape, np.int64).tobytes()
            numerics.memory.write_bytes(summary.shape_address, dims)
            numerics.memory.write_bytes(
                address, summary._replace(shape_size=len(dims), data_size=values.nbytes).to_bytes()
            )


def _read_summaries(memory: Memory, launch: Launch) -> list[ResultSummary]:
    """Return the summaries that the output slots point to. Only shape type 4 has them."""
    if launch.ext_info.shape_type != ShapeType.COMPUTE:
        return []
    return [
        ResultSummary.from_bytes(memory.read_bytes(address, SUMMARY_SIZE))
        for address in launch.output_addresses
    ]


def _create_operand(dtype: int, dims: tuple[int, ...]) -> Operand:
    if dtype not in _DTYPES or min(dims, default=0) < 0:
        message = f"its args describe a tensor of type {dtype} and shape {list(dims)}"
        raise DeviceFaultError(ErrorCode.MALFORMED_NODE_DEF, message)
    return Operand(dims, _DTYPES[dtype])


def read_launch(memory: Memory, kernel_type: int, args: int) -> Launch:
    return (read_tf_launch if kernel_type == KERNEL_TYPES["tf"] else read_cc_launch)(memory.read_bytes, args)


def read_reported_shapes(memory: Memory, kernel_type: int, args: int) -> list[tuple[int, ...]]:
    """Return the output shapes that the kernel with these `args` has reported."""
    launch = read_launch(memory, kernel_type, args)
    if summaries := _read_summaries(memory, launch):
        dims = (memory.read_bytes(summary.shape_address, summary.shape_size) for summary in summaries)
        return [tuple(np.frombuffer(data, np.int64).tolist()) for data in dims]
    return [output.dims for output in launch.ext_info.outputs]


def decode_aicpu(memory: Memory, kernel_type: int, args: int, block_dim: int) -> BoundOperation:
    if kernel_type not in KERNEL_TYPES.values() or block_dim < 1:
        message = f"it requests {block_dim} blocks of AI CPU kernel type {kernel_type}"
        raise DeviceFaultError(ErrorCode.BAD_AICPU_LAUNCH, message)
    launch = read_launch(memory, kernel_type, args)
    node, shapes = launch.node, [*launch.ext_info.inputs, *launch.ext_info.outputs]
    tensors = [*node.inputs, *node.outputs]
    used_slots = [slot for slot, operand in enumerate(tensors) if operand]
    operands = [
        _create_operand(tensor.dtype, shape.dims)
        for tensor, shape in zip(tensors, shapes, strict=True)
        if tensor
    ]
    input_count = len(operands) - len(node.outputs)
    if not node.outputs:
        raise DeviceFaultError(ErrorCode.MALFORMED_NODE_DEF, "its args describe no output")
    attrs, ports = dict(node.attributes), tuple(Port(operand.dtype, ND, 1) for operand in operands)
    registry, input_indices = attrs.pop(REGISTRY_ATTRIBUTE, 0), iter(range(input_count))
    step = Step(
        node.op,
        attrs,
        [next(input_indices) if operand else ABSENT for operand in node.inputs],
        operands[input_count].dtype,
    )
    kernel = Kernel((step,), ports[:input_count], ports[input_count:], "", registry)
    _ = kernel.head  # faults now if the op is unknown
    workload = Workload(kernel, tuple(operands[:input_count]), tuple(operands[input_count:]))
    addresses = [*launch.input_addresses, *launch.output_addresses]
    slots = [launch.slots_address + ADDRESS_SIZE * slot for slot in range(len(addresses))]
    for slot, summary in enumerate(_read_summaries(memory, launch), len(launch.input_addresses)):
        addresses[slot], slots[slot] = summary.data_address, addresses[slot] + SUMMARY_DATA_POINTER
    operation = AiCpuOperation(workload, launch, kernel_type == KERNEL_TYPES["host_cc"], block_dim)
    return BoundOperation(
        operation, [addresses[slot] for slot in used_slots], [slots[slot] for slot in used_slots]
    )
