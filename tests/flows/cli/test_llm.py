import json
import shlex
import subprocess
import sys

import pytest

from npuflow.data.options.batch import Batch
from npuflow.flows import LlmJob, run_llm
from npuflow.tasks.analysis.batch.command import execute_batch
from npuflow.tasks.analysis.batch.directory import open_batch
from npuflow.tasks.execution.batch import BatchDriver
from npuflow.tasks.execution.candidates import Driver
from npuflow.tasks.execution.request import run_stage
from support.llm_configs import QWEN25_14B

MODEL = "my model's $HOME"
# Small limits need few step shapes.
WORKLOAD = {"input_tokens": 60, "output_tokens": 20, "max_num_batched_tokens": 64, "max_num_seqs": 8}
FLAGS = [f"--{name}={value}" for name, value in WORKLOAD.items()]


@pytest.fixture(autouse=True)
def save_model(shell, monkeypatch):
    (shell.directory / MODEL).mkdir()
    (shell.directory / MODEL / "config.json").write_text(json.dumps(QWEN25_14B))
    monkeypatch.setattr(Driver, "create_stage_runner", lambda self, compute: run_stage)


def run_point(shell, *flags, exit_code=0):
    overridden = {str(flag).partition("=")[0] for flag in flags}
    defaults = [flag for flag in FLAGS if flag.partition("=")[0] not in overridden]
    return shell.run_json("llm", MODEL, *defaults, *flags, "--direct", exit_code=exit_code)


def list_codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_single_request_figures_are_consistent(shell):
    result = run_point(shell)
    assert result["e2e_ms"] == pytest.approx(result["ttft_ms"] + 19 * result["tpot_ms"])
    assert result["output_tokens_per_s"] == pytest.approx(20_000 / result["e2e_ms"])
    # A step reads all weights but the embedding, at no more than the peak bandwidth.
    floor_ms = (result["weight_bytes"] - 152064 * 5120 * 2) / 1.6e9
    assert floor_ms < result["tpot_ms"] < 2 * floor_ms
    assert result["tpot_interval_ms"][0] < result["tpot_ms"] < result["tpot_interval_ms"][1]
    prefill, decode = result["steps"]
    assert (prefill["tokens"], decode["bound"]) == (60, "memory")
    for key in ("time_by_bound_ms", "time_by_part_ms"):
        assert sum(decode[key].values()) == pytest.approx(result["tpot_ms"], rel=0.01)
    assert run_llm(LlmJob(model=MODEL, **WORKLOAD))["tpot_ms"] == result["tpot_ms"]
    assert "TPOT" in shell.run_text("llm", MODEL, *FLAGS, "--direct")


@pytest.mark.parametrize(
    ("flag", "expected_basis"),
    [
        ("--tensor_parallel_size=1", "calibrated"),
        ("--tensor_parallel_size=2", "borrowed"),
        ("--pipeline_parallel_size=2", "extrapolated"),
    ],
)
def test_only_one_device_is_calibrated(shell, flag, expected_basis):
    assert run_point(shell, flag)["basis"] == expected_basis


def test_slow_host_bounds_only_eager_steps(shell):
    graph, eager = (
        run_point(shell, "--launch_overhead_us=500", *flags) for flags in ([], ["--enforce-eager"])
    )
    assert graph["tpot_ms"] == pytest.approx(run_point(shell)["tpot_ms"])
    assert eager["tpot_ms"] == pytest.approx(48 * 10 * 0.5, rel=0.05)
    assert eager["steps"][1]["bound"] == "host"


def test_dense_replicas_multiply_throughput(shell):
    one, two = (run_point(shell, "-dp", count, "--concurrency", 4 * count) for count in (1, 2))
    assert two["output_tokens_per_s"] == pytest.approx(2 * one["output_tokens_per_s"])
    assert (two["tpot_ms"], two["kv_cache_tokens"]) == (pytest.approx(one["tpot_ms"]), one["kv_cache_tokens"])


def test_arrivals_are_seeded_and_overload_is_reported(shell):
    first, repeated, other = (run_point(shell, "--request_rate=2", "--seed", seed) for seed in (0, 0, 1))
    assert first["ttft_ms"] == repeated["ttft_ms"] != other["ttft_ms"]
    assert list_codes(first) == []
    assert list_codes(run_point(shell, "--request_rate=50")) == ["request_rate_too_high"]


def test_limits_decide_verdict(shell):
    assert list_codes(run_point(shell, "--max_tpot_ms=1", exit_code=1)) == ["latency_limit_exceeded"]
    result = run_point(shell, "--output_tokens=1", "--max_tpot_ms=100", exit_code=4)
    assert result["tpot_ms"] is None
    assert result["e2e_ms"] == result["ttft_ms"]


