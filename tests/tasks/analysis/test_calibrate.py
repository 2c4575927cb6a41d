"""`npuflow calibrate`: user profiles, the shipped fits, and the networks that they are fitted on."""

import csv
import json

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from npuflow.data.chips.fit import parse_fit
from npuflow.data.chips.profiles import load_chip
from npuflow.flows.cli import execute_command
from npuflow.tasks.analysis.calibrate.coefficients import COEFFICIENT_NAMES, FitProblem
from npuflow.tasks.analysis.calibrate.fitting import fit_samples
from npuflow.tasks.analysis.calibrate.networks import NETWORKS
from npuflow.tasks.analysis.calibrate.samples import build_kernel_samples
from npuflow.tasks.analysis.predict.dialects import read_kernel_table
from support.commands import call_cli
from support.runs import get_reference_file, parse_model, run_model

CHIP = "Ascend310P3"


def write_slow_card_export(path, sizes):
    """Write a synthetic export: 4 us per task and 90 GB/s, about half of a real card's bandwidth."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["OP Type", "Input Shapes", "Input Data Types", "Output Shapes", "Task Duration(us)"])
        for op, count in (("Add", 2), ("Mul", 2), ("Relu", 1)):
            for size in sizes:
                shapes, dtypes = ";".join([f"{size},1024"] * count), ";".join(["FLOAT16"] * count)
                writer.writerow([op, shapes, dtypes, f"{size},1024", 4 + (count + 1) * size * 2048 / 90e3])
    return path


def test_profile_is_accepted_by_predict_and_run(capsys, tmp_path):
    training_table = write_slow_card_export(
        tmp_path / "seen.csv", [int(1.6**power) for power in range(1, 25)]
    )
    test_table, profile = (
        write_slow_card_export(tmp_path / "unseen.csv", [3, 90, 700, 5000, 50000]),
        tmp_path / "card.json",
    )
    exit_code, summary = call_cli(
        capsys, "calibrate", training_table, "--soc_version", CHIP, "--output", profile, "--direct"
    )
    assert (exit_code, summary["chip"]) == (0, CHIP)
    before, after = (
        call_cli(capsys, "predict", test_table, "--soc_version", chip)[1]["error"] for chip in (CHIP, profile)
    )
    assert after["mean_error"] < 0.1 < 0.3 < before["mean_error"]
    model = parse_model(
        "g (float16[32768,1024] x, float16[32768,1024] z) => (float16[32768,1024] y) { y = Add(x, z) }"
    )
    result = run_model(tmp_path, model, soc_version=str(profile)).summary
    assert result["latency_us"] == pytest.approx(3 * 2**26 / 90e3, rel=0.2)
    assert "seen.csv" in result["calibration"]


@pytest.mark.parametrize(
    ("sizes", "output", "expected_message"),
    [
        ([1], "card.json", "a fit needs 5"),
        (range(1, 9), "card.txt", ".json"),
        (range(1, 9), "mine.json", "exists"),
    ],
)
def test_invalid_input_changes_no_file(capsys, tmp_path, sizes, output, expected_message):
    (tmp_path / "mine.json").write_text("{}")
    table = write_slow_card_export(tmp_path / "seen.csv", sizes)
    assert execute_command(["calibrate", str(table), "--output", str(tmp_path / output), "--direct"]) == 2
    assert expected_message in " ".join(capsys.readouterr().err.split())
    assert {path.name for path in tmp_path.iterdir()} == {"mine.json", "seen.csv"}
    assert (tmp_path / "mine.json").read_text() == "{}"


@pytest.mark.parametrize(
    "content",
    [
        "[",
        {"format_version": 99},
        {"format_version": 1, "chip": CHIP, "fit": {"factors": {"all": {"warp": 2}}}},
    ],
)
def test_corrupt_or_unsupported_profile_is_rejected(capsys, tmp_path, content):
    (tmp_path / "card.json").write_text(content if isinstance(content, str) else json.dumps(content))
    table = write_slow_card_export(tmp_path / "seen.csv", [1])
    assert execute_command(["predict", str(table), "--soc_version", str(tmp_path / "card.json")]) == 2
    assert "npuflow calibrate" in " ".join(capsys.readouterr().err.split())


def test_derivatives_match_finite_differences(tmp_path):
    table = read_kernel_table(write_slow_card_export(tmp_path / "a.csv", [999]))
    problem = FitProblem(list(build_kernel_samples(table, CHIP)))
    log_factors, global_scope = problem.compute_log_factors({}), problem.scopes["all"]
    derivatives = problem.compute_derivatives(log_factors)[problem.pair_scopes == global_scope][0]
    for index, name in enumerate(COEFFICIENT_NAMES):
        perturbed = log_factors.copy()
        perturbed[global_scope, index] = 1e-6
        expected = (problem.predict_times_us(perturbed) - problem.predict_times_us(log_factors))[0] / 1e-6
        assert derivatives[index] == pytest.approx(expected, rel=1e-3, abs=1e-3), name


def test_held_out_capture_does_not_affect_its_prediction(tmp_path):
    samples = [
        sample
        for name in "abc"
        for sample in build_kernel_samples(
            read_kernel_table(write_slow_card_export(tmp_path / f"{name}.csv", [1, 99, 9999])), CHIP
        )
    ]
    altered = [
        sample._replace(measured_us=3 * sample.measured_us) if sample.source == "a.csv" else sample
        for sample in samples
    ]
    original_us, altered_us = (fit_samples(variant, {}).held_out_us for variant in (samples, altered))
    assert (original_us == altered_us).tolist() == [sample.source == "a.csv" for sample in samples]


# Millions of parameters, as the networks' authors and torchvision give them.
PARAMETERS = {
    "ResNet-18": 11.7, "ResNet-50": 25.6, "ResNet-152": 60.2, "ResNeXt-50": 25.0, "DenseNet-121": 8.0,
    "InceptionV3": 23.8, "AlexNet": 61.1, "VGG-16": 138.4, "SqueezeNet 1.1": 1.24, "MobileNetV1": 4.2,
    "MobileNetV3-Large": 5.5, "EfficientNet-B0": 5.3, "EfficientNet-B3": 12.2, "ViT-B/16 224": 86.6,
    "ViT-S": 22.1, "YOLOv3": 61.9, "YOLOX-tiny": 5.06, "SSD300 VGG-16": 26.3,
}  # fmt: skip


@pytest.mark.parametrize("name", PARAMETERS)
def test_network_has_published_parameter_count(name):
    graph = NETWORKS[name].build_model(1).graph
    shapes = {
        entry.name: np.frombuffer(entry.raw_data, np.int64)
        for entry in graph.initializer
        if entry.data_type == 7
    }
    count = sum(shapes[entry.input[0]].prod() for entry in graph.node if entry.op_type == "ConstantOfShape")
    assert count / 1e6 == pytest.approx(PARAMETERS[name], rel=0.015)


def test_shipped_910_fit_is_reproduced_and_intervals_hold(capsys, tmp_path):
    """The other families need every network compiled; benchmarks/accuracy.py checks them all."""
    table = pq.read_table(get_reference_file("measurements", "kernels.parquet"))
    pq.write_table(table.filter(pc.field("chip_family").isin(["910", "310P"])), tmp_path / "a.parquet")
    exit_code, summary = call_cli(
        capsys, "calibrate", tmp_path / "a.parquet", "--output", tmp_path / "fits", "--direct"
    )
    fitted, shipped = (
        parse_fit((tmp_path / "fits" / "fit_910.json").read_text()),
        parse_fit(load_chip("Ascend910B").fit),
    )
    assert exit_code == 0 and fitted.corrections.keys() == shipped.corrections.keys()
    for scope, factors in shipped.factors.items():
        for name, factor in factors.items():
            assert fitted.factors.get(scope, {}).get(name, 1) == pytest.approx(factor, rel=0.02), (
                scope,
                name,
            )
    (error,) = (
        entry for entry in summary["errors"] if (entry["set"], entry["part"]) == ("910, task timing", "all")
    )
    assert error["median_error"] < 0.17 and 0.7 < error["in_interval"] < 0.9
