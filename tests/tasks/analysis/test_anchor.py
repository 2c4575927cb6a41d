"""`npuflow calibrate --run`: a profile from one measurement of one model."""

import csv

import onnx
import pytest

from npuflow.flows import Job, run_job
from npuflow.flows.cli import execute_command
from npuflow.tasks.analysis.calibrate.networks import NETWORKS
from support.commands import call_cli

CHIP = "Ascend310P3"


def run_network(directory, name, batch, soc_version=CHIP, **flags):
    path = directory / f"{name}-{batch}.onnx"
    onnx.save(NETWORKS[name].build_model(batch), path)
    job = Job(model=path, soc_version=str(soc_version), output=directory / "run", overwrite=True, **flags)
    return run_job(job)["latency_us"]


@pytest.fixture(scope="module")
def measured_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("measured")
    return directory / "run", run_network(directory, "SqueezeNet 1.1", 4)


@pytest.mark.parametrize(("ratio", "flags"), [(1.7, {}), (0.7, {"schedule": "parallel"})])
def test_profile_reproduces_the_latency_and_moves_other_batches(capsys, tmp_path, ratio, flags):
    large_batch_us, profile = run_network(tmp_path, "SqueezeNet 1.1", 8, **flags), tmp_path / "card.json"
    shipped_us = run_network(tmp_path, "SqueezeNet 1.1", 4, **flags)
    arguments = "--run", tmp_path / "run", "--latency_ms", ratio * shipped_us / 1e3, "--output", profile
    exit_code, summary = call_cli(capsys, "calibrate", *arguments, "--direct")
    assert (exit_code, summary["chip"], summary["rows"]) == (0, CHIP, 1)
    assert summary["anchor"]["predicted_us"] == pytest.approx(shipped_us)
    anchored_us = [run_network(tmp_path, "SqueezeNet 1.1", batch, profile, **flags) for batch in (4, 8)]
    assert anchored_us[0] == pytest.approx(ratio * shipped_us, rel=0.01)
    assert anchored_us[1] == pytest.approx(ratio * large_batch_us, rel=0.15)


def write_slow_capture(run_directory, path):
    """Write the run's own kernels as a capture of two iterations on a card that is 1.4 times slower."""
    with next(run_directory.rglob("op_summary*.csv")).open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["Task Duration(us)"] = 1.4 * float(row["Task Duration(us)"])
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows * 2)
    return path


def test_capture_anchors_the_sum_of_one_iteration(capsys, tmp_path, measured_run):
    (run, shipped_us), profile = measured_run, tmp_path / "card.json"
    capture = write_slow_capture(run, tmp_path / "op_summary.csv")
    assert call_cli(capsys, "calibrate", capture, "--run", run, "--output", profile, "--direct")[0] == 0
    assert run_network(tmp_path, "SqueezeNet 1.1", 4, profile) == pytest.approx(1.4 * shipped_us, rel=0.02)


def test_capture_of_other_shapes_is_rejected(capsys, tmp_path, measured_run):
    run_network(tmp_path, "SqueezeNet 1.1", 1)
    capture = write_slow_capture(tmp_path / "run", tmp_path / "op_summary.csv")
    assert execute_command(["calibrate", str(capture), "--run", str(measured_run[0]), "--direct"]) == 2
    assert "is not a capture of --run" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--latency_ms 1", "needs --run"),
        ("--run RUN", "needs one measurement"),
        ("--run RUN --latency_ms 300", "in milliseconds"),
        ("--run RUN --latency_ms 0", "in milliseconds"),
        ("--run RUN --latency_ms nan", "in milliseconds"),
        ("--run RUN --latency_ms 0.036", "peak rates"),
        ("--run RUN --latency_ms 0.3 --soc_version Ascend310B1", "was compiled for Ascend310P3"),
    ],
)
def test_invalid_measurement_writes_no_profile(capsys, tmp_path, measured_run, arguments, expected_message):
    words = [str(measured_run[0]) if word == "RUN" else word for word in arguments.split()]
    assert execute_command(["calibrate", *words, "--output", str(tmp_path / "card.json"), "--direct"]) == 2
    assert expected_message in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())
