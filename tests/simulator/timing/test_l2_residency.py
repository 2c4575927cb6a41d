"""Which operands are in L2 when a task starts."""

from npuflow.data.chips.profiles import load_chip
from npuflow.data.layouts.addresses import ARENA_BASE, WEIGHT_BASE
from npuflow.simulator.device.operations import AccessMode, BoundOperation, MemoryAccess
from npuflow.simulator.device.trace import NO_CONTEXT, START, Step
from npuflow.simulator.timing.l2_residency import L2Residency
from support.runs import parse_model, run_model

CHIP = load_chip("Ascend310P3")  # 16 MiB of L2
MIB = 2**20


def create_access(reads, writes):
    """`reads` and `writes` map addresses to sizes in MiB."""
    sizes = [size * MIB for size in (*reads.values(), *writes.values())]
    modes = [AccessMode.READ] * len(reads) + [AccessMode.WRITE] * len(writes)
    return BoundOperation(MemoryAccess(sizes, modes), [*reads, *writes], ())


def compute_miss_fractions(*accesses):
    """The model input is at the start of the arena."""
    steps = [Step(START, NO_CONTEXT, 0, (), create_access({}, {ARENA_BASE: 1}))]
    steps += [Step(index, NO_CONTEXT, 0, (), access) for index, access in enumerate(accesses)]
    residency = L2Residency(steps, CHIP)
    return [residency.record_access(access) for access in accesses]


def get_arena_address(offset_mib):
    return ARENA_BASE + offset_mib * MIB


def test_skip_connection_is_evicted_by_the_bytes_in_between():
    skip, branch = get_arena_address(1), get_arena_address(2)
    fractions = [
        compute_miss_fractions(
            create_access({}, {skip: 1}),
            create_access({}, {branch: size}),
            create_access({skip: 1, branch: size}, {}),
        )[-1]
        for size in (1, 16, 64)
    ]
    assert fractions == [(0, 0), (0.5, 0), (1, 0)]


def test_weights_and_inputs_stay_between_inferences_only_if_the_run_fits():
    def compute_first_fractions(activation_mib):
        access = create_access({WEIGHT_BASE: 2, ARENA_BASE: 1}, {get_arena_address(1): activation_mib})
        return compute_miss_fractions(access)[0][:2]

    assert (compute_first_fractions(1), compute_first_fractions(64)) == ((0, 0), (1, 1))


def test_reused_memory_counts_once_in_the_footprint():
    accesses = [create_access({}, {get_arena_address(1) + 512 * index: 2}) for index in range(50)]
    assert compute_miss_fractions(*accesses, create_access({WEIGHT_BASE: 1}, {}))[-1] == (0,)


def test_second_read_of_a_weight_hits():
    read = create_access({WEIGHT_BASE: 1}, {})
    assert compute_miss_fractions(read, read, create_access({}, {get_arena_address(1): 64}))[:2] == [
        (1,),
        (0,),
    ]


def test_layer_is_faster_in_a_model_that_fits_in_l2(tmp_path):
    def measure_layer_us(layer_count):
        layers = " ".join(
            f"w{index} = ConstantOfShape<value = float16[1] {{{index + 1}}}>(shape) "
            f"x{index + 1} = MatMul(x{index}, w{index})"
            for index in range(layer_count)
        )
        model = parse_model(
            f"g (float16[16,1024] x0) => (float16[16,1024] x{layer_count}) "
            f"<int64[2] shape = {{1024, 1024}}> {{ {layers} }}"
        )
        directory = tmp_path / str(layer_count)
        directory.mkdir()
        return run_model(directory, model, soc_version=CHIP.name).summary["slowest_ops"][0]["time_us"]

    cold_us = measure_layer_us(20)
    assert cold_us > 2 * MIB / (CHIP.peak_memory_gbps * 1e3)
    assert measure_layer_us(2) < 0.9 * cold_us
