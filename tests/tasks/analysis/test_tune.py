"""`npuflow tune`, against `npuflow run` with the same flags."""

import shlex
from collections import ChainMap
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest

from npuflow.data.options.atc_flags import ATC_FLAGS
from npuflow.data.storage.store import Store
from npuflow.flows import Job, TuneJob
from npuflow.tasks.analysis.tune import trials
from npuflow.tasks.analysis.tune.command import execute_tune_job
from npuflow.tasks.execution.jobs import compute_run
from npuflow.tasks.execution.request import run_stage
from support.commands import SPECIAL_CHARACTER_NAMES, build_branching_model, call_cli, write_jobs_file
from support.pages import assert_accessible, open_report, read_table
from support.runs import get_finding_codes, make_noise, parse_model, save_inputs, save_model_file

CHIP = "Ascend310P3"
# These leave few combinations.
FIXED_FLAGS = {"precision_mode_v2": "fp16", "multi_stream_mode": "off", "schedule": "atc"}


def build_image_model(batch="1"):
    signature = f"g (float[{batch},3,32,32] x) => (float[{batch},32,32,32] y)"
    body = "a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Conv<pads=[0,0,0,0]>(b, v) y = Relu(c)"
    weights = {"w": make_noise(32, 3, 3, 3, scale=0.2), "v": make_noise(32, 32, 1, 1, scale=0.2)}
    return parse_model(f"{signature} {{ {body} }}", **weights)


def tune_model(directory, model, inputs=(), **options):
    """Search in this process."""
    paths = {"model": save_model_file(directory, model), "input": save_inputs(directory, inputs)}
    job = TuneJob(**{"soc_version": CHIP, "output": directory / "tuned"} | paths | options)
    return execute_tune_job(job, run_stage, Store())[0].to_dict()


def compute_result(model_path, **options):
    return compute_run(Job(model=model_path, soc_version=CHIP, **options), Store()).result


def find_candidate(candidates, label):
    return next(candidate for candidate in candidates if label in candidate["settings"])


def assert_flags_reproduce(capsys, result, candidates):
    for candidate in candidates:
        exit_code, run = call_cli(capsys, "run", result["model"], *candidate["flags"], "--direct")
        assert exit_code == 0
        for key in ("latency_us", "memory_bytes", "weight_bytes", "throughput_per_s"):
            assert run[key] == candidate[key]
        assert (run.get("padding") or {}).get("mean_latency_us") in (candidate["mean_latency_us"], None)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def image_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("it's a model")
    return tune_model(directory, build_image_model(), precision_mode_v2="fp16")


def test_search_finds_the_optimum_of_brute_force(image_result):
    choices = [
        [{}, {"enable_small_channel": 1}],
        [{}, {"input_fp16_nodes": "x"}],
        [{}, {"output_type": "FP16"}],
        [{}, {"multi_stream_mode": "cv"}],
    ]
    latencies = [
        compute_result(image_result["model"], **ChainMap(*chosen)).latency_us for chosen in product(*choices)
    ]
    found = [candidate["latency_us"] for candidate in image_result["candidates"]]
    assert found == sorted(found) and found[0] == min(latencies) < latencies[0] == found[-1]
    assert image_result["candidates"][0]["gain"] == pytest.approx(1 - min(latencies) / latencies[0])


def test_flags_reproduce_the_figures_from_another_directory(image_result, capsys):
    assert_flags_reproduce(capsys, image_result, [*image_result["candidates"], *image_result["alternatives"]])


def test_atc_command_has_only_atc_flags_and_gives_the_same_plan(image_result, capsys):
    for candidate in (*image_result["candidates"], *image_result["alternatives"]):
        program, *arguments = shlex.split(candidate["atc_command"])
        assert program == "atc" and {argument[2:].partition("=")[0] for argument in arguments} <= ATC_FLAGS
    best = image_result["candidates"][0]
    _, run = call_cli(capsys, *shlex.split(best["atc_command"]), "--direct")
    assert run["latency_us"] == best["latency_us"]


def test_changes_are_declared_and_unchecked_accuracy_is_not_passed(image_result):
    candidates, alternatives = image_result["candidates"], image_result["alternatives"]
    narrowed = find_candidate(candidates, "float16 inputs")
    assert narrowed["changes_interface"] and "host_work" in {change["kind"] for change in narrowed["changes"]}
    assert any(
        candidate["settings"] == ["small channel"] and not candidate["changes"] for candidate in candidates
    )
    # Without an input, the normalization of AIPP is a guess.
    assert "prerequisite" in {change["kind"] for change in find_candidate(alternatives, "AIPP")["changes"]}
    assert not any({"AIPP", "int8"} & set(candidate["settings"]) for candidate in candidates)
    assert {candidate["accuracy"]["status"] for candidate in (*candidates, *alternatives)} == {"unchecked"}
    low_us, high_us = image_result["baseline"]["latency_interval_us"]
    for candidate in (*candidates[:-1], *alternatives):
        assert candidate["is_tie"] == (low_us <= candidate["latency_us"] <= high_us)
    assert "unaligned_channels" in {advice["kind"] for advice in image_result["advice"]}


