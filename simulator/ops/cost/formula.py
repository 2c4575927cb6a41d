"""The timing formula. It takes floats to estimate one kernel, and arrays to fit many."""

from typing import Any, NamedTuple

from ....data.chips.profiles import Chip
from ....data.tensors.formats import FRACTAL, ceil_div
from ..kernel.workload import BUFFER_BLOCK_BYTES
from ..work import CoreSplit, Work

DRAIN_BYTES_PER_CYCLE = 128  # of the narrowed result
FIRST_TILE_BYTES = 32 * 1024  # a core loads these before its pipelines overlap
_CONVOLUTION_KINDS = ("conv", "depthwise")


class NominalLoad(NamedTuple):
    """The time of each component alone at the chip's nominal rates, in microseconds."""

    launch: Any
    wide: Any  # launching blocks on additional cores
    setup: Any
    fill: Any
    cube: Any
    feed: Any
    vector: Any
    transcendental: Any  # further vector time, in functions such as Sigmoid and Gelu
    drain: Any  # of the cube's result, if it passes through the vector unit
    runs: Any  # one cycle per contiguous segment that is aligned to buffer blocks
    ragged: Any  # one cycle per unaligned segment
    tiny: Any  # one cycle per element of the segments that are shorter than a buffer block
    load: Any  # from L2 to the busiest core
    store: Any
    read: Any  # from memory to L2, with no cache hits
    write: Any
    weights: Any
    reload: Any
    link: Any
    floor: Any  # the lower bound, at peak rates
    pressure: Any  # a ratio: the kernel's bytes to the size of L2
    narrow: Any  # a ratio: the memory bandwidth to the bandwidth of the busy cores
    scalar: Any  # one cycle per operand
    tile: Any  # one cycle per L0C tile
    unfold: Any  # im2col from L1 to L0A
    burst: Any  # one cycle per DMA burst
    preload: Any  # the weights that reach L1 before the first product
    # These are 0 or 1, and select the coefficient of the same name. They apply only to convolutions.
    single_image: Any  # the chip has several cores, and the kernel cannot be split by image
    odd_blocks: Any  # the number of output channel blocks is odd, which restricts the vendor's filter tiles
    int8: Any


class Coefficients(NamedTuple):
    """The fitted parameters, with their priors. One without a comment scales the load of the same name."""

    launch: Any = 0.8
    wide: Any = 1.0
    setup: Any = 0.8
    fill: Any = 0.5
    cube: Any = 1.0
    feed: Any = 1.0
    vector: Any = 1.5
    drain: Any = 1.0
    runs: Any = 20.0
    ragged: Any = 60.0
    tiny: Any = 1.0
    load: Any = 1.5
    store: Any = 1.5
    memory: Any = 0.82  # scales all memory traffic; the nominal rate is for mixed reads and writes
    turnaround: Any = 0.75  # the penalty for alternating reads and writes
    write: Any = 1.0
    reload: Any = 0.2
    link: Any = 1.1
    read_odds: Any = 0.3  # the odds that an input misses L2 although it fits
    write_odds: Any = 0.1
    weight_odds: Any = 5.0
    eviction: Any = 1.0
    capacity: Any = 0.8  # the pressure at which the hit rate is halved
    sharpness: Any = 2.3  # the exponent of the hit rate's decline
    overlap: Any = 3.0  # pipelines combine as a norm of this order plus 1; 0 means no overlap
    duplex: Any = 2.5  # the order of the norm that combines loads and stores
    serial: Any = 0.5  # the fraction of the fused vector steps that does not overlap the cube
    cold_fill: Any = 0.5  # added to `fill` if the first tile comes from memory
    pace: Any = 1.0  # scales all pipelines of the core
    narrow: Any = 0.5
    scale: Any = 1.0  # scales the total time on the core
    scalar: Any = 30.0
    tile: Any = 100.0
    unfold: Any = 1.0
    burst: Any = 30.0
    preload: Any = 0.5  # the fraction of that load, or of the cube's time if less, that does not overlap
    transcendental: Any = 1.0  # on top of `vector`
    single_image: Any = 1.0  # scales the cube and vector times
    odd_blocks: Any = 1.0  # scales the time of the pipelines
    int8: Any = 1.0  # scales the time of the pipelines


