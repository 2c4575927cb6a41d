"""Emits the routines of a `ProductPass`. The order of each sum does not depend on the number of threads."""

from itertools import batched

from llvmlite import ir

from .emitter import FLOAT, FLOATS, Emitter, Variable, make_vector_type
from .records import SCRATCH_SLOT, VECTOR_BYTES, ProductPass, ProductVariant
from .vector_math import ELEMENT_TYPES, widen_vector

_DEPTH_STEP = 256  # this many vectors of the right operand stay in the L1 cache


def emit_product_routine(module: ir.Module, name: str, variant: ProductVariant) -> None:
    """The function's parameters are the pass, the slots, the registers and the task index."""
    right_dtype, is_depthwise = variant.right_dtype, variant.is_depthwise
    emitter = Emitter(module, name, 4)
    record, slots, _, task = emitter.parameters
    job, element_type = emitter.load_record(ProductPass, record), ELEMENT_TYPES[right_dtype]
    width, batch, part = (
        getattr(element_type, "width", 32) // 8,
        task // job.tasks_per_batch,
        task % job.tasks_per_batch,
    )
    start_row = part // job.tasks_per_row * job.task_row_count
    start_block = part % job.tasks_per_row * job.task_block_count
    end_row = emitter.select_minimum(start_row + job.task_row_count, job.row_count)
    end_block = emitter.select_minimum(start_block + job.task_block_count, job.block_count)
    left = emitter.load(slots + job.left_slot * 8) + job.left_offset
    left += emitter.load_offset(job.left_batches, batch) * 4
    right = emitter.load(slots + job.right_slot * 8) + job.right_offset
    right += emitter.load_offset(job.right_batches, batch) * width
    row_bytes = job.block_count * VECTOR_BYTES
    output = emitter.load(slots + SCRATCH_SLOT * 8) + job.output_offset + batch * job.row_count * row_bytes
    with (
        emitter.emit_loop(0, job.depth, _DEPTH_STEP) as start_term,
        emitter.emit_loop(start_block, end_block, variant.blocks) as first_block,
    ):
        end_term = emitter.select_minimum(start_term + _DEPTH_STEP, job.depth)
        blocks = [first_block + index for index in range(variant.blocks)]
        panels = [right + emitter.load_offset(job.right_blocks, block) * width for block in blocks]
        origin = left + emitter.load_offset(job.left_blocks, first_block) * 4 if is_depthwise else left
        with emitter.emit_loop(start_row, end_row, variant.rows) as first_row:
            rows = [first_row + index for index in range(variant.rows)]
            left_rows = [origin + emitter.load_offset(job.left_rows, row) * 4 for row in rows]
            targets = [output + row * row_bytes + block * VECTOR_BYTES for row in rows for block in blocks]
            sums = [Variable(emitter.make_constant(0.0, FLOATS)) for _ in targets]
            with emitter.emit_loop(start_term, end_term) as term:
                stored = (
                    emitter.load(panel + term * job.right_pitch, make_vector_type(element_type))
                    for panel in panels
                )
                factors = [widen_vector(vector, right_dtype) for vector in stored]
                offset = emitter.load_offset(job.left_depths, term)
                for left_row, totals in zip(
                    left_rows, batched(sums, variant.blocks, strict=True), strict=True
                ):
                    x = emitter.load_element(left_row, offset, FLOATS if is_depthwise else FLOAT)
                    x = x if is_depthwise else x.broadcast()
                    for factor, total in zip(factors, totals, strict=True):
                        total.value = emitter.call_intrinsic("fma", x, factor, total.value)
            with emitter.emit_if(start_term > 0):
                for target, total in zip(targets, sums, strict=True):
                    total.value += emitter.load(target, FLOATS)
            for target, total in zip(targets, sums, strict=True):
                emitter.store(target, total.value)
    emitter.emit_return()
