"""The work and the cost of compiled kernels and of the kernels in a vendor's file."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from ....data.chips.profiles import Chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.tensors.formats import ceil_div
from ..base import Attrs, Operand
from ..kernel.definition import ABSENT, OUTPUT_STAGE_ATTRIBUTE
from ..kernel.prologue import PrologueOp
from ..kernel.workload import ACCUMULATOR_BYTES, Workload
from ..placement import match_placement_rules
from ..registry import is_built_in, load_work_classes
from ..tiles import CubeTiles, Tiles
from ..work import CoreSplit, KernelCall, Product, StoredTensor, Work, WorkClass, make_stored_tensor
from .catalogue import classify_op_type
from .describe import describe_call, describe_elementwise, describe_product
from .estimator import Cost, estimate_cost
from .splits import Grid, split_cube_work, split_work

NO_TASK_ATTRIBUTE = "_no_task"  # GE's name for the attribute of an elided copy


def _to_stored_tensor(operand: Operand) -> StoredTensor:
    return make_stored_tensor(operand.storage_shape, operand.dtype, operand.format)


def _describe_head(workload: Workload, inputs: tuple[StoredTensor, ...], step_passes: list[float]) -> Work:
    """Return the work of the head op: in its work class if it has one, else from its own members."""
    head, attrs = workload.kernel.head, workload.kernel.attrs
    outputs = tuple(map(_to_stored_tensor, workload.outputs))
    # The prefix keeps a user's op out of every work class and calibration scope, whatever its name.
    name = (
        head.name if is_built_in(head.head if isinstance(head, PrologueOp) else head) else f"user:{head.name}"
    )
    if work_class := load_work_classes().get(name):
        call = KernelCall(work_class.with_fused_steps(step_passes), inputs, outputs, attrs)
        # The class's rule may reject operand forms that only ONNX allows.
        with suppress(InvalidInputError):
            work = describe_call(call, head.describe_work)
            if work.product or head.unit != "cube":
                return work
    if head.unit == "cube":

        def describe_declared_product(call: KernelCall) -> Work:
            return describe_product(call, call.inputs[0], workload.product, weight_bytes=0, features=())

        work_class = WorkClass(name, "matmul", describe_declared_product, 1, known=False)
        return head.describe_work(
            KernelCall(work_class.with_fused_steps(step_passes), inputs, outputs, attrs)
        )
    coverage = head.elements(*workload.rule_args) / max(1, *(tensor.size for tensor in inputs + outputs))
    passes = head.passes * coverage
    work_class = WorkClass(name, "elementwise", describe_elementwise, passes, known=False)
    return describe_call(
        KernelCall(work_class.with_fused_steps(step_passes), inputs, outputs, attrs), head.describe_work
    )


@lru_cache(maxsize=256)
def describe_workload(workload: Workload) -> Work:
    kernel, on_cube = workload.kernel, workload.kernel.head.unit == "cube"
    head_args = [arg for arg in kernel.steps[0].args if arg != ABSENT]
    fused_args = sorted(set(range(len(workload.inputs))) - set(head_args))
    inputs = tuple(_to_stored_tensor(workload.inputs[arg]) for arg in (*head_args, *fused_args))
    vector_ops = kernel.ops[1 + kernel.attrs.get(OUTPUT_STAGE_ATTRIBUTE, 0) :]
    step_passes = [op.passes for op in vector_ops if not (on_cube and op.in_cube_pipe)]
    product = Product._make(max(1, size) for size in workload.product) if on_cube else None
    return _describe_head(workload, inputs, step_passes)._replace(product=product, weights=0)


def describe_tiled_workload(
    workload: Workload, tiles: Tiles, chip: Chip, cold: tuple[float, ...] = ()
) -> tuple[Work, CoreSplit]:
    """`cold` is, by input, the fraction of its bytes that is not in L2."""
    work, block_count = describe_workload(workload), workload.compute_block_dim(tiles)
    if any(cold):
        cold_bytes = sum(size * fraction for size, fraction in zip(workload.bytes_read, cold, strict=False))
        work = work._replace(weights=min(cold_bytes, work.read))
    depth_block_count = workload.count_depth_blocks(tiles)
    if tiles.depth_per_block:
        partial_sum_bytes = depth_block_count * workload.outputs[0].size * ACCUMULATOR_BYTES
        work = work._replace(written=work.written + partial_sum_bytes)
    if not block_count:
        return work._replace(product=None), CoreSplit(blocks=1, share=1)
    if isinstance(tiles, CubeTiles):
        product = work.product or workload.product
        grid = Grid(tiles.single_batch, tiles.single_m, tiles.single_n, tiles.depth_per_block or product.k)
        return work, split_cube_work(work, product, grid, chip, tiles.base_m, tiles.base_n)
    share = min(1, tiles.per_block / workload.primary_output.storage_size) / depth_block_count
    return work, CoreSplit(block_count, share * ceil_div(block_count, chip.vector_cores))


def estimate_kernel_cost(workload: Workload, tiles: Tiles, chip: Chip, cold: tuple[float, ...] = ()) -> Cost:
    """Return the cost of a compiled AI Core kernel."""
    if NO_TASK_ATTRIBUTE in workload.kernel.attrs:
        return Cost(bound="no task")
    work, split = describe_tiled_workload(workload, tiles, chip, cold)
    return estimate_cost(work, split, chip, chip.kernel_timing, workload.kernel.core)


def is_placed_on_aicpu(call: KernelCall, op_type: str, chip: Chip) -> bool:
    """Apply the chip's placement rules to a profiler row. The dtypes of scalar inputs are ignored."""
    dtypes = {tensor.dtype for tensor in call.inputs if tensor.size > 1}
    output_dtypes = {tensor.dtype for tensor in call.outputs}
    rule = match_placement_rules(chip.placement, (op_type, call.op.name), dtypes, output_dtypes)
    return rule is not None and rule.engine != "aicore"


def estimate_vendor_kernel_cost(
    op_type: str,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    attrs: Attrs,
    chip: Chip,
    block_dim: int | None = None,
) -> Cost:
    """Return the cost of a vendor's AI Core kernel, or raise `unpriced_op`.

    The shapes of `inputs` and `outputs` are storage shapes, as in the vendor's files.
    """
    try:
        stored_inputs, stored_outputs = (
            tuple(make_stored_tensor(operand.shape, operand.dtype, operand.format) for operand in side)
            for side in (inputs, outputs)
        )
        call = KernelCall(classify_op_type(op_type), stored_inputs, stored_outputs, attrs)
        if not call.op.known:
            raise InvalidInputError(ErrorCode.UNPRICED_OP, "the cost model does not support this op type")
        work = describe_call(call)
    except (InvalidInputError, TypeError) as error:
        message = f"The time of {op_type} cannot be predicted: {error}."
        raise InvalidInputError(ErrorCode.UNPRICED_OP, message) from error
    return estimate_cost(work, split_work(work, chip, block_dim), chip, "graph")
