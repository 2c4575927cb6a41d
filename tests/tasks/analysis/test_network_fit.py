"""The fit of whole networks: its tables, its agreement with `run`, and its validation."""

import gzip

import numpy as np
import onnx
import pytest

from npuflow.data.chips.fit import Fit, parse_fit
from npuflow.data.chips.profiles import load_chip
from npuflow.data.errors import InvalidInputError
from npuflow.flows import Job, run_job
from npuflow.simulator.ops.cost import compute_latency_interval
from npuflow.tasks.analysis.calibrate.coefficients import COEFFICIENT_NAMES
from npuflow.tasks.analysis.calibrate.network_fit import fit_networks, predict_latencies_us
from npuflow.tasks.analysis.calibrate.network_problem import NetworkProblem
from npuflow.tasks.analysis.calibrate.network_samples import build_network_samples
from npuflow.tasks.analysis.calibrate.network_table import find_network_family, read_network_rows
from npuflow.tasks.analysis.calibrate.networks import NETWORKS
from support.commands import call_cli
from support.runs import get_reference_file, parse_model, run_model

CHIP = "Ascend310P3"
HEADER = "model,chip,batch,precision,latency_ms,metric,aipp,small_channel,graph"
AIPP_CONFIG = "aipp_op { aipp_mode: static input_format: RGB888_U8 min_chn_0: 100 var_reci_chn_0: 0.02 }"


def write_table(directory, *rows, header=HEADER):
    (directory / "table.csv").write_text("\n".join([header, *rows]))
    return directory / "table.csv"


def build_samples(path):
    return build_network_samples([(row, load_chip(row.chip)) for row in read_network_rows(path)])


def predict_with_shipped_fit(sample):
    fit = parse_fit(load_chip(sample.chip_name).fit)
    return predict_latencies_us([sample], {sample.fitted_family: fit})[0]


def write_convolution_graph(path, channels):
    model = parse_model(
        f"g (float[N,{channels},56,56] x) => (float[N,{channels},56,56] y) "
        f"<int64[4] shape = {{{channels}, {channels}, 3, 3}}> {{ "
        "w = ConstantOfShape<value = float[1] {0.5}>(shape) c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Relu(c) }"
    )
    onnx.save(model, path)


@pytest.fixture(scope="module")
def convolution_samples(tmp_path_factory):
    """Six families, each with two batch sizes, from a card that is 1.5 times slower than the prior."""
    directory, rows = tmp_path_factory.mktemp("graphs"), []
    for channels in (16, 32, 64, 96, 128, 256):
        write_convolution_graph(directory / f"{channels}.onnx", channels)
        rows += [f"Net{channels},{CHIP},{batch},float16,1,,,,{channels}.onnx" for batch in (1, 8)]
    samples = build_samples(write_table(directory, *rows))
    times_us = 1.5 * predict_latencies_us(samples, {"310P": Fit()})
    return [replace_latency(sample, time_us) for sample, time_us in zip(samples, times_us, strict=True)]


def replace_latency(sample, measured_us):
    return sample._replace(row=sample.row._replace(measured_us=measured_us))


@pytest.mark.parametrize(
    ("name", "chip", "precision", "has_aipp"),
    [
        ("ResNet-18", CHIP, "int8", True),
        ("MobileNetV1", "Ascend310B1", "float16", False),
        ("SqueezeNet 1.1", "Ascend310", "float16", False),
        ("AlexNet", "Ascend910B4", "float16", False),
    ],
)
def test_fitted_sum_equals_run_latency(tmp_path, name, chip, precision, has_aipp):
    switch = "yes" if has_aipp else "no"
    (sample,) = build_samples(write_table(tmp_path, f"{name},{chip},4,{precision},1,,{switch},{switch},"))
    (tmp_path / "aipp.cfg").write_text(AIPP_CONFIG)
    flags = {"insert_op_conf": tmp_path / "aipp.cfg", "enable_small_channel": 1} if has_aipp else {}
    flags |= {"quantization": "int8"} if precision == "int8" else {}
    summary = run_model(tmp_path, NETWORKS[name].build_model(4), soc_version=chip, **flags).summary
    assert summary["latency_us"] == pytest.approx(predict_with_shipped_fit(sample), rel=0.01)