class PipeTimes(NamedTuple):
    """The busy time of each pipe of the busiest core, as the profiler's counters measure it."""

    products: Any  # mac
    feed: Any  # mte1
    vector: Any  # vec
    load: Any  # mte2, which also waits for memory
    store: Any  # mte3 and fixpipe


class ResourceTimes(NamedTuple):
    launch: Any
    core: Any
    cube: Any
    vector: Any
    transfer: Any
    memory: Any
    link: Any
    saturating: Any  # the time of the kernel's traffic at the full memory bandwidth
    pipes: PipeTimes


def compute_nominal_load(work: Work, split: CoreSplit, chip: Chip, timing: str) -> NominalLoad:
    mhz, overheads, share = chip.mhz * chip.clock_ratio, chip.overheads, split.share
    memory_rate, l2_rate = chip.memory_gbps * 1e3, chip.core_l2_bytes_per_cycle * mhz
    core_rate = chip.core_memory_bytes_per_cycle * mhz
    read, written, product = work.read, work.written, work.product
    core_count = chip.cube_cores if product else chip.vector_cores
    busy_cores = min(split.blocks, core_count)
    total_bytes, l2_bytes = read + written, chip.l2_mib * 2**20
    vector_share, loaded_bytes, reloaded_bytes, peak_us = share, share * read, 0.0, 0.0
    if product:
        vector_share *= chip.cube_cores / chip.vector_cores
        reloaded_bytes = max(0.0, split.loaded * busy_cores - read)
        loaded_bytes = max(loaded_bytes, split.loaded, share * work.converted)
        peak_us = work.macs * min(work.width, 2) / (2 * FRACTAL**3 * chip.cube_cores * chip.mhz)
    segments_us = vector_share * work.runs / mhz
    is_aligned = work.run_bytes % BUFFER_BLOCK_BYTES == 0 and not work.padded
    is_tiny = work.run_bytes < BUFFER_BLOCK_BYTES and not work.padded
    wide_overhead = max(0.0, overheads.wide_kernel - overheads.kernel)
    is_convolution = work.op.kind in _CONVOLUTION_KINDS
    is_single_image = has_odd_blocks = False
    if product and is_convolution:
        is_single_image = core_count > 1 and product.m == work.pixels
        # The captures of the 310B, which has FixPipe, show no cost of an odd number of blocks.
        if work.op.kind == "conv" and not chip.has_fixpipe:
            has_odd_blocks = ceil_div(product.n, FRACTAL) % 2 == 1
    return NominalLoad(
        launch=0.0 if timing == "core" else work.launches * overheads.kernel,
        wide=work.launches * wide_overhead * (busy_cores - 1) / max(1, core_count - 1),
        setup=work.launches * (2 if work.width == 8 else 1),  # emulating 64-bit types takes more code
        fill=min(share * total_bytes, FIRST_TILE_BYTES) / min(core_rate, memory_rate / busy_cores),
        cube=split.steps / (mhz * chip.cube_efficiency),
        feed=split.feed / mhz,
        vector=vector_share * max(0.0, work.vector - work.transcendental) / mhz,
        transcendental=vector_share * min(work.vector, work.transcendental) / mhz,
        drain=share * written / (DRAIN_BYTES_PER_CYCLE * mhz) if product and not chip.split_cores else 0.0,
        runs=segments_us if is_aligned else 0.0,
        ragged=segments_us if not is_aligned and not is_tiny else 0.0,
        tiny=segments_us * work.run_bytes / work.width if is_tiny else 0.0,
        load=loaded_bytes / l2_rate,
        store=share * written / l2_rate,
        read=(read - work.weights) / memory_rate,
        write=written / memory_rate,
        weights=work.weights / memory_rate,
        reload=reloaded_bytes / memory_rate,
        link=work.sent / (chip.link_gbps * 1e3),
        floor=max(peak_us, (total_bytes - l2_bytes) / (chip.peak_memory_gbps * 1e3)),
        pressure=total_bytes / l2_bytes + 1e-9,
        narrow=memory_rate / (busy_cores * core_rate),
        scalar=work.launches * work.operands / mhz,
        tile=split.tiles / mhz,
        unfold=split.unfolded / mhz,
        burst=share * work.bursts / mhz,
        preload=split.preloaded / core_rate if work.weights else 0.0,
        single_image=float(is_single_image),
        odd_blocks=float(has_odd_blocks),
        int8=float(is_convolution and work.width == 1),
    )


