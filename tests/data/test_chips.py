"""The chip names that ATC accepts, and the placement rules that are chip data."""

import numpy as np
import pytest

from npuflow.data.chips.profiles import load_chip
from support.regressions import EXIT_INVALID_INPUT, join_messages, run_cli, save_matmul_chain, save_model

pytestmark = pytest.mark.usefixtures("empty_home")


def save_conv_model():
    graph_text = "(float[1,64,56,56] x) => (float[1,64,54,54] y) { y = Conv<kernel_shape=[3,3]>(x, weight) }"
    return save_model(graph_text, weight=np.ones((64, 64, 3, 3), np.float32))


@pytest.mark.parametrize(
    ("name", "sibling_name"),
    [
        ("Ascend310B2", "Ascend310B1"),
        ("Ascend310P5", "Ascend310P3"),
        ("Ascend310P7", "Ascend310P3"),
        ("Ascend910ProA", "Ascend910A"),
        ("Ascend910_9363", "Ascend910_9362"),
    ],
)
def test_unmeasured_chip_borrows_profile(name, sibling_name):
    chip, sibling = load_chip(name), load_chip(sibling_name)
    # A kernel outside the family's measurements has the weaker basis `extrapolated` on every chip.
    path = save_matmul_chain(4, batch=512) if chip.family == "A3" else save_conv_model()
    summary = run_cli("run", path, "--soc_version", name)
    assert (summary["exit_code"], summary["latency_basis"]) == (0, "borrowed")
    for field in ("fit", "cube_cores", "memory_gbps", "buffers", "placement"):
        assert getattr(chip, field) == getattr(sibling, field)


@pytest.mark.parametrize("name", ["Ascend950", "Ascend950PR_9599", "ascend950dt_9591", "Ascend910_9589"])
def test_ascend_950_is_rejected(name):
    summary = run_cli("run", save_matmul_chain(4, batch=512), "--soc_version", name)
    assert summary["exit_code"] == EXIT_INVALID_INPUT
    assert "Ascend 950, which npuflow does not model" in join_messages(summary)


def test_910b4_1_has_memory_of_64_gib_parts():
    chip = load_chip("Ascend910B4-1")
    assert (chip.memory_gib, chip.peak_memory_gbps, chip.l2_mib) == (64, 1600, 168)


@pytest.mark.parametrize(("dtype", "expected_ops"), [("int64", ["TopK"]), ("int32", ["TopK"]), ("float", [])])
def test_only_integer_sort_falls_back_to_aicpu(dtype, expected_ops):
    graph_text = f"({dtype}[4,64] x) => ({dtype}[4,64] v, int64[4,64] i) {{ v, i = TopK(x, k) }}"
    summary = run_cli("run", save_model(graph_text, k=np.int64([64])))
    assert [entry["op"] for entry in summary["aicpu_ops"]] == expected_ops