def test_fitted_sum_of_reference_graph_equals_run_latency(tmp_path):
    """The run has every weight at its own offset, and its batch size comes from --dim."""
    name = "bertforsequenceclassification-huawei-noah-tinybert_general_4l_312d-64"
    archive = get_reference_file("measurements", "networks", f"{name}.onnx.gz")
    (sample,) = build_samples(write_table(tmp_path, f"TinyBERT,{CHIP},8,float16,1,,,,{archive}"))
    (tmp_path / "model.onnx").write_bytes(gzip.decompress(archive.read_bytes()))
    with (tmp_path / f"{name}.weights").open("wb") as file:
        file.truncate(2**26)
    result = run_job(
        Job(model=tmp_path / "model.onnx", dim=["batch=8"], soc_version=CHIP, output=tmp_path / "run")
    )
    assert result["latency_us"] == pytest.approx(predict_with_shipped_fit(sample), rel=0.01)


def test_kernel_sum_excludes_the_gaps(tmp_path):
    rows = (f"SqueezeNet 1.1,{CHIP},1,float16,1,{metric},,," for metric in ("kernel_sum", "device_time"))
    kernel_sum, device_time = build_samples(write_table(tmp_path, *rows))
    task_count = sum(kernel.repeat_count for kernel in kernel_sum.network.kernels)
    gap_us = predict_with_shipped_fit(device_time) - predict_with_shipped_fit(kernel_sum)
    assert gap_us == pytest.approx(task_count * load_chip(CHIP).overheads.gap, rel=0.05)


def test_aipp_columns_come_from_the_file_next_to_the_table(tmp_path):
    (tmp_path / "table-aipp.csv").write_text("model,aipp,small_channel\nResNet-18,yes,unknown\n")
    rows = (f"{name};{CHIP};1;FLOAT16;0,5" for name in ("ResNet-18", "AlexNet"))
    table = write_table(tmp_path, *rows, header="Model;Chip;Batch;Precision;Latency_ms")
    settings = [(row.has_aipp, row.has_small_channel, row.measured_us) for row in read_network_rows(table)]
    assert settings == [(True, False, 500), (False, False, 500)]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        (f"AlexNet,{CHIP},0,float16,1,,,,", "positive batch"),
        (f"AlexNet,{CHIP},1,float16,1,fps,,,", "metric 'fps'"),
        (f"Mine,{CHIP},1,float16,1,,,,missing.onnx", "missing.onnx"),
        (f"Mine,{CHIP},1,float16,1,,,,table.csv", "cannot be read as an ONNX model"),
    ],
)
def test_invalid_row_is_named(tmp_path, row, expected_message):
    with pytest.raises(InvalidInputError, match=f"row 1.*{expected_message}"):
        build_samples(write_table(tmp_path, row))


def test_variants_and_captures_share_a_family():
    names = ("SE-ResNeXt-101", "FCN ResNet-50 d8", "RoBERTa-base", "BEiT-B/16", "310b3-yolov8n", "DPN-131")
    assert list(map(find_network_family, names)) == ["ResNet", "ResNet", "BERT", "ViT", "YOLO", "DPN-131"]


def test_derivatives_match_finite_differences(convolution_samples):
    problem = NetworkProblem([sample.problem_entry for sample in convolution_samples])
    base_logs = problem.compute_base_logs({"310P": {}})
    term_logs = np.zeros((len(problem.terms), len(COEFFICIENT_NAMES)))
    logs, jacobian = problem.compute_jacobian(base_logs, term_logs)
    step = 1e-6 * np.random.default_rng(0).normal(size=term_logs.shape)
    expected = np.log(problem.predict_latencies_us(base_logs, step)) - logs
    assert jacobian @ step.ravel() == pytest.approx(expected, rel=1e-3, abs=1e-10)


