"""Batches without Prefect. tests/flows/test_batch_flow.py runs them with it."""

import shutil
from pathlib import Path

import onnx
import psutil
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

from npuflow.data.chips.profiles import load_chip
from npuflow.data.errors import InvalidInputError
from npuflow.data.options.batch import Budgets
from npuflow.flows import Batch, Job, run_batch, run_job
from npuflow.flows.cli import execute_command
from npuflow.tasks.analysis.batch.command import execute_batch
from npuflow.tasks.analysis.batch.directory import open_batch
from npuflow.tasks.analysis.batch.results import compare_batches
from npuflow.tasks.analysis.batch.totals import check_cards
from npuflow.tasks.execution.batch import BatchDriver
from npuflow.tasks.execution.jobs_file import read_jobs
from npuflow.tasks.execution.request import StageRequest
from support.commands import (
    SPECIAL_CHARACTER_NAMES,
    build_branching_model,
    call_cli,
    compute_result_digests,
    read_json_output,
    start_python,
    wait_until,
    write_jobs_file,
)

CHIPS = ["Ascend910B3", "Ascend310P3"]
JOBS_TEXT = f"""
[defaults]
card = "edge"

[[job]]
model = ["models/small.onnx", "models/wide.onnx"]
soc_version = {CHIPS}
schedule = ["atc", "parallel"]

[[job]]
name = "../x"
model = "models/broken.onnx"
"""


def list_workers(process):
    """The other child processes are resource trackers."""
    return [child for child in psutil.Process(process.pid).children() if "--process-name" in child.cmdline()]


class InProcessDriver(BatchDriver):
    """Computes stages in this process, so that a test starts no worker."""

    def create_stage_runner(self, compute):
        return super().create_stage_runner(StageRequest.compute_artifact)