def test_model_that_does_not_fit_names_shortfall_and_smallest_deployment(shell):
    result = run_point(shell, "--device_memory_gib=20", "--gpu_memory_utilization=1", exit_code=1)
    assert (list_codes(result), result["ttft_ms"], result["kv_cache_tokens"]) == (["out_of_memory"], None, 0)
    required_gib = 20 + result["shortfall_bytes"] / 2**30
    for margin_gib, exit_code in ((1e-6, 0), (-1e-6, 1)):
        flags = f"--device_memory_gib={required_gib + margin_gib}", "--gpu_memory_utilization=1"
        run_point(shell, *flags, exit_code=exit_code)
    smallest = result["smallest_deployment"]
    assert (smallest["device_count"], smallest["tensor_parallel_size"]) == (2, 2)
    assert run_point(shell, *smallest["flags"])["kv_cache_tokens"] > 0


def test_search_candidates_meet_limits_and_are_reproducible(shell):
    result = run_point(shell, "--search", "--device_count=2", "--max_tpot_ms=24", "--quantization=none")
    candidates = result["candidates"]
    assert len(candidates) + len(result["rejected"]) == 3
    assert all("TPOT" in entry["reason"] for entry in result["rejected"])
    throughputs = [candidate["output_tokens_per_s"] for candidate in candidates]
    assert throughputs == sorted(throughputs, reverse=True)
    assert throughputs[0] == max(
        point["output_tokens_per_s"] for point in result["points"] if point["tpot_ms"] <= 24
    )
    for candidate in candidates:
        repeated = shell.run_json("llm", MODEL, *candidate["flags"], "--direct")
        assert candidate["tpot_ms"] <= 24
        assert {key: repeated[key] for key in candidate} == candidate
    command = shlex.split(candidates[0]["vllm_command"])
    assert command[:5] == ["vllm", "serve", str(shell.directory / MODEL), "--tensor-parallel-size", "2"]
    failure = run_point(
        shell, "--search", "--device_count=2", "--max_tpot_ms=1", "--quantization=none", exit_code=1
    )
    assert (failure["candidates"], list_codes(failure)) == ([], ["latency_limit_exceeded"])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--concurrency=2", "--request_rate=1"], "mutually exclusive"),
        (["--search"], "--search needs --device_count"),
        (["--device_count=4"], "add --search"),
        (["--tensor_parallel_size=3"], "Valid values: 1, 2, 4, 8"),
        (["--search", "--device_count=4", "-tp", 8], "no valid split"),
        (["--request_count=100001"], "--request_count"),
        (["--request_rate=nan"], "--request_rate"),
        (["--max_model_len=79"], "longest request has 80 tokens"),
        (["--dask=tcp://127.0.0.1:1"], "Remove --direct"),
    ],
)
def test_invalid_flags_are_rejected(shell, flags, expected_message):
    assert expected_message in run_point(shell, *flags, exit_code=2)["findings"][0]["message"]


def test_cached_point_imports_no_numpy(shell):
    run_point(shell)
    script = (
        "import sys; from npuflow.flows.cli import execute_command; "
        "sys.exit(execute_command(sys.argv[1:]) or bool({'numpy', 'pyarrow', 'onnx'} & sys.modules.keys()))"
    )
    subprocess.run(
        [sys.executable, "-c", script, "llm", MODEL, *FLAGS, "--direct"], check=True, capture_output=True
    )


def test_batch_job_is_compared_with_its_baseline(shell):
    def run_batch(name, extra_key, baseline=None):
        keys = "\n".join(f"{key} = {value}" for key, value in WORKLOAD.items())
        jobs_file = shell.directory / "jobs.toml"
        job = f'[[job]]\ncommand = "llm"\nname = "chat"\nmodel = "{MODEL}"\n{keys}\n{extra_key}'
        jobs_file.write_text(f'[defaults]\nschedule = "parallel"\n{job}')
        return execute_batch(jobs_file, Batch(output=name, baseline=baseline), driver=BatchDriver())

    (job,) = run_batch("old", "").to_dict()["jobs"]
    assert (job["status"], job["tpot_ms"]) == ("ok", run_point(shell)["tpot_ms"])
    assert open_batch(shell.directory / "old").to_dict()["jobs"] == [job]
    assert run_batch("equal", "", "old").verdict == "passed"
    slower = run_batch("new", "step_overhead_ms = 20", "old")
    assert [finding.message.split()[1] for finding in slower.errors] == ["TTFT", "TPOT"]
