"""`npuflow run` against a real Prefect server, which it starts by itself."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from npuflow.flows import Job, LlmJob, run_job, run_llm
from npuflow.flows.server.state import get_host_directory
from support.commands import (
    build_branching_model,
    call_cli,
    compute_result_digests,
    create_api_client,
    read_json_output,
    start_python,
    wait_until,
)
from support.language_models import write_config
from support.llm_configs import QWEN25_14B
from support.runs import parse_model, save_model_file

_FLAKY_DISK = """
    import errno, json, sys
    from npuflow.data.errors import InvalidInputError
    from npuflow.flows import Job
    from npuflow.flows.orchestration.connection import connect_api
    from npuflow.tasks.tiling import stage as tiling

    run_stage, calls = tiling.run, []

    def fail_once_with(error):
        def run(context):
            calls.append(type(error).__name__)
            if calls.count(calls[-1]) == 1:
                raise error
            run_stage(context)
        return run

    with connect_api(print):
        from npuflow.flows import run_flow
        tiling.run = fail_once_with(OSError(errno.EIO, "Input/output error"))
        run_flow(Job(soc_version="Ascend310P3"))
        tiling.run = fail_once_with(BlockingIOError(errno.EAGAIN, "Try again"))
        run_flow(Job(model=sys.argv[1], input_shape="x:-1,2", dynamic_batch_size="1,2"))
        tiling.run = fail_once_with(InvalidInputError("bad_node", "No."))
        try:
            run_flow(Job(soc_version="Ascend310B1"))
        except InvalidInputError:
            print(json.dumps(calls))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect_run")


@pytest.fixture(scope="module")
def python(directory):
    # A user's own modules of these names must not shadow npuflow's.
    (directory / "tasks.py").write_text("raise ImportError")
    (directory / "flows").mkdir()
    (directory / "flows" / "__init__.py").write_text("raise ImportError")
    environment = os.environ | {"NPUFLOW_HOME": str(directory / "home")}

    def run_python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, timeout=180
        )

    yield run_python
    assert run_python("-m", "npuflow.flows", "server", "stop").returncode == 0


@pytest.fixture
def inject_fault(python, directory, tmp_path):
    """Return a function that runs a fault scenario, and returns its exit codes and the expected digests."""
    if sys.platform != "linux":
        pytest.skip("Fault injection needs fork")

    def run_scenario(name, width):
        job = Job(
            model=save_model_file(tmp_path, build_branching_model(width)),
            pure_data_type="random",
            output=tmp_path / "clean",
        )
        command = ["-m", "support.fault_injection", name, "run", job.model, "--pure_data_type", "random"]
        exit_codes = read_json_output(
            start_python(*command, cwd=tmp_path, NPUFLOW_HOME=directory / "home", DO_NOT_TRACK=1)
        )
        return exit_codes, compute_result_digests(run_job(job)["run_folder"])

    return run_scenario


def run_cli(python, *arguments):
    process = python("-m", "npuflow.flows", "run", "--json", *arguments)
    assert "Traceback" not in process.stderr
    return process.returncode, json.loads(process.stdout), process.stderr


def read_flow_records(directory, summary):
    """Return what the server has recorded about the flow run of `summary`, once all its tasks have ended."""
    server_info = get_host_directory(directory / "home").select_state_directory().read_info()
    id_filter = {"any_": [summary["flow_run_id"]]}
    with create_api_client(server_info) as client:

        def list_objects(endpoint):
            return client.post(f"/{endpoint}/filter", json={"flow_runs": {"id": id_filter}}).json()

        def count_finished_tasks():
            return sum(run["end_time"] is not None for run in list_objects("task_runs"))

        wait_until(lambda: count_finished_tasks() >= len(summary["stages"]))
        (flow_run,), task_runs = list_objects("flow_runs"), list_objects("task_runs")
        logs = client.post("/logs/filter", json={"logs": {"flow_run_id": id_filter}}).json()
        names = {run["id"]: run["name"] for run in task_runs}
        return {
            "states": {run["name"]: run["state_name"] for run in task_runs},
            "needs": {
                run["name"]: sorted(
                    names[item["id"]] for items in run["task_inputs"].values() for item in items
                )
                for run in task_runs
            },
            "flow": [flow_run["state_name"], flow_run["state"]["message"]],
            "artifacts": {item["key"]: item["data"] for item in list_objects("artifacts")},
            "first_log": logs[0]["message"],
        }


def test_eight_concurrent_runs_match_reference(inject_fault, tmp_path):
    exit_codes, expected_digests = inject_fault("run_concurrently", 32)
    assert exit_codes == [0] * 8
    assert [compute_result_digests(tmp_path / f"run{index}") for index in range(8)] == [expected_digests] * 8