def test_aipp_is_recommended_with_the_normalization_of_the_input(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 32))
    images = (pixels / 127.5 - 1).astype(np.float32)
    options = FIXED_FLAGS | {"output_type": "FP32", "enable_small_channel": 0}
    result = tune_model(tmp_path, build_image_model(), [images], **options)
    best = result["candidates"][0]
    assert best["settings"] == ["AIPP"] and best["accuracy"]["status"] == "passed"
    assert "min_chn_2: 127.5" in Path(best["files"][0]).read_text() and "accuracy" in result["checks"]


def test_inaccurate_baseline_gets_a_keep_dtype_list(tmp_path, capsys):
    model = parse_model(
        "g (float[4,16] x) => (float[4,16] y) { a = MatMul(x, w) e = Exp(a) l = Log(e) y = MatMul(l, w) }",
        w=np.eye(16, dtype=np.float32),
    )
    result = tune_model(tmp_path, model, [make_noise(4, 16) + 20], output_type="FP32", **FIXED_FLAGS)
    assert result["baseline"]["accuracy"]["status"] == "failed" and result["verdict"] == "passed"
    assert "baseline_rejected" in get_finding_codes(result, "warning")
    assert all("keep_dtype list" in candidate["settings"] for candidate in result["candidates"])
    best = result["candidates"][0]
    flags = [flag for flag in best["flags"] if "fp16_nodes" not in flag]
    assert call_cli(capsys, "accuracy", result["model"], *flags, "--input", "input0.npy")[0] == 0


def test_batch_size_respects_the_limits(tmp_path):
    model_path = save_model_file(tmp_path, build_image_model("N"))
    options = FIXED_FLAGS | {"enable_small_channel": 0, "output_type": "FP32", "input_fp16_nodes": "x"}
    runs = {size: compute_result(model_path, dim=[f"N={size}"], **options) for size in (1, 8, 64)}
    options |= {"objective": "throughput", "batch_sizes": "1,8,64", "overwrite": True}
    total_bytes = runs[8].memory_bytes + runs[8].weight_bytes
    for limits, size in (
        ({}, 64),
        ({"max_latency_us": runs[8].latency_us}, 8),
        ({"max_memory": total_bytes - 1}, 1),
    ):
        best = tune_model(tmp_path, model_path, **options, **limits)["candidates"][0]
        assert (best["batch_size"], best["throughput_per_s"]) == (size, runs[size].throughput_per_s)
    result = tune_model(tmp_path, model_path, **options, max_latency_us=runs[1].latency_us / 10)
    assert result["verdict"] == "failed" and get_finding_codes(result) == {"no_feasible_candidate"}
    assert result["candidates"] == [] and result["nearest_miss"]["latency_us"] == runs[1].latency_us


def test_batch_size_that_the_outputs_do_not_follow_is_rejected(tmp_path):
    model = parse_model(
        "g (float[1,16] x) => (float[1,16] y) <int64[2] s = {1, -1}> { a = Relu(x) y = Reshape(a, s) }"
    )
    options = FIXED_FLAGS | {"output_type": "FP32", "input_fp16_nodes": "x", "batch_sizes": "4"}
    result = tune_model(tmp_path, model, objective="throughput", **options)
    assert [candidate["batch_size"] for candidate in result["candidates"]] == [1]
    assert "fixed batch size" in find_candidate(result["evaluations"], "batch 4")["rejection"]


def test_plan_that_fails_verification_is_not_recommended(tmp_path, monkeypatch):
    def compute_run_with_race(job, *arguments):
        run, race = compute_run(job, *arguments), {"code": "race", "severity": "error", "message": "A race."}
        return run._replace(result=run.result.extend([race])) if job.enable_small_channel else run

    monkeypatch.setattr(trials, "compute_run", compute_run_with_race)
    result = tune_model(tmp_path, build_image_model(), **FIXED_FLAGS)
    assert find_candidate(result["evaluations"], "small channel")["rejection"] == "A race."
    assert not any(
        "small channel" in entry["settings"] for entry in result["candidates"] + result["alternatives"]
    )


def test_gears_are_optimal_for_the_real_shapes(tmp_path, capsys):
    model = parse_model(
        "g (float[1,S,256] x) => (float[1,S,256] y) { y = MatMul(x, w) }", w=make_noise(256, 256)
    )
    model_path, lengths = (
        save_model_file(tmp_path, model),
        [100] * 9 + [700] * 5 + [900] + [3000] * 4 + [8000],
    )
    Path("lengths.txt").write_text("".join(f"{length}\n" for length in lengths))
    options = FIXED_FLAGS | {"output_type": "FP32", "input_fp16_nodes": "x"}
    latencies = {
        size: compute_result(model_path, dim=[f"S={size}"], **options).latency_us for size in set(lengths)
    }
    expected_us = min(
        np.mean([latencies[min(gear for gear in (*gears, 8000) if gear >= length)] for length in lengths])
        for gears in combinations(latencies, 2)
    )
    result = tune_model(tmp_path, model_path, real_shapes="lengths.txt", gear_count=3, **options)
    best = result["candidates"][0]
    assert len(best["gears"]) == 3 and best["mean_latency_us"] == pytest.approx(expected_us)
    assert "--input_format=ND" in best["atc_command"] and "real_shapes" not in best["atc_command"]
    assert_flags_reproduce(capsys, result, [best])


