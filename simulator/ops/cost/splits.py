"""Splits work over the cores. Default tiling uses these rules, and vendor kernels are assumed to."""

from functools import cache
from math import ceil, inf, prod
from typing import NamedTuple

from ....data.chips.profiles import Chip
from ....data.tensors.formats import FRACTAL, ceil_div, round_up
from ..work import CoreSplit, Product, Work

L0A_BYTES_PER_CYCLE, L0B_BYTES_PER_CYCLE = 512, 256
BASE_M, BASE_N = 128, 256  # the tile that fills L0C
LOAD_BYTES_PER_STEP = 48  # bytes that a core loads during one fractal product
MIN_SPLIT_DEPTH = 256  # terms per block; a shorter sum is not split
MAX_SPLIT_RESULT_SIZE = 2**18  # elements; the sum of a larger filter gradient is split over fewer cores


class Grid(NamedTuple):
    """One block's part of a `Product`."""

    batch: int
    m: int
    n: int
    k: int


def count_vector_blocks(work: Work, row_count: float, chip: Chip) -> int:
    size = work.span or max(work.read, work.written)
    return max(1, min(chip.vector_cores, ceil(size / chip.block_bytes), int(row_count) or chip.vector_cores))


def count_cube_cores(work: Work, chip: Chip) -> int:
    """The vendor splits a large batch of convolutions only by image, which leaves some cores idle."""
    image_count = work.product.m // work.pixels if work.product and work.pixels else 0
    is_limited = work.op.kind in ("conv", "depthwise") and 0 < chip.convolution_cores <= image_count
    return min(chip.convolution_cores, chip.cube_cores) if is_limited else chip.cube_cores


@cache
def _list_factor_pairs(core_count: int) -> tuple[tuple[int, int], ...]:
    quotients = {core_count // divisor for divisor in range(1, core_count + 1)}
    return tuple(sorted((core_count // quotient, quotient) for quotient in quotients))


def choose_grid(product: Product, width: float, core_count: int) -> Grid:
    """Return the split of batch, M and N that minimizes the busiest core's multiply and load time."""
    batch, m, n, k, expansion = product
    rows, columns = ceil_div(m, FRACTAL), ceil_div(n, FRACTAL)
    load_steps = FRACTAL * FRACTAL * width / LOAD_BYTES_PER_STEP
    best_split, best_time = (batch, rows, columns), inf
    # `-(-a // b)` is `ceil_div`, inlined because this loop runs for every cube kernel.
    for batch_parts, matrix_parts in _list_factor_pairs(core_count) if batch > 1 else ((1, core_count),):
        block_batch = -(-batch // batch_parts)
        for row_parts, column_parts in _list_factor_pairs(matrix_parts):
            block_rows, block_columns = -(-rows // row_parts), -(-columns // column_parts)
            load_time = load_steps * (block_rows / expansion + block_columns) / 4
            time = block_batch * (block_rows * block_columns + load_time)
            if time < best_time:
                best_split, best_time = (block_batch, block_rows, block_columns), time
    block_batch, block_rows, block_columns = best_split
    return Grid(block_batch, block_rows * FRACTAL, block_columns * FRACTAL, k)


def split_cube_work(
    work: Work, product: Product, grid: Grid, chip: Chip, base_m: int = BASE_M, base_n: int = BASE_N
) -> CoreSplit:
    block_count = prod(map(ceil_div, product.dims, grid, strict=True))
    batch, m, n, k = map(min, grid, product.dims, strict=True)
    images = m / work.pixels if 0 < work.pixels < m else 1
    rows, columns = images * ceil(m / images / FRACTAL - 1e-9) * FRACTAL, round_up(n, FRACTAL)
    steps = rows * columns / FRACTAL**2 * ceil(k * min(work.width, 2) / (2 * FRACTAL)) * work.cube_passes
    left_bytes, right_bytes = k * work.width * m, k * work.width * n
    row_tiles, column_tiles = max(images, ceil_div(m, base_m)), ceil_div(n, base_n)
    left_feed = left_bytes * column_tiles / L0A_BYTES_PER_CYCLE
    feed = left_feed + right_bytes * row_tiles / L0B_BYTES_PER_CYCLE
    left_bytes /= product.expansion
    # Half of L1 holds a panel of one operand while the other operand is streamed.
    panel_bytes = chip.buffers.l1 * 512
    if min(left_bytes / row_tiles, right_bytes / column_tiles) > panel_bytes:
        loaded_bytes = left_bytes * column_tiles + right_bytes * row_tiles
    else:
        loaded_bytes = min(
            left_bytes + right_bytes * min(row_tiles, ceil(left_bytes / panel_bytes)),
            right_bytes + left_bytes * min(column_tiles, ceil(right_bytes / panel_bytes)),
        )
    matrix_count = ceil_div(block_count, chip.cube_cores) * batch
    return CoreSplit(
        block_count,
        share=matrix_count * m * n / (product.batch * product.m * product.n) * k / product.k,
        steps=matrix_count * steps,
        loaded=matrix_count * loaded_bytes,
        feed=matrix_count * feed,
        unfolded=matrix_count * left_feed * work.window_stride,
        tiles=matrix_count * row_tiles * column_tiles,
        preloaded=min(matrix_count * right_bytes, panel_bytes),
    )


def split_work(work: Work, chip: Chip, block_dim: int | None = None) -> CoreSplit:
    """Return the split of a kernel whose tiling is unknown. `block_dim` limits the number of cores."""
    if product := work.product:
        core_count = min(block_dim, chip.cube_cores) if block_dim else count_cube_cores(work, chip)
        if work.op.kind == "conv_filter_grad":
            # The result is small and the sum is long, so K is split and the cores accumulate in memory.
            max_parts = core_count * MAX_SPLIT_RESULT_SIZE // (product.batch * product.m * product.n)
            k_parts = max(1, min(core_count, product.k // MIN_SPLIT_DEPTH, max_parts))
            product_part = product._replace(k=ceil_div(product.k, k_parts))
            grid = choose_grid(product_part, work.width, core_count // k_parts)
        elif work.op.name == "ConvWithStatistics" and work.pixels:
            # Each core sums the statistics of whole images.
            block_images = ceil_div(product.m // work.pixels, core_count)
            grid = Grid(product.batch, block_images * work.pixels, product.n, product.k)
        else:
            grid = choose_grid(product, work.width, core_count)
        return split_cube_work(work, product, grid, chip)
    block_count = block_dim or count_vector_blocks(work, work.rows, chip)
    core_count = min(block_count, chip.vector_cores)
    share = ceil(work.rows / core_count) / work.rows if work.rows >= 1 else 1 / core_count
    return CoreSplit(block_count, share)