def test_stages_are_named_cached_tasks_with_dependencies(python, directory):
    exit_code, first, _ = run_cli(python)
    records = read_flow_records(directory, first)
    assert exit_code == 0
    assert records["states"] == {stage["name"]: "Completed" for stage in first["stages"]}
    assert records["first_log"] == f"Passed.\nThe report is {first['run_folder']}/report.html"
    assert records["artifacts"].keys() == {None, "run-summary", "stage-files"}
    assert {row["Stage"] for row in json.loads(records["artifacts"]["stage-files"])} == records[
        "states"
    ].keys()
    assert (records["needs"]["lower"], records["needs"]["report"]) == (["ingest"], ["simulate", "verify"])
    _, second, stderr = run_cli(python)
    assert not stderr and all(stage["cached"] for stage in second["stages"])
    assert set(read_flow_records(directory, second)["states"].values()) == {"Cached"}


def test_error_finding_fails_flow_run(python, directory):
    exit_code, summary, _ = run_cli(python, "--max_streams", 1)
    state, message = read_flow_records(directory, summary)["flow"]
    assert (exit_code, state) == (1, "Failed")
    assert message == summary["findings"][0]["message"]


def test_unselected_gear_is_one_task(python, directory):
    model = save_model_file(directory, parse_model("g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }"))
    for batch_sizes, expected_states in (
        ("1,4", {"gear 1": "Completed", "lower": "Completed"}),
        ("1,2,4", {"gear 1": "Cached", "gear 2": "Completed", "lower": "Cached"}),
    ):
        _, summary, _ = run_cli(python, model, "--input_shape", "x:-1,4", "--dynamic_batch_size", batch_sizes)
        task_names = {stage["name"] for stage in summary["stages"]} | expected_states.keys()
        records = read_flow_records(directory, summary | {"stages": task_names})
        assert records["states"].keys() == task_names
        assert records["states"].items() >= expected_states.items()
        assert (records["needs"]["lower"], records["artifacts"][None]) == (["ingest"], 100)


def test_incomplete_verdict_fails_flow_run(python, directory):
    model = save_model_file(directory, parse_model("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }"))
    exit_code, summary, _ = run_cli(python, model, "--input_shape", "x:-1,8", "--max_memory", 10**9)
    state, message = read_flow_records(directory, summary)["flow"]
    assert (exit_code, summary["verdict"], state) == (4, "incomplete", "Incomplete")
    assert message.startswith("Skipped ")


def test_invalid_input_in_task_gives_exit_code_2(python):
    exit_code, _, stderr = run_cli(python, "tasks.py")
    assert exit_code == 2 and "ONNX" in stderr


def test_unwritable_home_is_reported(tmp_path, monkeypatch, capsys):
    model = save_model_file(tmp_path, build_branching_model())
    monkeypatch.setenv("NPUFLOW_HOME", str(model / "home"))
    exit_code, result = call_cli(capsys, "run", model)
    assert (exit_code, result["findings"][0]["code"]) == (2, "home_not_writable")


def test_transient_io_error_is_retried_and_invalid_input_is_not(python, tmp_path):
    model = save_model_file(tmp_path, parse_model("g (float[N,2] x) => (float[N,2] y) { y = Abs(x) }"))
    process = python("-c", textwrap.dedent(_FLAKY_DISK), model)
    # The first gear is retried, and then the second gear runs.
    expected_calls = ["OSError"] * 2 + ["BlockingIOError"] * 3 + ["InvalidInputError"]
    assert json.loads(process.stdout.splitlines()[-1]) == expected_calls, process.stderr


def test_llm_flow_has_task_for_deployment(python, directory, tmp_path):
    model = write_config(tmp_path / "model", QWEN25_14B)
    options = {"model": model, "input_tokens": 64, "output_tokens": 8, "concurrency": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    summary = json.loads(python("-m", "npuflow.flows", "llm", "--json", *flags).stdout)
    records = read_flow_records(directory, summary | {"stages": ["analysis"]})
    assert list(records["states"].values()) == ["Completed"]
    assert summary["tpot_ms"] == run_llm(LlmJob(**options, output=tmp_path / "direct"))["tpot_ms"]


def test_calibrate_flow_has_task_per_step(python, directory):
    rows = [
        f'Relu,"{size},1024",FLOAT16,"{size},1024",{4 + size / 20}'
        for size in (3**power for power in range(9))
    ]
    header = "OP Type,Input Shapes,Input Data Types,Output Shapes,Task Duration(us)"
    (directory / "card.csv").write_text("\n".join([header, *rows]))
    process = python("-m", "npuflow.flows", "calibrate", "card.csv", "--soc_version", "Ascend310P3", "--json")
    summary = json.loads(process.stdout)
    records = read_flow_records(directory, summary | {"stages": ["describe", "fit"]})
    assert [*records["states"].values(), records["flow"][0]] == ["Completed"] * 3
    error_rows = json.loads(records["artifacts"]["npuflow-calibration-errors"])
    assert {row["part"]: row["rows"] for row in error_rows} == {"all": len(rows), "elementwise": len(rows)}
    assert json.loads((directory / summary["output"]).read_text())["chip"] == "Ascend310P3"


def test_run_survives_killed_server_and_exits_on_stopped_server(inject_fault, tmp_path):
    """This test comes last, because it stops the server that the others share."""
    exit_codes, expected_digests = inject_fault("kill_and_stop_server", 48)
    assert exit_codes == {"killed": 0, "stopped": 2, "has_output": False}
    assert compute_result_digests(tmp_path / "killed") == expected_digests