def test_held_out_family_is_learned_from_the_others_only(convolution_samples):
    def predict_held_out(samples):
        return np.array(
            [entry.predicted_us for entry in fit_networks(samples, lambda _: {"310P": Fit()}).held_out]
        )

    is_altered = [sample.row.family == "Net64" for sample in convolution_samples]
    altered = [
        replace_latency(sample, sample.row.measured_us * (3 if alter else 1))
        for sample, alter in zip(convolution_samples, is_altered, strict=True)
    ]
    original_us, altered_us = predict_held_out(convolution_samples), predict_held_out(altered)
    measured_us = [sample.row.measured_us for sample in convolution_samples]
    assert (original_us == altered_us).tolist() == is_altered
    assert original_us == pytest.approx(measured_us, rel=0.1)
    assert altered_us == pytest.approx(measured_us, rel=0.15)


@pytest.mark.parametrize(
    ("coefficient", "chip", "channels", "batch", "precision", "is_applied"),
    [
        ("single_image", CHIP, 64, 1, "float16", True),
        ("single_image", CHIP, 64, 2, "float16", False),
        ("single_image", "Ascend310B1", 64, 1, "float16", False),
        ("odd_blocks", CHIP, 40, 2, "float16", True),
        ("odd_blocks", CHIP, 56, 2, "float16", False),
        ("odd_blocks", "Ascend310B1", 40, 2, "float16", False),
        ("int8", CHIP, 64, 2, "int8", True),
        ("int8", CHIP, 64, 2, "float16", False),
    ],
)
def test_convolution_factor_applies_only_to_its_case(
    tmp_path, coefficient, chip, channels, batch, precision, is_applied
):
    write_convolution_graph(tmp_path / "mine.onnx", channels)
    (sample,) = build_samples(write_table(tmp_path, f"Mine,{chip},{batch},{precision},1,,,,mine.onnx"))
    original_us, scaled_us = (
        predict_latencies_us([sample], {sample.fitted_family: fit})[0]
        for fit in (Fit(), Fit(factors={"all": {coefficient: 2}}))
    )
    assert scaled_us > 1.1 * original_us if is_applied else scaled_us == original_us


def test_host_times_that_include_copies_do_not_bias_the_fit(convolution_samples):
    def add_copy_time(sample):
        return sample._replace(
            row=sample.row._replace(metric="host_time", measured_us=3 * sample.row.measured_us)
        )

    exact_samples, host_samples = convolution_samples[:4], list(map(add_copy_time, convolution_samples[4:]))
    fits = fit_networks([*exact_samples, *host_samples], lambda _: {"310P": Fit()}).fits
    measured_us = [sample.row.measured_us for sample in exact_samples]
    assert predict_latencies_us(exact_samples, fits) == pytest.approx(measured_us, rel=0.1)


def test_interval_widens_with_the_unmeasured_share():
    widths, bases = [], []
    for share in (0, 0.1, 0.5, 1):
        tasks = [("calibrated", 100 * (1 - share)), ("extrapolated", 100 * share)]
        low, high, basis = compute_latency_interval(load_chip(CHIP), 100, tasks)
        widths.append(high / low)
        bases.append(basis)
    assert widths == sorted(set(widths))
    assert bases == ["calibrated", "calibrated", "extrapolated", "extrapolated"]


def test_table_of_own_models_gives_a_profile(capsys, tmp_path):
    write_convolution_graph(tmp_path / "mine.onnx", 64)
    rows = [f"Mine,{CHIP},{batch},float16,1,,,,mine.onnx" for batch in (1, 2, 4, 8, 16)]
    shipped_us = list(map(predict_with_shipped_fit, build_samples(write_table(tmp_path, *rows))))
    rows = [
        row.replace(",1,,", f",{1.6 * time_us / 1e3},,")
        for row, time_us in zip(rows, shipped_us, strict=True)
    ]
    table, profile = write_table(tmp_path, *rows, f"Unknown,{CHIP},1,float16,1,,,,"), tmp_path / "card.json"
    exit_code, summary = call_cli(capsys, "calibrate", table, "--output", profile, "--direct")
    assert (exit_code, summary["rows"]) == (0, 5)
    assert "1 latencies were not fitted" in summary["findings"][0]["message"]
    job = Job(model=tmp_path / "mine.onnx", dim=["N=8"], soc_version=str(profile), output=tmp_path / "run")
    assert run_job(job)["latency_us"] == pytest.approx(1.6 * shipped_us[3], rel=0.1)
