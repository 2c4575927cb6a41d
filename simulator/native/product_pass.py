"""Plans matrix products. The left operand is read in place, so a convolution needs no im2col buffer."""

from math import prod

import numpy as np

from ...data.tensors.dtypes import get_item_size
from ...data.tensors.formats import ceil_div, round_up
from .elementwise_pass import Sink, plan_elementwise_pass
from .expressions import load_view
from .program import CONSTANTS_SLOT, Program
from .records import LANES, PRODUCT_VARIANTS, SCRATCH_SLOT, Access, ProductPass, ProductVariant, Routine
from .views import (
    UNIT_AXIS,
    Axis,
    View,
    classify_access,
    create_blocked_axis,
    create_dense_axes,
    create_table,
    merge_axes,
)

_MAX_VECTOR_ROWS = 2  # up to this many rows are multiplied one by one
_MAX_TASK_ROWS = 144  # their terms stay in the L2 cache while the task runs over its columns
_MIN_TASK_PRODUCTS, _MAX_TASK_PRODUCTS = 1 << 16, 1 << 23
_TARGET_TASK_COUNT = 32


def _pack_panels(program: Program, right: View, is_read_once: bool, dtype: str) -> View:
    """Return `right` in a layout with contiguous vectors, which are consecutive unless `is_read_once`."""
    *batch, depth, width = right.shape
    terms, columns = right.axes[-2:]
    is_constant, is_consecutive = right.slot in program.constant_slots, terms.stride <= LANES or depth == 1
    is_readable = right.dtype == dtype and not terms.table and classify_access(columns) == Access.CONTIGUOUS
    if is_readable and (is_consecutive or (is_read_once and not is_constant)):
        return right
    size = depth * round_up(width, LANES)
    buffer = program.allocate_buffer((*batch, size), dtype, CONSTANTS_SLOT if is_constant else SCRATCH_SLOT)
    matrix_axes = (Axis(depth, LANES), create_blocked_axis(width, LANES, depth * LANES))
    panels = buffer._replace(axes=(*buffer.axes[:-1], *matrix_axes))
    passes = program.setup_passes if is_constant else program.passes
    passes.append(plan_elementwise_pass(program, load_view(right), Sink(panels)))
    return panels


def _balance_parts(count: int, max_size: int, multiple: int) -> int:
    """Return the size of the fewest equal parts of `count` that are not much above `max_size`."""
    return round_up(ceil_div(count, ceil_div(count, max(max_size, multiple))), multiple)


def plan_product(program: Program, left: View, right: View, left_columns: Axis | None = None) -> View:
    """Add the passes of `left @ right`, and return the result. `left` is float32.

    With `left_columns`, each column of `right` is multiplied with its own `left`, at that column's offset.
    """
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (height, depth), width = left.shape[-2:], right.shape[-1]
    left = left.broadcast_to((*batch, height, depth))
    shares_right = prod(right.shape[:-2]) == 1
    left_batches = UNIT_AXIS if shares_right else merge_axes(left.axes[:-2])
    left_rows = merge_axes(left.axes[:-1]) if shares_right else left.axes[-2]
    is_vector = left_rows.size <= _MAX_VECTOR_ROWS and not left_columns
    dtype = "float32" if left_columns else right.dtype
    right = _pack_panels(program, right, is_vector, dtype).broadcast_to((*batch, depth, width))
    variant = ProductVariant(dtype, *((1, 4) if is_vector else (6, 1)), is_depthwise=bool(left_columns))
    row_count = round_up(left_rows.size, variant.rows)
    block_count = round_up(ceil_div(width, LANES), variant.blocks)
    output = program.allocate_buffer((left_batches.size, row_count, block_count * LANES))

    block_products = depth * LANES * (3 if is_vector or left_columns else 1)  # these are bound by loads
    total = left_batches.size * row_count * block_count * block_products
    task_products = min(max(total // _TARGET_TASK_COUNT, _MIN_TASK_PRODUCTS), _MAX_TASK_PRODUCTS)
    max_rows = max(task_products // (block_count * block_products), 24 if left_columns else _MAX_TASK_ROWS)
    task_rows = _balance_parts(
        row_count, min(max_rows, 48 if left_columns else 2 * _MAX_TASK_ROWS), variant.rows
    )
    task_blocks = _balance_parts(block_count, task_products // (task_rows * block_products), variant.blocks)
    tasks_per_row = ceil_div(block_count, task_blocks)
    tasks_per_batch = tasks_per_row * ceil_div(row_count, task_rows)

    def retain_table(axis: Axis, length: int = 0) -> int:
        return program.retain_array(create_table(axis, length))

    def retain_blocks(columns: Axis) -> int:
        """A padding block repeats the last block."""
        blocks = View(0, 0, dtype, (columns,)).select_indices(0, slice(None, None, LANES))
        return retain_table(blocks.axes[0], block_count)

    record = ProductPass(
        routine=Routine.PRODUCT + PRODUCT_VARIANTS.index(variant),
        task_count=left_batches.size * tasks_per_batch,
        row_count=row_count,
        block_count=block_count,
        depth=depth,
        task_row_count=task_rows,
        task_block_count=task_blocks,
        tasks_per_row=tasks_per_row,
        tasks_per_batch=tasks_per_batch,
        left_slot=left.slot,
        left_offset=left.offset * 4,
        left_batches=retain_table(left_batches),
        left_rows=retain_table(left_rows, row_count),
        left_depths=retain_table(left.axes[-1]),
        left_blocks=retain_blocks(left_columns) if left_columns else 0,
        right_slot=right.slot,
        right_offset=right.offset * get_item_size(dtype),
        right_batches=retain_table(UNIT_AXIS if shares_right else merge_axes(right.axes[:-2])),
        right_blocks=retain_blocks(right.axes[-1]),
        right_pitch=right.axes[-2].stride * get_item_size(dtype),
        output_offset=output.offset * 4,
    )
    program.passes.append(program.retain_record(record))
    pitch = block_count * LANES
    batch_axes = create_dense_axes(batch, pitch * (height if shares_right else row_count))
    return output._replace(
        axes=(*batch_axes, *create_dense_axes((height,), pitch), *create_dense_axes((width,)))
    )