def compute_resource_times(load: NominalLoad, fit: Coefficients) -> ResourceTimes:
    hit_rate = 1 / (1 + (load.pressure / fit.capacity) ** fit.sharpness)
    cold_fraction = load.weights / (load.read + load.weights + 1e-12)
    fetch = (
        load.read * (1 - hit_rate / (1 + fit.read_odds))
        + load.weights * (1 - hit_rate / (1 + fit.weight_odds))
        + load.reload * (1 - hit_rate) * fit.reload
    )
    # Data from memory evicts cache lines, which must then be written back.
    flush = load.write * (1 - hit_rate / (1 + fit.write_odds + fit.eviction * cold_fraction)) * fit.write
    saturating = fit.memory * (fetch + flush + fit.turnaround * fetch * flush / (fetch + flush + 1e-12))
    order, compute_pace = 1 + fit.overlap, fit.pace * fit.single_image**load.single_image
    products, feed = (
        load.cube * fit.cube + load.tile * fit.tile,
        load.feed * fit.feed + load.unfold * fit.unfold,
    )
    cube = compute_pace * (products**order + feed**order) ** (1 / order)
    segments = load.runs * fit.runs + load.ragged * fit.ragged + load.tiny * fit.tiny
    fused = compute_pace * ((load.vector + load.transcendental * fit.transcendental) * fit.vector + segments)
    vector = fused + compute_pace * load.drain * fit.drain
    duplex_sum = (load.load * fit.load) ** fit.duplex + (load.store * fit.store) ** fit.duplex
    transfer = fit.pace * (duplex_sum ** (1 / fit.duplex) + load.burst * fit.burst)
    memory = saturating * (1 + (load.narrow * fit.narrow) ** 6) ** (1 / 6)
    pipelines = (cube**order + vector**order + transfer**order + memory**order) ** (1 / order)
    pipelines = pipelines + fit.serial * cube * fused / (cube + fused + 1e-9)
    pipelines = pipelines + fit.preload * cube * load.preload / (cube + load.preload + 1e-9)
    pipelines = pipelines * fit.odd_blocks**load.odd_blocks * fit.int8**load.int8
    link = load.link * fit.link
    fill = load.fill * (fit.fill + cold_fraction * fit.cold_fill)
    core = fit.scale * (load.setup * fit.setup + load.scalar * fit.scalar + fill + pipelines + link)
    launch = load.launch * fit.launch + load.wide * fit.wide
    pipes = PipeTimes(
        compute_pace * products,
        compute_pace * feed,
        vector,
        ((fit.pace * load.load * fit.load) ** 2 + (memory * fetch / (fetch + flush + 1e-12)) ** 2) ** 0.5,
        ((fit.pace * load.store * fit.store) ** 2 + (memory * flush / (fetch + flush + 1e-12)) ** 2) ** 0.5,
    )
    return ResourceTimes(launch, core, cube, vector, transfer, memory, link, saturating, pipes)
