"""The records that describe passes to the native routines. Every field is stored as an int64."""

from enum import IntEnum, auto
from typing import Any, NamedTuple

LANES = 16  # the float32 elements of one vector
VECTOR_BYTES = 4 * LANES
TILE_VECTORS = 32  # the size of one register
REGISTER_BYTES = TILE_VECTORS * VECTOR_BYTES
REGISTER_COUNT = 64
FLOAT_DTYPES = ("float32", "float16", "bfloat16")
STORED_DTYPES = (*FLOAT_DTYPES, "bool")
RANGES_SLOT, SCRATCH_SLOT = 0, 1
# Byte offsets in the threads' control block. The counter that the caller waits for has its own cache line.
UNCLAIMED_COUNT, BACK_INDEX, CURRENT_PASS, CURRENT_SLOTS, STOP_FLAG, FINISHED_COUNT = 0, 8, 16, 24, 32, 128
CONTROL_BYTES = 256


class Access(IntEnum):
    """Where the lanes of one vector are in memory."""

    CONTIGUOUS = 0
    BROADCAST = 1
    INDEXED = 2


class Routine(IntEnum):
    ELEMENTWISE = 0
    SLOT = auto()
    PRODUCT = auto()  # plus an index into PRODUCT_VARIANTS


class ProductVariant(NamedTuple):
    """The sums of `rows` x `blocks` vectors stay in the CPU's registers."""

    right_dtype: str
    rows: int
    blocks: int
    is_depthwise: bool = False  # each column has its own left operand


PRODUCT_VARIANTS = [
    *(ProductVariant(dtype, *tile) for dtype in FLOAT_DTYPES for tile in ((6, 1), (1, 4))),
    ProductVariant("float32", 6, 1, is_depthwise=True),
]


UFUNCS = (
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal", "equal",
    "negative", "absolute", "sqrt", "exp", "tanh", "where",
)  # fmt: skip
OPCODES: dict[tuple[str, ...], int] = {
    operation: opcode
    for opcode, operation in enumerate(
        [
            *((name,) for name in UFUNCS),
            *(("load", dtype) for dtype in STORED_DTYPES),
            *(("store", dtype) for dtype in STORED_DTYPES),
            *(("round", dtype) for dtype in FLOAT_DTYPES[1:]),
            ("reduce", "add"),
            ("reduce", "maximum"),
        ]
    )
}


class Instruction(NamedTuple):
    """One operation on a tile. Element (row, column) of its memory operand is at rows[row] + columns[column].

    A source with step 0 is the address of a constant vector. Any other is the byte offset of a register.
    """

    opcode: Any
    target: Any = 0
    first: Any = 0
    first_step: Any = 0
    second: Any = 0
    second_step: Any = 0
    third: Any = 0
    third_step: Any = 0
    slot: Any = 0  # the index of the base address of the memory operand
    offset: Any = 0  # in bytes
    rows: Any = 0
    columns: Any = 0
    access: Any = 0
    range_index: Any = 0  # where the largest magnitude before rounding to fp16 is recorded


class ElementwisePass(NamedTuple):
    """Runs instructions on every tile of a matrix. A block is `LANES` consecutive columns."""

    routine: Any
    task_count: Any
    row_count: Any
    column_count: Any
    task_rows: Any
    task_blocks: Any
    tasks_per_row: Any
    tile_rows: Any
    tile_blocks: Any
    instructions: Any
    instructions_end: Any


class ProductPass(NamedTuple):
    """Computes output[batch, row, column], the sum over the depth of left * right, in the scratch buffer.

    The fields in plural are the addresses of tables of element offsets.
    """

    routine: Any
    task_count: Any
    row_count: Any  # padded, like `block_count`, to whole tiles of the variant
    block_count: Any
    depth: Any
    task_row_count: Any
    task_block_count: Any
    tasks_per_row: Any
    tasks_per_batch: Any
    left_slot: Any
    left_offset: Any
    left_batches: Any
    left_rows: Any
    left_depths: Any
    left_blocks: Any  # only if it is depthwise
    right_slot: Any
    right_offset: Any
    right_batches: Any
    right_blocks: Any
    right_pitch: Any  # the bytes between consecutive terms
    output_offset: Any


class SlotPass(NamedTuple):
    """Points a slot to an address relative to another slot, so that the passes of a loop can be repeated."""

    routine: Any
    task_count: Any
    slot: Any
    base_slot: Any
    offset: Any  # in bytes


class Launch(NamedTuple):
    passes: Any  # the address of an array of addresses
    pass_count: Any
    slots: Any  # the address of the array of base addresses
    range_count: Any
