"""Batches through a real Prefect server: on a schedule, and on a Dask cluster with an S3 store."""

import json
import signal
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from npuflow.flows import Job, LlmJob, run_job, run_llm
from npuflow.flows.server import lifecycle
from npuflow.flows.server.state import get_host_directory
from support.commands import (
    build_branching_model,
    compute_result_digests,
    create_api_client,
    read_json_output,
    start_npuflow,
    start_python,
    wait_until,
    write_jobs_file,
)
from support.llm_configs import QWEN25_14B
from support.runs import make_noise

CHIPS = ["Ascend910B3", "Ascend310P3"]
# With these, S3 clients contact only the test's server.
S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
MAIN_WITH_FAST_POLLING = """
from npuflow.flows.cli import main
from npuflow.flows.orchestration import deployment

deployment.POLL_SECONDS = 0.5
main()
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("unattended")


@pytest.fixture(scope="module")
def server(home):
    host = get_host_directory(home)
    host.create_directories()
    with lifecycle.acquire_lease(host, lambda line: None) as info, create_api_client(info) as client:
        yield client
    directory = host.select_state_directory()
    directory.delete_info()
    assert not directory.is_running(timeout_seconds=60)


def list_run_objects(server, endpoint, run):
    return server.post(f"/{endpoint}/filter", json={"flow_runs": {"id": {"any_": [run]}}}).json()


@contextmanager
def kill_on_exit(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_scheduled_run_is_baseline_for_run_with_edited_parameters(server, home, tmp_path):
    onnx.save(build_branching_model(scan="Neg(k)"), tmp_path / "model.onnx")
    write_jobs_file(tmp_path, "[[job]]\nmodel = 'model.onnx'")
    command = ["schedule", "jobs.toml", "--cron", "0 2 * * *", "--timezone", "Asia/Shanghai"]

    def get_latest_finished_run(count):
        run_filter = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
        runs = server.post(
            "/flow_runs/filter", json={"flow_runs": run_filter, "sort": "END_TIME_DESC"}
        ).json()
        runs = [run for run in runs if run["deployment_id"] == schedule_result["deployment_id"]]
        return len(runs) == count and runs[0]

    process = start_python("-c", MAIN_WITH_FAST_POLLING, *command, "--json", cwd=tmp_path, NPUFLOW_HOME=home)
    with kill_on_exit(process):
        schedule_result = json.loads(process.stdout.readline())
        path = f"/deployments/{schedule_result['deployment_id']}"
        (schedule,) = server.get(path).json()["schedules"]
        assert schedule["schedule"].items() >= {"cron": "0 2 * * *", "timezone": "Asia/Shanghai"}.items()

        # Edit the schedule as the UI would. The sixth cron field is the second.
        now = datetime.now(UTC)
        edit = {"schedule": {"cron": f"{now + timedelta(seconds=1):%M %H %d %m * %S}", "timezone": "UTC"}}
        server.patch(f"{path}/schedules/{schedule['id']}", json=edit).raise_for_status()
        # The server's scheduler loop may run too late for a time this close.
        server.post(f"{path}/schedule", json={"start_time": now.isoformat()}).raise_for_status()
        first = wait_until(lambda: get_latest_finished_run(1))
        assert (first["state_name"], first["name"], first["auto_scheduled"]) == (
            "Completed",
            "batch jobs",
            True,
        )

        onnx.save(build_branching_model(), tmp_path / "model.onnx")
        parameters = server.get(path).json()["parameters"]
        budget_flags = [
            "max_latency_increase",
            "max_memory_increase",
            "max_stream_increase",
            "max_event_increase",
        ]
        parameters["batch"] |= dict.fromkeys(budget_flags, 10_000)
        server.post(f"{path}/create_flow_run", json={"parameters": parameters}).raise_for_status()
        second = wait_until(lambda: get_latest_finished_run(2))
        assert second["state_name"] == "Failed"
        assert "1 new op on the AI CPU" in second["state"]["message"]
        assert "scan (CumSum)" in second["state"]["message"]

        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == 0
    assert server.get(path).json()["paused"]
    old, new = (
        json.loads(entry.read_bytes())
        for entry in sorted(Path(schedule_result["history"]).glob("*/batch.json"))
    )
    assert (new["baseline"], new["flow_run_id"]) == (old["batch_folder"], second["id"])

    logs = server.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [first["id"]]}}}).json()
    assert sum(log["name"] == "prefect.task_runs" for log in logs) == 2
    artifacts = {
        entry["type"]: entry["data"] for entry in list_run_objects(server, "artifacts", second["id"])
    }
    assert artifacts["progress"] == 100
    assert artifacts["markdown"] == Path(new["batch_folder"], "summary.md").read_text("utf-8")
    assert [row["Job"] for row in json.loads(artifacts["table"])] == ["model"]


def test_work_pool_deployment_has_absolute_paths(server, home, tmp_path):
    write_jobs_file(tmp_path, "[[job]]\nmodel = 'model.onnx'")
    command = ["schedule", "jobs.toml", "--name", "pooled", "--cron", "0 2 * * *", "--work_pool", "npu"]
    error_result = read_json_output(start_npuflow(*command, cwd=tmp_path, NPUFLOW_HOME=home), 2)
    assert error_result["findings"][0]["code"] == "unknown_work_pool"
    server.post("/work_pools/", json={"name": "npu", "type": "process"}).raise_for_status()
    schedule_result = read_json_output(start_npuflow(*command, cwd=tmp_path, NPUFLOW_HOME=home))
    deployment = server.get(f"/deployments/{schedule_result['deployment_id']}").json()
    assert (deployment["work_pool_name"], deployment["entrypoint"]) == (
        "npu",
        "npuflow.flows.batch.flow.batch_flow",
    )
    assert deployment["parameters"]["jobs_file"] == str(tmp_path / "jobs.toml")


class Cluster(NamedTuple):
    address: str
    store: str
    homes: list[Path]
    workers: list[Popen]


@pytest.fixture
def cluster(tmp_path):
    """The scheduler and the S3 server are threads here. Each worker is a process with its own home."""
    pytest.importorskip("prefect_dask")
    moto = pytest.importorskip("moto.server")
    import httpx
    from distributed import LocalCluster

    with ExitStack() as stack:
        s3 = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        s3.start()
        stack.callback(s3.stop)
        endpoint = "{}:{}".format(*s3.get_host_and_port())
        httpx.put(f"http://{endpoint}/zoo", trust_env=False).raise_for_status()
        scheduler = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        address = stack.enter_context(scheduler).scheduler_address
        homes = [tmp_path / "worker0", tmp_path / "worker1"]
        workers = []
        for worker_home in homes:
            worker_home.mkdir()
            worker = start_python(
                "-m",
                "support.fault_injection",
                "run_dask_worker",
                address,
                cwd=worker_home,
                NPUFLOW_HOME=worker_home,
                **S3_VARIABLES,
            )
            workers.append(stack.enter_context(kill_on_exit(worker)))
        scheduler.wait_for_workers(2, 120)
        yield Cluster(
            address,
            f"s3://zoo/cache?endpoint_override={endpoint}&scheme=http&region=us-east-1",
            homes,
            workers,
        )


def test_dask_workers_share_only_store_and_survive_kill(server, home, cluster, tmp_path):
    files = tmp_path / "private"
    files.mkdir()
    onnx.save(build_branching_model(), files / "model.onnx", save_as_external_data=True, location="w.bin")
    (files / "broken.onnx").write_text("not a model")
    np.save(files / "x.npy", make_noise(16, 32))
    np.save(files / "k.npy", np.arange(16, dtype=np.int32)[:, None])
    text = f"[[job]]\nmodel = 'model.onnx'\ninput = ['x.npy', 'k.npy']\nsoc_version = {CHIPS}\n"
    write_jobs_file(files, text + "[[job]]\nmodel = 'broken.onnx'")

    flags = ["--dask", cluster.address, "--store", cluster.store]
    result = read_json_output(
        start_npuflow("batch", "jobs.toml", *flags, cwd=files, NPUFLOW_HOME=home, **S3_VARIABLES), 1
    )

    assert [job["status"] for job in result["jobs"]] == ["ok", "ok", "failed"]
    assert str(files / "broken.onnx") in result["findings"][0]["message"]
    assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}
    assert all(list(worker_home.glob("cache/*-*")) for worker_home in cluster.homes)
    for job, chip in zip(result["jobs"], CHIPS, strict=False):
        single_job = Job(
            model=files / "model.onnx",
            input=f"{files}/x.npy,{files}/k.npy",
            soc_version=chip,
            output=tmp_path / chip,
        )
        assert compute_result_digests(job["run_folder"]) == compute_result_digests(
            run_job(single_job)["run_folder"]
        )

    def get_task_states():
        return {
            (entry["name"], entry["state_name"])
            for entry in list_run_objects(server, "task_runs", result["flow_run_id"])
        }

    expected = {f"model-{chip}": "Completed" for chip in CHIPS} | {
        "broken": "Failed",
        "simulate on Dask": "Completed",
    }
    wait_until(lambda: get_task_states() >= {*expected.items(), ("ingest", "Cached")})
    check_llm_search_on_dask(server, home, cluster, tmp_path)


def check_llm_search_on_dask(server, home, cluster, tmp_path):
    """It shares the test's cluster, which takes seconds to start."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN25_14B))
    (tmp_path / "requests.csv").write_text("input_tokens,output_tokens\n60,20\n30,5\n")
    workload = {"max_num_batched_tokens": 64, "max_num_seqs": 2, "request_lengths": "requests.csv"}
    flags = [f"--{name}={value}" for name, value in workload.items()]
    flags += ["--search", "--device_count=1", "--dask", cluster.address, "--store", cluster.store]

    result = read_json_output(
        start_npuflow("llm", ".", *flags, cwd=tmp_path, NPUFLOW_HOME=home, **S3_VARIABLES)
    )

    workload |= {
        "model": tmp_path,
        "request_lengths": tmp_path / "requests.csv",
        "output": tmp_path / "point",
    }
    expected = run_llm(LlmJob(**workload, quantization="w8a8", concurrency=2))
    assert result["candidates"][0]["output_tokens_per_s"] == expected["output_tokens_per_s"]

    def list_task_names():
        return {task_run["name"] for task_run in list_run_objects(server, "task_runs", result["flow_run_id"])}

    wait_until(lambda: list_task_names() >= {"TP1", "TP1 w8a8 on Dask"})
