"""Plans the pass that evaluates an expression: its vector axis, its registers, its tiles and its tasks."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...data.tensors.dtypes import get_item_size
from ...data.tensors.formats import ceil_div, round_up
from .expressions import Expression
from .program import UNCHECKED_RANGE, Program
from .records import (
    LANES,
    OPCODES,
    REGISTER_BYTES,
    REGISTER_COUNT,
    TILE_VECTORS,
    VECTOR_BYTES,
    Access,
    ElementwisePass,
    Instruction,
    Routine,
)
from .views import UntraceableError, View, classify_access, create_table, merge_axes

_INDEXED_LOAD_COST, _INDEXED_STORE_COST = 5, 10  # relative to a contiguous access
_MAX_MERGED_COLUMNS = 1 << 14
_MIN_TASK_VECTORS = 512  # a smaller task takes less time than passing it to another core
_MAX_TASKS = 64


class Sink(NamedTuple):
    """Where a pass writes its result. With a `reduction`, `view` has size 1 on the last axis."""

    view: View
    range_index: int = UNCHECKED_RANGE
    reduction: str = ""


def _select_column_axes(loads: Sequence[View], stores: Sequence[View]) -> tuple[int, ...]:
    """Return the axes along which vectors are cheapest to access. The others become rows."""
    shape = stores[0].shape
    positions = [position for position, size in enumerate(shape) if size > 1]
    candidates: list[tuple[int, ...]] = [(position,) for position in reversed(positions)]
    for count in range(2, len(positions) + 1):
        if prod(shape[position] for position in positions[-count:]) <= _MAX_MERGED_COLUMNS:
            candidates.insert(0, tuple(positions[-count:]))

    def estimate_cost(columns: tuple[int, ...]) -> float:
        cost, size = 1, prod(shape[position] for position in columns)
        for views, indexed_cost in ((loads, _INDEXED_LOAD_COST), (stores, _INDEXED_STORE_COST)):
            for view in views:
                access = classify_access(merge_axes(tuple(view.axes[position] for position in columns)))
                cost += indexed_cost if access == Access.INDEXED else 1
        row_count = prod(shape) // size
        # The loops run over the rows of each block, and a partial block is slower than a full one.
        return cost * (size + 2 * (-size % LANES)) / size * (1 + 2 / min(row_count, 8))

    return min(candidates, key=estimate_cost, default=())


def _select_tile_blocks(matrices: Sequence[View]) -> int:
    """Blocked and transposed operands are consecutive along the rows, and the others along the columns."""
    columns = [matrix.axes[1] for matrix in matrices if matrix.axes[0].stride or matrix.axes[0].table]
    dense_count = sum(axis.stride == 1 for axis in columns)
    other_count = sum(axis.stride not in (0, 1) or bool(axis.table) for axis in columns)
    return 4 if not other_count else 2 if dense_count else 1


def _create_access(program: Program, operation: tuple[str, str], matrix: View, **fields: int) -> Instruction:
    rows, columns = matrix.axes
    return Instruction(
        OPCODES[operation],
        slot=matrix.slot,
        offset=matrix.offset * get_item_size(matrix.dtype),
        rows=program.retain_array(create_table(rows)),
        columns=program.retain_array(create_table(columns, round_up(columns.size, LANES))),
        access=classify_access(columns),
        **fields,
    )


def _encode_instructions(
    program: Program, nodes: list[Expression], matrices: dict[View, View], sinks: Sequence[Sink]
) -> list[Instruction]:
    """Register 0 is the accumulator of a reduction, and register 1 is the temporary of a store."""
    free_registers = list(range((REGISTER_COUNT - 1) * REGISTER_BYTES, REGISTER_BYTES, -REGISTER_BYTES))
    last_users = {operand: node for node in nodes for operand in node.operands}
    sources: dict[Expression, tuple[int, int]] = {}
    instructions = []
    for node in nodes:
        if not (node.view or node.operation):
            sources[node] = (program.retain_scalar(node.scalar), 0)
            continue
        for operand in dict.fromkeys(node.operands):
            if last_users[operand] is node and sources[operand][1]:
                free_registers.append(sources[operand][0])
        if not free_registers:
            raise UntraceableError(f"an expression needs more than {REGISTER_COUNT} registers")
        sources[node] = (target := free_registers.pop(), VECTOR_BYTES)
        if node.view:
            instructions.append(
                _create_access(program, ("load", node.view.dtype), matrices[node.view], target=target)
            )
        else:
            fields = (field for operand in node.operands for field in sources[operand])
            instruction = Instruction(OPCODES[node.operation], target, *fields)
            instructions.append(instruction._replace(range_index=node.range_index))
    first, first_step = sources[nodes[-1]]
    for view, range_index, reduction in sinks:
        operation, target = (
            (("reduce", reduction), 0) if reduction else (("store", view.dtype), REGISTER_BYTES)
        )
        fields = {"target": target, "first": first, "first_step": first_step, "range_index": range_index}
        instructions.append(_create_access(program, operation, matrices[view], **fields))
    return instructions


def plan_elementwise_pass(program: Program, expression: Expression, *sinks: Sink) -> int:
    """Return the address of the pass that writes `expression` to `sinks`."""
    has_reduction = any(sink.reduction for sink in sinks)
    shape, nodes = expression.shape if has_reduction else sinks[0].view.shape, expression.list_nodes()
    loads = {node.view: node.view.broadcast_to(shape) for node in nodes if node.view}
    stores = {sink.view: sink.view.broadcast_to(shape) for sink in sinks}
    columns = (
        (len(shape) - 1,) if has_reduction else _select_column_axes([*loads.values()], [*stores.values()])
    )
    rows = [position for position in range(len(shape)) if position not in columns]
    matrices = {
        key: view._replace(
            axes=tuple(
                merge_axes(tuple(view.axes[position] for position in group)) for group in (rows, columns)
            )
        )
        for key, view in (loads | stores).items()
    }
    row_count, column_count = matrices[sinks[0].view].shape
    block_count = ceil_div(column_count, LANES)
    tile_blocks = min(block_count, max(_select_tile_blocks([*matrices.values()]), TILE_VECTORS // row_count))
    tile_rows = min(row_count, TILE_VECTORS // tile_blocks)
    task_vectors = max(_MIN_TASK_VECTORS * 4 // max(4, len(nodes)), row_count * block_count // _MAX_TASKS)
    task_blocks = (
        block_count
        if has_reduction
        else min(block_count, round_up(ceil_div(task_vectors, tile_rows), tile_blocks))
    )
    task_rows = round_up(max(1, task_vectors // task_blocks), tile_rows)
    tasks_per_row = ceil_div(block_count, task_blocks)
    instructions = _encode_instructions(program, nodes, matrices, sinks)
    start = program.retain_record(instructions)
    return program.retain_record(
        ElementwisePass(
            routine=Routine.ELEMENTWISE,
            task_count=ceil_div(row_count, task_rows) * tasks_per_row,
            row_count=row_count,
            column_count=column_count,
            task_rows=task_rows,
            task_blocks=task_blocks,
            tasks_per_row=tasks_per_row,
            tile_rows=tile_rows,
            tile_blocks=tile_blocks,
            instructions=start,
            instructions_end=start + 8 * len(Instruction._fields) * len(instructions),
        )
    )