def test_report_lists_the_cut_and_own_schedules_apart(tmp_path, browser):
    model = build_branching_model(names=SPECIAL_CHARACTER_NAMES)
    options = {"precision_mode_v2": "fp16", "output_type": "FP32", "input_fp16_nodes": "x"}
    result = tune_model(tmp_path, model, soc_version="Ascend910B3", **options)
    cut = find_candidate(result["alternatives"], "cut before the AI CPU tail")
    assert f"--out_nodes={SPECIAL_CHARACTER_NAMES[2]}:0" in cut["flags"]
    assert any(
        "1 CumSum" in change["description"] for change in cut["changes"] if change["kind"] == "host_work"
    )
    assert result["npuflow_only"] and all(entry["atc_command"] is None for entry in result["npuflow_only"])
    assert not any("--schedule" in flag for entry in result["candidates"] for flag in entry["flags"])
    with open_report(browser.new_page(viewport={"width": 800, "height": 900}), tmp_path / "tuned") as page:
        assert len(read_table(page, "Evaluated plans")) == len(result["evaluations"])
        assert_accessible(page)


def test_model_that_atc_rejects_has_a_prerequisite(tmp_path):
    model = parse_model("g (float[1,16] x) => (float[1,16] y) { y = Relu(x) }", opset=21)
    result = tune_model(tmp_path, model, output_type="FP32", input_fp16_nodes="x", **FIXED_FLAGS)
    assert [change["kind"] for change in result["candidates"][0]["changes"]] == ["prerequisite"]


def test_gears_that_miss_a_real_shape_are_replaced(tmp_path):
    Path("sizes.txt").write_text("1\n2\n9\n")
    options = FIXED_FLAGS | {"output_type": "FP32", "input_fp16_nodes": "x", "real_shapes": "sizes.txt"}
    model = parse_model("g (float[N,16] x) => (float[N,16] y) { y = Relu(x) }")
    result = tune_model(tmp_path, model, input_shape="x:-1,16", dynamic_batch_size="1,2", **options)
    (best,) = result["candidates"]
    assert best["gears"][-1] == "9" and best["gain"] is None and "No gear" in result["baseline"]["rejection"]


def test_combination_that_run_refuses_is_rejected(tmp_path):
    model = parse_model("g (float[1,16] x) => (float[1,16] y) { y = Relu(x) }")
    options = {"output_type": "FP32", "input_fp16_nodes": "x", "multi_stream_mode": "off", "schedule": "atc"}
    result = tune_model(tmp_path, model, allow_hf32=True, **options)
    assert "--allow_hf32" in find_candidate(result["evaluations"], "precision origin")["rejection"]


def test_unknown_latency_is_incomplete(tmp_path):
    model = parse_model("g (float[1,S] x) => (float[1,S] y) { y = Relu(x) }")
    result = tune_model(tmp_path, model, input_shape="x:1,-1", output_type="FP32", **FIXED_FLAGS)
    assert result["verdict"] == "incomplete" and result["candidates"] == []


def test_command_and_batch_job_agree(tmp_path, capsys):
    save_model_file(tmp_path, build_image_model())
    fixed = FIXED_FLAGS | {"soc_version": CHIP, "output_type": "FP32", "input_fp16_nodes": "x"}
    flags = [f"--{name}={value}" for name, value in fixed.items()]
    exit_code, result = call_cli(capsys, "tune", "model.onnx", *flags, "--direct")
    assert exit_code == 0 and [entry["settings"] for entry in result["candidates"]] == [["small channel"], []]
    assert all("--output_type=FP32" in entry["flags"] for entry in result["candidates"])
    keys = "".join(f'{name} = "{value}"\n' for name, value in fixed.items())
    jobs_file = write_jobs_file(tmp_path, f'[[job]]\ncommand = "tune"\nmodel = "model.onnx"\n{keys}')
    exit_code, batch = call_cli(capsys, "batch", jobs_file, "--direct")
    assert exit_code == 0 and batch["jobs"][0]["candidates"] == result["candidates"]


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--objective", "power"], "--objective"),
        (["--batch_sizes", "0,2"], "--batch_sizes"),
        (["--max_latency_us", "nan"], "--max_latency_us"),
        (["--gear_count", "3"], "--real_shapes"),
        (["--soc_versions", "Ascend310P3,Ascend1"], "Ascend1"),
        (["--rank_size", "2"], "tune"),
    ],
)
def test_invalid_flags_are_named(tmp_path, capsys, flags, expected_text):
    exit_code, result = call_cli(
        capsys, "tune", save_model_file(tmp_path, build_image_model()), *flags, "--direct"
    )
    assert exit_code == 2 and expected_text in result["findings"][0]["message"]
