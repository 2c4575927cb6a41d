"""Kernels on the native routines match ONNX Runtime, and report what NumPy's kernels report."""

import numpy as np
import pytest

from npuflow.flows import backend
from npuflow.simulator.device.aicore import AiCoreOperation
from npuflow.simulator.host import numerics
from npuflow.simulator.native.executor import is_supported
from support.runs import assert_close, make_noise, parse_model, run_model, run_onnx_runtime

pytestmark = pytest.mark.skipif(not is_supported(), reason="the native routines cannot run here")

CONVOLUTIONS = parse_model(
    """g (float[2,3,23,19] x) => (float[2,10] y, float[2,48,12,10] z) {
        a = Conv <strides=[2,2], pads=[1,1,1,1]> (x, stem, bias)
        b = HardSwish(a)
        c = Conv <group=24, dilations=[2,1], pads=[2,1,2,1]> (b, depthwise)
        d = Conv <group=3, pads=[1,1,1,1]> (c, grouped, bias)
        e = Add(d, b)
        f = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (e)
        h = Resize <mode="linear"> (f, , scales)
        z = Concat <axis=1> (h, e)
        i = GlobalAveragePool(z)
        j = Flatten(i)
        y = Gemm <transB=1> (j, classifier)
    }""",
    stem=make_noise(24, 3, 3, 3, scale=0.2),
    bias=make_noise(24),
    depthwise=make_noise(24, 1, 3, 3, scale=0.3),
    grouped=make_noise(24, 8, 3, 3, scale=0.1),
    scales=np.float32([1, 1, 2, 2]),
    classifier=make_noise(10, 48),
)
ATTENTION = parse_model(
    """g (float[3,49,40] x) => (float[3,49,40] y) {
        a = LayerNormalization(x, scale, scale)
        b = MatMul(a, weight)
        c = Transpose <perm=[0,2,1]> (a)
        d = MatMul(b, c)
        e = Softmax(d)
        f = MatMul(e, x)
        y = Gelu(f)
    }""",
    opset=20,
    scale=make_noise(40, scale=0.5),
    weight=make_noise(40, 40, scale=0.1),
)
RECURRENCES = parse_model(
    """g (float[9,3,20] x) => (float[9,2,3,18] y, float[2,3,18] h, float[2,3,18] c, float[9,1,3,18] z) {
        y, h, c = LSTM <hidden_size=18, direction="bidirectional"> (x, w4, r4, b4, lengths)
        z = GRU <hidden_size=18, direction="reverse"> (x, w3, r3)
    }""",
    w4=make_noise(2, 72, 20, scale=0.3),
    r4=make_noise(2, 72, 18, scale=0.3),
    b4=make_noise(2, 144),
    lengths=np.int32([9, 4, 1]),
    w3=make_noise(1, 54, 20, scale=0.3),
    r3=make_noise(1, 54, 18, scale=0.3),
)
SCALED_PRODUCT = parse_model(
    "g (float[2,4096] x) => (float[2,24] y) { a = MatMul(x, weight) y = Relu(a) }",
    weight=make_noise(4096, 24),
)


@pytest.fixture(autouse=True)
def trace_small_plans(monkeypatch):
    monkeypatch.setattr(numerics, "MIN_TRACED_ELEMENTS", 0)


def create_input(model, **options):
    return make_noise(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim), **options)


@pytest.mark.parametrize("model", [CONVOLUTIONS, ATTENTION, RECURRENCES, SCALED_PRODUCT], ids=range(4))
@pytest.mark.parametrize(("precision", "chip"), [("origin", "Ascend910B3"), ("fp16", "Ascend310P3")])
def test_repeated_runs_match_onnx_runtime_without_numpy_kernels(monkeypatch, model, precision, chip):
    monkeypatch.delattr(AiCoreOperation, "_compute_outputs")
    prepared, results = backend.prepare(model, precision_mode_v2=precision, soc_version=chip), []
    for seed in (0, 1, 0):
        x = create_input(model, seed=seed)
        results.append(prepared.run([x]))
        assert_close(results[-1], run_onnx_runtime(model, [x]), precision, distance=0.005)
    assert all(map(np.array_equal, results[0], results[2], strict=True))


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend310P3"])
@pytest.mark.parametrize(("scale", "code"), [(1000, "overflow"), (1e-7, "underflow")])
def test_float_exception_is_reported_as_by_numpy(tmp_path, monkeypatch, chip, scale, code):
    runs = []
    for threshold in (0, 1 << 60):
        monkeypatch.setattr(numerics, "MIN_TRACED_ELEMENTS", threshold)
        monkeypatch.setenv("NPUFLOW_HOME", str(tmp_path / f"home{threshold}"))
        runs.append(
            run_model(tmp_path, SCALED_PRODUCT, [create_input(SCALED_PRODUCT, scale=scale)], soc_version=chip)
        )
    assert code in runs[0].get_finding_codes("warning")
    assert runs[0].summary["findings"] == runs[1].summary["findings"]
    np.testing.assert_array_equal(runs[0].outputs[0], runs[1].outputs[0])


def test_repeated_run_decodes_edited_program_on_poisoned_memory():
    prepared, x = backend.prepare(ATTENTION), create_input(ATTENTION)
    assert all(np.isfinite(prepared.run([x])[0]).all() for _ in range(2))
    [plan] = prepared._plans.values()
    entries = plan._static_driver.runtime.program.entries
    entries.remove(next(entry for entry in entries if entry.kind == "kernel"))
    assert np.isnan(prepared.run([x])[0]).all()
