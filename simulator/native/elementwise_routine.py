"""Emits the routine that interprets the instructions of an `ElementwisePass`, tile by tile.

A register holds one tile, block after block. The lanes past the last column repeat the block's first lane.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from .emitter import FLOATS, INT32, INT64, INTS, Emitter, Value, Variable, make_vector_type
from .records import LANES, OPCODES, RANGES_SLOT, VECTOR_BYTES, Access, ElementwisePass, Instruction
from .vector_math import ELEMENT_TYPES, UFUNC_EMITTERS, narrow_vector, widen_vector

_PARTIAL = len(Access)  # a contiguous block that has fewer than LANES columns


class _Block(NamedTuple):
    position: Value  # in the tile
    columns: Value  # the address of the offsets of its lanes
    lane_count: Value


def _fold_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, vector.select_lanes([lane ^ distance for lane in range(LANES)]))
    return vector.get_lane(0)


def _select_maximum(first: Value, second: Value) -> Value:
    return first.emitter.select(first > second, first, second)


class _TileEmitter(NamedTuple):
    """Emits one instruction for one tile."""

    emitter: Emitter
    instruction: Instruction
    sources: list[tuple[Value, Value]]  # the address and the step of each
    slots: Value
    registers: Value
    column_count: Value
    first_row: Value
    row_count: Value
    first_block: Value
    block_count: Value

    def _load_source(self, port: int, index: Value) -> Value:
        start, step = self.sources[port]
        return self.emitter.load(start + index * step, FLOATS)

    def _load_first(self, index: Value) -> Value:
        return self._load_source(0, index)

    def _get_target(self, index: Value) -> Value:
        return self.registers + self.instruction.target + index * VECTOR_BYTES

    def _load_base(self) -> Value:
        return self.emitter.load(self.slots + self.instruction.slot * 8) + self.instruction.offset

    def _create_lane_mask(self, lane_count: Value) -> Value:
        return (
            self.emitter.make_constant(list(range(LANES)), INTS)
            < lane_count.convert("trunc", INT32).broadcast()
        )

    @contextmanager
    def _loop_blocks(self) -> Iterator[_Block]:
        with self.emitter.emit_loop(0, self.block_count) as index:
            column = (self.first_block + index) * LANES
            lane_count = self.emitter.select_minimum(self.column_count - column, LANES)
            yield _Block(index, self.instruction.columns + column * 4, lane_count)

    def _iterate_accesses(
        self, dtype: str, accesses: list[int]
    ) -> Iterator[tuple[int, _Block, Value, Callable]]:
        """Yield inside the loop over a block's rows, once for each kind of access.

        The last item maps a lane to its address.
        """
        emitter, instruction, base = self.emitter, self.instruction, self._load_base()
        width, rows = getattr(ELEMENT_TYPES[dtype], "width", 32) // 8, instruction.rows + self.first_row * 4
        with self._loop_blocks() as block:
            first_column, first_index = emitter.load_offset(block.columns, 0), block.position * self.row_count
            is_partial = instruction.access.equals(int(Access.CONTIGUOUS)) & (block.lane_count < LANES)
            selector = emitter.select(is_partial, emitter.make_constant(_PARTIAL), instruction.access)
            for access in emitter.emit_switch(selector, {access: access for access in accesses}):
                with emitter.emit_loop(0, self.row_count) as row:
                    offset = emitter.load_offset(rows, row) * width

                    def get_address(lane: Value | int | None = None, offset: Value = offset) -> Value:
                        column = first_column if lane is None else emitter.load_offset(block.columns, lane)
                        return base + column * width + offset

                    yield access, block, first_index + row, get_address

    @contextmanager
    def _track_range(self, dtype: str) -> Iterator[Callable[[Value], Value]]:
        """Yield a function that narrows a vector. For fp16, record the bits of the largest magnitude."""
        emitter = self.emitter
        if dtype != "float16":
            yield lambda x: narrow_vector(x, dtype)
            return
        largest = Variable(emitter.make_constant(0, INTS))

        def narrow_tracked(x: Value) -> Value:
            largest.value = _select_maximum(largest.value, x.convert("bitcast", INTS) & 0x7FFFFFFF)
            return narrow_vector(x, dtype)

        yield narrow_tracked
        bits = _fold_lanes(largest.value, _select_maximum).convert("zext", INT64)
        address = emitter.load(self.slots + RANGES_SLOT * 8) + self.instruction.range_index * 8
        with emitter.emit_if(bits > emitter.load_atomic(address)):
            emitter.update_atomic("max", address, bits)

    def emit_ufunc(self, name: str) -> None:
        """A register has room for an even number of vectors, so each iteration computes two."""
        with self.emitter.emit_loop(0, self.row_count * self.block_count, 2) as start:
            operands = {
                index: [self._load_source(port, index) for port in range(3)] for index in (start, start + 1)
            }
            for index, vectors in operands.items():
                self.emitter.store(self._get_target(index), UFUNC_EMITTERS[name](*vectors))

    def emit_round(self, dtype: str) -> None:
        with (
            self._track_range(dtype) as narrow,
            self.emitter.emit_loop(0, self.row_count * self.block_count) as index,
        ):
            self.emitter.store(self._get_target(index), widen_vector(narrow(self._load_first(index)), dtype))

    def emit_load(self, dtype: str) -> None:
        emitter, element_type = self.emitter, ELEMENT_TYPES[dtype]
        for access, block, index, get_address in self._iterate_accesses(dtype, [*Access, _PARTIAL]):
            if access == Access.BROADCAST:
                stored = emitter.load(get_address(), element_type).broadcast()
            elif access == Access.INDEXED:
                stored = emitter.make_constant(0, make_vector_type(element_type))
                for lane in range(LANES):
                    stored = stored.replace_lane(lane, emitter.load(get_address(lane), element_type))
            else:
                stored = emitter.load(get_address(), make_vector_type(element_type))
            x = widen_vector(stored, dtype)
            if access == _PARTIAL:
                x = emitter.select(self._create_lane_mask(block.lane_count), x, x.select_lanes([0] * LANES))
            emitter.store(self._get_target(index), x)

    def emit_store(self, dtype: str) -> None:
        emitter, width = self.emitter, getattr(ELEMENT_TYPES[dtype], "width", 32) // 8
        with self._track_range(dtype) as narrow:
            accesses = [Access.CONTIGUOUS, Access.INDEXED, _PARTIAL]
            for access, block, index, get_address in self._iterate_accesses(dtype, accesses):
                stored = narrow(self._load_first(index))
                if access == Access.CONTIGUOUS:
                    emitter.store(get_address(), stored)
                    continue
                emitter.store(spill := self._get_target(index), stored)
                if access == Access.INDEXED:
                    with emitter.emit_loop(0, block.lane_count) as lane:
                        emitter.store(
                            get_address(lane), emitter.load(spill + lane * width, ELEMENT_TYPES[dtype])
                        )
                    continue
                for count in (8, 4, 2, 1):
                    with emitter.emit_if((block.lane_count & count) > 0):
                        start = (block.lane_count & (LANES - 2 * count)) * width
                        part = emitter.load(spill + start, make_vector_type(ELEMENT_TYPES[dtype], count))
                        emitter.store(get_address() + start, part)

    def emit_reduce(self, name: str) -> None:
        """The target register accumulates each row's vectors, from the first tile of the row to the last."""
        emitter, base = self.emitter, self._load_base()
        identity = emitter.make_constant(0.0 if name == "add" else float("-inf"), FLOATS)

        def combine(first: Value, second: Value) -> Value:
            return UFUNC_EMITTERS[name](first, second, second)

        with self._loop_blocks() as block:
            mask, position = self._create_lane_mask(block.lane_count), self.first_block + block.position
            with emitter.emit_loop(0, self.row_count) as row:
                x = emitter.select(mask, self._load_first(block.position * self.row_count + row), identity)
                previous = Variable(identity)
                with emitter.emit_if(position > 0):
                    previous.value = emitter.load(self._get_target(row), FLOATS)
                emitter.store(self._get_target(row), combine(previous.value, x))
        is_last_tile = (self.first_block + self.block_count) * LANES >= self.column_count
        with emitter.emit_if(is_last_tile), emitter.emit_loop(0, self.row_count) as row:
            address = base + emitter.load_offset(self.instruction.rows, self.first_row + row) * 4
            emitter.store(address, _fold_lanes(emitter.load(self._get_target(row), FLOATS), combine))