@pytest.fixture(scope="module", autouse=True)
def module_home(tmp_path_factory):
    """Other modules compile the same models, and their cached stages would change the counts here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUFLOW_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def jobs_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zoo")
    (directory / "models").mkdir()
    onnx.save(build_branching_model(48), directory / "models/small.onnx")
    onnx.save(build_branching_model(512), directory / "models/wide.onnx")
    (directory / "models/broken.onnx").write_text("not a model")
    return write_jobs_file(directory, JOBS_TEXT)


@pytest.fixture(scope="module")
def batch_result(jobs_file):
    return run_batch(jobs_file, Batch(output=jobs_file.parent / "out", workers=2))


def test_invalid_model_fails_only_its_job(batch_result):
    statuses = {job["name"]: job["status"] for job in batch_result["jobs"]}
    names = [
        f"{name}-{chip}-{schedule}"
        for name in ("small", "wide")
        for chip in CHIPS
        for schedule in ("atc", "parallel")
    ]
    assert statuses == dict.fromkeys(names, "ok") | {"../x": "failed"}
    assert [entry["job"] for entry in batch_result["findings"] if entry["severity"] == "error"] == ["../x"]


def test_shared_stage_is_computed_once(batch_result):
    computed_stages = [
        entry["name"]
        for job in batch_result["jobs"]
        for entry in job.get("stages", ())
        if not entry["cached"]
    ]
    assert [computed_stages.count(stage) for stage in ("ingest", "tiling", "streams")] == [2, 4, 8]


def test_batch_job_matches_single_run(jobs_file, batch_result, empty_home):
    single_run = run_job(
        Job(model=jobs_file.parent / "models/wide.onnx", soc_version=CHIPS[1], schedule="parallel")
    )
    assert compute_result_digests(batch_result["jobs"][7]["run_folder"]) == compute_result_digests(
        single_run["run_folder"]
    )


def test_table_chips_and_cards_match_jobs(batch_result):
    directory, jobs = Path(batch_result["batch_folder"]), {job["name"]: job for job in batch_result["jobs"]}
    rows = pq.read_table(directory / "results.parquet").to_pylist()
    assert [(entry["name"], entry["latency_us"]) for entry in rows] == [
        (name, jobs[name].get("latency_us")) for name in jobs
    ]
    assert (directory / rows[0]["run_folder"] / "report.html").is_file()
    assert "broken.onnx" in rows[-1]["first_error"]

    latencies = {chip: jobs[f"wide-{chip}-atc"]["latency_us"] for chip in CHIPS}
    assert {
        "name": "wide-atc",
        "latency_us": latencies,
        "fastest": min(CHIPS, key=latencies.get),
    } in batch_result["chips"]

    card = batch_result["cards"][0]
    models = [
        [jobs[f"{name}-{CHIPS[0]}-{schedule}"] for schedule in ("atc", "parallel")]
        for name in ("small", "wide")
    ]
    assert (card["chip"], card["models"], card["not_counted"]) == (CHIPS[0], 2, ["../x"])
    assert card["streams"] == sum(max(entry["streams"] for entry in variants) for variants in models)
    assert card["memory_bytes"] == sum(
        max(entry["memory_bytes"] + entry["weight_bytes"] for entry in variants) for variants in models
    )


def test_card_totals_above_limit_are_error(jobs_file, batch_result):
    half = load_chip(CHIPS[0]).limits.streams // 2
    for streams, codes in [(half, []), (half + 1, ["card_overfull"])]:
        jobs = open_batch(Path(batch_result["batch_folder"])).jobs
        jobs = [job.replace(run=job.run.replace(total_streams=streams)) for job in jobs[:2] + jobs[4:6]]
        entries = read_jobs(jobs_file)
        _, result = check_cards(list(zip(entries[:2] + entries[4:6], jobs, strict=True)))
        assert [finding.code for finding in result.findings] == codes


def test_command_resumes_and_preserves_other_files(jobs_file, batch_result, capsys):
    exit_code, resumed = call_cli(
        capsys, "batch", jobs_file, "--direct", "--output", batch_result["batch_folder"], "--workers", 1
    )
    assert exit_code == 1
    assert all(stage["cached"] for job in resumed["jobs"][:8] for stage in job["stages"])
    assert call_cli(capsys, "batch", jobs_file, "--direct", "--output", jobs_file.parent)[0] == 2
    assert call_cli(capsys, "batch", jobs_file, "--direct", "--output", "a", "--history", "b")[0] == 2


def test_history_baseline_is_latest_finished_batch(tmp_path, capsys):
    text = "".join(
        f"[[job]]\nmodel = 'model.onnx'\nname = '''{name}'''\n" for name in SPECIAL_CHARACTER_NAMES
    )
    path, batch = write_jobs_file(tmp_path, text), Batch(history=tmp_path / "history")
    onnx.save(build_branching_model(names=SPECIAL_CHARACTER_NAMES, scan="Neg(k)"), tmp_path / "model.onnx")
    first = execute_batch(path, batch, driver=InProcessDriver()).to_dict()
    assert (first["baseline"], first["findings"]) == (None, [])
    with pytest.raises(ZeroDivisionError):
        execute_batch(path, batch, lambda *_: 1 / 0, InProcessDriver())

    onnx.save(build_branching_model(names=SPECIAL_CHARACTER_NAMES), tmp_path / "model.onnx")
    second = execute_batch(path, batch, driver=InProcessDriver()).to_dict()
    assert second["baseline"] == first["batch_folder"]
    aicpu_findings = [entry for entry in second["findings"] if entry["code"] == "new_aicpu_ops"]
    assert [(entry["job"], entry["nodes"]) for entry in aicpu_findings] == [
        (name, ["=1+1"]) for name in SPECIAL_CHARACTER_NAMES
    ]
    assert {Path(job["run_folder"]).parent for job in second["jobs"]} == {Path(second["batch_folder"])}

    markdown = Path(second["batch_folder"], "summary.md").read_text("utf-8")
    inline = [
        entry for block in MarkdownIt().enable("table").parse(markdown) for entry in block.children or ()
    ]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
    assert {token.content for token in inline} >= {" ".join(name.split()) for name in SPECIAL_CHARACTER_NAMES}

    # Causes need the run directories, also in a moved batch. The budgets need only the figures.
    old = shutil.move(first["batch_folder"], tmp_path / "moved")
    assert execute_command(["diff", str(old), second["batch_folder"]]) == 1
    assert "=1+1 (CumSum)" in capsys.readouterr().out
    shutil.rmtree(second["jobs"][0]["run_folder"])
    assert call_cli(capsys, "diff", old, second["batch_folder"])[1]["findings"][0]["code"] == "more_latency"


def test_job_that_failed_in_baseline_is_incomplete(batch_result):
    jobs = open_batch(Path(batch_result["batch_folder"])).jobs
    assert compare_batches(jobs[:8], jobs[:8], Budgets()).verdict == "passed"
    assert compare_batches(jobs, jobs, Budgets()).verdict == "incomplete"
    comparison = compare_batches(jobs, [*jobs[:8], jobs[0].replace(name="../x")], Budgets())
    (finding,) = comparison.findings
    assert (comparison.verdict, finding.code) == ("incomplete", "no_baseline")
    assert "../x" in finding.message


def test_killed_batch_leaves_no_worker_and_resumes(jobs_file, batch_result, empty_home, capsys):
    flags = ["batch", jobs_file, "--direct", "--workers", "1", "--output", "out"]
    with start_python("-m", "npuflow.flows", *flags, cwd=empty_home.parent) as process:
        assert process.stderr.readline().startswith("[1/9] ok")
        (worker,) = list_workers(process)
        process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert call_cli(capsys, "diff", "out", "out")[1]["findings"][0]["code"] == "not_a_batch"
    resumed = execute_batch(jobs_file, Batch(output="out"), driver=InProcessDriver()).to_dict()
    assert any(all(stage["cached"] for stage in job["stages"]) for job in resumed["jobs"][:8])
    for job, expected in zip(resumed["jobs"][:8], batch_result["jobs"], strict=False):
        assert compute_result_digests(job["run_folder"]) == compute_result_digests(expected["run_folder"])


def test_killed_worker_fails_one_job(jobs_file, empty_home):
    models = jobs_file.parent / "models"
    path = write_jobs_file(
        empty_home.parent, f"[[job]]\nmodel = ['{models}/small.onnx', '{models}/wide.onnx']"
    )
    process = start_python(
        "-m", "npuflow.flows", "batch", path, "--direct", "--workers", 1, "--json", cwd=path.parent
    )
    wait_until(lambda: list_workers(process))[0].kill()
    result = read_json_output(process, 1)
    assert sorted(job["status"] for job in result["jobs"]) == ["failed", "ok"]
    assert [finding["code"] for finding in result["findings"]] == ["worker_died"]


def test_paths_are_relative_to_jobs_file(tmp_path):
    text = "[[job]]\nmodel = 'a.onnx'\ninput = ['x.npy', 'y.npy']\noutput = 'o'\nsoc_version = 'mine.json'"
    (entry,) = read_jobs(write_jobs_file(tmp_path, text))
    assert (entry.name, entry.job.model, entry.job.output) == ("a", tmp_path / "a.onnx", tmp_path / "o")
    assert entry.job.input_paths == [tmp_path / "x.npy", tmp_path / "y.npy"]
    assert entry.job.soc_version == str(tmp_path / "mine.json")


def test_job_name_contains_input_dims(tmp_path):
    text = "[[job]]\nmodel = 'm.onnx'\ninput_shape = ['a:0:1,8;b:1, 8', 'a:0:2,8;b:1~4']"
    assert [entry.name for entry in read_jobs(write_jobs_file(tmp_path, text))] == ["m-1x8", "m-2x8_1~4"]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[[job", "not TOML"),
        ("", r"\[\[job\]\]"),
        ("[job]\nmodel = 'a'", r"\[\[job\]\]"),
        ("[[jobs]]\nmodel = 'a'", "Did you mean 'job'"),
        ("[[job]]\nname = 'a'", "no model"),
        ("[[job]]\nmodel = 'a'\nname = 1", "quoted strings"),
        ("[[job]]\nmodel = 'a'\n[[job]]\nmodel = 'b'\nshedule = 'atc'", "job 2.*Did you mean 'schedule'"),
        ("[[job]]\nmodel = 'a'\nschedule = ['atc', 'fast']", "schedule: "),
        ("[[job]]\nmodel = []", "empty list"),
        ("[[job]]\nmodel = ['a', 'b']\noutput = 'o'", "one output"),
        ("[[job]]\nmodel = ['a/m.onnx', 'b/m.onnx']", "the name 'm'"),
    ],
)
def test_invalid_jobs_file_is_rejected(tmp_path, text, expected_text):
    with pytest.raises(InvalidInputError, match=expected_text):
        read_jobs(write_jobs_file(tmp_path, text))
