"""Seeded property tests: predicted time increases with work, and decreases with hardware resources.

The exceptions that the measurements show have tests of their own at the end of this file.
"""

from random import Random

import pytest

from npuflow.data.chips.profiles import load_chip
from npuflow.simulator.ops.cost.catalogue import classify_op_type
from npuflow.simulator.ops.cost.describe import describe_call
from npuflow.simulator.ops.cost.estimator import estimate_cost
from npuflow.simulator.ops.cost.splits import split_work
from npuflow.simulator.ops.work import KernelCall, make_stored_tensor

CHIPS = ("Ascend910B3", "Ascend910B", "Ascend910A", "Ascend310P3", "Ascend310B4", "Ascend310")
CASE_COUNT = 12
TOLERANCE = 1.001  # for rounding
# Measured: a task with more blocks takes longer to start. A kernel of a few microseconds can therefore be
# slower on more cores, or slightly faster when more work is split into smaller blocks.
START_UP_US = 1.5


def make_feature_map(batch, blocks, side):
    return make_stored_tensor((batch, blocks, side, side, 16), "float16", "NC1HWC0")


def make_matrix(*shape):
    return make_stored_tensor(shape, "float16")


def make_filter(rows, columns):
    return make_stored_tensor((rows, columns, 16, 16), "float16", "FRACTAL_Z")


def generate_kernels(batch, blocks, side):
    """Yield the label, op type, inputs and outputs of kernels on `blocks` blocks of 16 channels."""
    x, half = make_feature_map(batch, blocks, side), make_feature_map(batch, blocks, side // 2)
    channels, rows = 16 * blocks, batch * side * side
    matrix = make_matrix(rows, channels)
    yield "1x1", "Conv2D", [x, make_filter(blocks, blocks)], [x]
    yield "3x3", "Conv2D", [x, make_filter(9 * blocks, blocks)], [x]
    yield "strided", "Conv2D", [x, make_filter(9 * blocks, blocks)], [half]
    yield "depthwise", "Conv2D", [x, make_filter(9 * blocks, 1)], [x]
    yield "", "MatMulV2", [matrix, make_matrix(channels, channels)], [matrix]
    yield "", "Add", [x, x], [x]
    yield "", "Sigmoid", [x], [x]
    yield "", "MaxPoolV3", [x], [half]
    yield "", "ResizeNearestNeighborV2", [half], [x]
    yield "", "ConcatD", [x, x], [make_feature_map(batch, 2 * blocks, side)]
    yield "", "ReduceMeanD", [x], [make_feature_map(batch, blocks, 1)]
    yield "", "TransData", [make_stored_tensor((batch, channels, side, side), "float16", "NCHW")], [x]
    yield "", "SoftmaxV2", [matrix], [matrix]
    yield "", "LayerNorm", [matrix], [matrix]


def estimate_time(chip, op_type, inputs, outputs):
    work = describe_call(KernelCall(classify_op_type(op_type), tuple(inputs), tuple(outputs), {}))
    cost = estimate_cost(work, split_work(work, chip), chip, "plan")
    return cost.launch_us + cost.core_us


def estimate_times(chip, sizes):
    return {
        f"{op_type} {label}": estimate_time(chip, op_type, inputs, outputs)
        for label, op_type, inputs, outputs in generate_kernels(**sizes)
    }


def generate_sizes(seed):
    """Rows are aligned to 32 bytes, and depthwise filters have at least two channel blocks."""
    rng = Random(seed)
    for _ in range(CASE_COUNT):
        yield {
            "batch": rng.choice((1, 2, 3, 4, 8, 12, 16, 32)),
            "blocks": rng.choice((2, 3, 4, 8, 16, 20, 32)),
            "side": rng.choice((8, 16, 28, 40, 56, 80)),
        }


def list_violations(lower_times, upper_times, start_up_us):
    return {
        name: round(time_us / upper_times[name], 3)
        for name, time_us in lower_times.items()
        if time_us > TOLERANCE * upper_times[name] + start_up_us
    }


@pytest.mark.parametrize("dimension", ["batch", "blocks", "side"])
@pytest.mark.parametrize("chip_name", CHIPS)
def test_time_increases_with_work(chip_name, dimension):
    chip = load_chip(chip_name)
    for sizes in generate_sizes(f"{chip_name} {dimension}"):
        doubled = sizes | {dimension: 2 * sizes[dimension]}
        times, doubled_times = estimate_times(chip, sizes), estimate_times(chip, doubled)
        assert not list_violations(times, doubled_times, START_UP_US), sizes
        assert sum(times.values()) < sum(doubled_times.values()), sizes


@pytest.mark.parametrize(
    "fields",
    [
        ("mhz",),
        ("memory_gbps", "peak_memory_gbps"),
        ("l2_mib",),
        ("core_l2_bytes_per_cycle",),
        ("cube_cores", "vector_cores"),
    ],
    ids=lambda fields: fields[0],
)
@pytest.mark.parametrize("chip_name", CHIPS)
def test_time_decreases_with_hardware(chip_name, fields):
    chip = load_chip(chip_name)
    larger_chip = chip.model_copy(update={field: 2 * getattr(chip, field) for field in fields})
    for sizes in generate_sizes(f"{chip_name} {fields}"):
        times, larger_times = estimate_times(chip, sizes), estimate_times(larger_chip, sizes)
        if "cube_cores" in fields:
            # Each further core reads the filter, which a convolution at the memory bandwidth cannot hide.
            for name, tap_count in (("Conv2D 1x1", 1), ("Conv2D strided", 9)):
                filter_bytes = make_filter(tap_count * sizes["blocks"], sizes["blocks"]).nbytes
                times[name] += chip.cube_cores * filter_bytes / (chip.memory_gbps * 1e3)
        assert not list_violations(larger_times, times, START_UP_US if "cube_cores" in fields else 0), sizes


@pytest.mark.parametrize("chip_name", CHIPS)
def test_unaligned_rows_are_slower_than_longer_aligned_rows(chip_name):
    """As measured for slices on the 910 and for reductions on the 310."""
    chip, row_count = load_chip(chip_name), 2**16
    unaligned_us, aligned_us = (
        estimate_time(chip, "Slice", [make_matrix(row_count, 96)], [make_matrix(row_count, length)])
        for length in (17, 32)
    )
    assert unaligned_us > aligned_us


@pytest.mark.parametrize("chip_name", ["Ascend910B2", "Ascend910B"])
@pytest.mark.parametrize(("batch", "uses_all_cores"), [(2, True), (32, False)])
def test_convolution_of_a_large_batch_uses_16_cores(chip_name, batch, uses_all_cores):
    """The block dim of the vendor's convolutions is 16 at batch 32, on 24 and on 30 cores."""
    chip, x = load_chip(chip_name), make_feature_map(batch, 16, 128)
    work = describe_call(KernelCall(classify_op_type("Conv2D"), (x, make_filter(144, 16)), (x,), {}))
    assert split_work(work, chip).blocks == (chip.cube_cores if uses_all_cores else 16)


@pytest.mark.parametrize("chip_name", CHIPS)
def test_transpose_of_very_short_rows_costs_as_much_as_one_of_elements(chip_name):
    chip = load_chip(chip_name)
    rows_us = estimate_time(chip, "Transpose", [make_matrix(4096, 64, 2)], [make_matrix(64, 4096, 2)])
    elements_us = estimate_time(chip, "Transpose", [make_matrix(32768, 16)], [make_matrix(16, 32768)])
    assert rows_us == pytest.approx(elements_us)