def emit_elementwise_routine(module: ir.Module, name: str) -> None:
    """The function's parameters are the pass, the slots, the registers and the task index."""
    for operation in OPCODES:
        emitter = Emitter(module, "_".join(operation), 8)
        address, slots, registers, *tile = emitter.parameters
        instruction = emitter.load_record(Instruction, address)
        sources = [
            (getattr(instruction, port), getattr(instruction, f"{port}_step"))
            for port in ("first", "second", "third")
        ]
        sources = [(source + emitter.select(step > 0, registers, 0), step) for source, step in sources]
        tile_emitter = _TileEmitter(emitter, instruction, sources, slots, registers, *tile)
        kind, argument = operation if len(operation) > 1 else ("ufunc", *operation)
        getattr(tile_emitter, f"emit_{kind}")(argument)
        emitter.emit_return()
    emitter = Emitter(module, name, 4)
    record, slots, registers, task = emitter.parameters
    job = emitter.load_record(ElementwisePass, record)
    start_row, start_block = (
        task // job.tasks_per_row * job.task_rows,
        task % job.tasks_per_row * job.task_blocks,
    )
    end_row = emitter.select_minimum(start_row + job.task_rows, job.row_count)
    end_block = emitter.select_minimum(
        start_block + job.task_blocks, (job.column_count + (LANES - 1)) // LANES
    )
    with (
        emitter.emit_loop(start_row, end_row, job.tile_rows) as row,
        emitter.emit_loop(start_block, end_block, job.tile_blocks) as block,
    ):
        row_count = emitter.select_minimum(end_row - row, job.tile_rows)
        block_count = emitter.select_minimum(end_block - block, job.tile_blocks)
        with emitter.emit_loop(
            job.instructions, job.instructions_end, 8 * len(Instruction._fields)
        ) as address:
            arguments = (address, slots, registers, job.column_count, row, row_count, block, block_count)
            for operation in emitter.emit_switch(emitter.load(address), OPCODES):
                emitter.call("_".join(operation), INT64, *arguments)
    emitter.emit_return()
