"""The child process that computes a job's stages ahead of its tasks."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial

import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.data.storage.store import Store
from npuflow.flows import Job
from npuflow.tasks.execution import prefetch
from npuflow.tasks.execution.jobs import execute_job, list_stage_runs
from npuflow.tasks.execution.request import StageRequest
from support.commands import build_branching_model, compute_result_digests, wait_until
from support.runs import save_model_file

pytestmark = [
    pytest.mark.usefixtures("empty_home"),
    pytest.mark.skipif(sys.platform != "linux", reason="The child must inherit the tests' patches"),
    # Other tests have left threads in this process.
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


@pytest.fixture
def job(tmp_path):
    return Job(model=save_model_file(tmp_path, build_branching_model()))


@pytest.fixture
def local_stages(monkeypatch):
    """The names of the stages that this process, and not its child, has computed."""
    names, compute_artifact = [], StageRequest.compute_artifact
    monkeypatch.setattr(
        StageRequest,
        "compute_artifact",
        lambda request: names.append(request.stage.name) or compute_artifact(request),
    )
    return names


def prefetch_job(job):
    return prefetch.prefetch_stages(partial(list_stage_runs, job))


def run_with_provider(job, provider):
    def run_stage(request):
        cached_artifact = provider.find_cached_artifact(request)
        return cached_artifact or provider.compute_artifact(request), cached_artifact is not None

    return execute_job(job, run_stage)


def assert_matches_plain_run(job, result, tmp_path):
    expected = execute_job(job, store=Store(tmp_path / "other_cache"))
    assert compute_result_digests(result.run_folder) == compute_result_digests(expected.run_folder)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_child_computes_every_stage(job, local_stages, tmp_path, monkeypatch, start_method):
    monkeypatch.setattr(prefetch, "_CONTEXT", multiprocessing.get_context(start_method))
    with prefetch_job(job) as provider:
        result = run_with_provider(job, provider)
        child_stages = provider.read_outcome()
    assert local_stages == []
    assert [(stage.name, stage.cached) for stage in child_stages] == [
        (stage.name, False) for stage in result.stages
    ]
    assert not any(stage.cached for stage in result.stages)
    assert {row["Stage"] for row in provider.file_rows} == {stage.name for stage in result.stages}
    assert_matches_plain_run(job, result, tmp_path)


def test_parent_continues_after_child_is_killed(job, local_stages, tmp_path, monkeypatch):
    parent_pid, compute_artifact = os.getpid(), StageRequest.compute_artifact

    def kill_child_in_verify(request):
        if request.stage.name == "verify" and os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return compute_artifact(request)

    monkeypatch.setattr(StageRequest, "compute_artifact", kill_child_in_verify)
    with prefetch_job(job) as provider:
        result = run_with_provider(job, provider)
        assert provider.read_outcome() is None
    assert local_stages == ["verify", "simulate", "report"]
    assert_matches_plain_run(job, result, tmp_path)


def test_interrupted_child_leaves_no_partial_result(job, monkeypatch):
    def write_and_hang(_request, directory):
        (directory / "table").touch()
        time.sleep(100)

    monkeypatch.setattr(prefetch, "_EXIT_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(StageRequest, "_write_outputs", write_and_hang)
    with prefetch_job(job):
        wait_until(lambda: any(Store().root.glob(".*.partial/table")))
    assert not any(Store().root.glob(".*.partial"))


def test_results_of_another_job_are_not_used(job, tmp_path):
    other_job = job.model_copy(update={"soc_version": "Ascend310P3"})
    with prefetch_job(job) as provider:
        result = run_with_provider(other_job, provider)
    assert_matches_plain_run(other_job, result, tmp_path)


def test_error_is_raised_in_parent_and_not_printed_by_child(job, capfd):
    job.model.write_text("not a model")
    with prefetch_job(job) as provider, pytest.raises(InvalidInputError, match="ONNX"):
        run_with_provider(job, provider)
    assert capfd.readouterr() == ("", "")


def test_uncached_stage_runs_once(job, local_stages, monkeypatch, capfd):
    monkeypatch.setenv("NPUFLOW_DUMP_IR", "import_model")
    with prefetch_job(job) as provider:
        run_with_provider(job, provider)
    assert local_stages[0] == "lower"
    assert capfd.readouterr().err.count("import_model") == 1
