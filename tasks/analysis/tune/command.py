"""`npuflow tune`: searches for the best settings, and writes the output directory."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.batch import WorkerOptions
from ....data.options.chip import resolve_chip
from ....data.options.declared_inputs import DeclaredInput, read_declared_inputs
from ....data.options.job import Job
from ....data.options.model_directory import is_model_config
from ....data.options.shapes import GEAR_FLAGS
from ....data.options.tune import TuneJob
from ....data.storage.run_directory import REPORT, SUMMARY, create_timestamped_directory
from ....data.storage.store import Store
from ....data.storage.user_files import write_user_files
from ....data.vendor.reader import is_vendor_file
from ...execution.batch import AnalysisSummary
from ...execution.candidates import CandidatePool, Driver, ProgressCallback, SerialPool, start_parallel_pool
from ...execution.jobs import resolve_job
from ...execution.rank_jobs import check_single_device
from ...execution.remote_request import map_job_paths
from ...execution.request import StageRunner
from ...execution.runner import run_pipeline
from ...execution.sources import share_digests
from .results import TuneResult
from .settings import write_config_files
from .text import format_headline
from .trials import JobRunner


def resolve_baseline_job(options: TuneJob) -> Job:
    """Run the checks that need no stage. Return the baseline's job, with absolute paths."""
    job = options.create_run_job()
    if job.model and is_model_config(job.model_path):
        message = (
            f"{job.model} is a Hugging Face model. Find its best deployment with `npuflow llm --search`."
        )
        raise InvalidInputError(ErrorCode.NOT_ONNX, message)
    if job.model and is_vendor_file(job.model_path):
        message = f"{job.model} is already compiled, so its settings are fixed. Pass the ONNX model."
        raise InvalidInputError(ErrorCode.NOT_ONNX, message)
    if options.output and options.output.exists() and not options.output.is_dir():
        message = f"--output {options.output} is a file. Specify a directory."
        raise InvalidInputError(ErrorCode.OUTPUT_EXISTS, message)
    for name in options.chip_names:
        resolve_chip(job.model_copy(update={"soc_version": name}))
    # Unlike `run`, this command accepts --real_shapes without gears.
    real_shapes = job.real_shapes if any(getattr(job, flag) for flag in GEAR_FLAGS) else None
    job = resolve_job(job.model_copy(update={"real_shapes": real_shapes}), Store())
    check_single_device(job, "tune")
    return map_job_paths(job.model_copy(update={"real_shapes": options.real_shapes}), Path.absolute)


def _read_model_inputs(job: Job, pool: CandidatePool) -> list[DeclaredInput]:
    def read_inputs(runner: StageRunner, store: Store) -> list[DeclaredInput]:
        pipeline = run_pipeline(job.model_copy(update={"input": None}), store, until="ingest", runner=runner)
        return read_declared_inputs(pipeline.stages["ingest"].directory)

    return pool.evaluate_candidates([read_inputs])[0]


@share_digests()
def _compute_result(
    options: TuneJob, job: Job, pool: CandidatePool, on_progress: ProgressCallback | None = None
) -> TuneResult:
    # These modules import NumPy, which a batch without a `tune` job and --help do not need.
    from .page import render_tune_page
    from .summary import ResultBuilder
    from .tuner import Tuner

    store = Store()
    with store.acquire_lease(), TemporaryDirectory(prefix="npuflow-tune-") as scratch_directory:
        inputs = _read_model_inputs(job, pool)
        tuner = Tuner(options, job, inputs, JobRunner(pool, on_progress), Path(scratch_directory))
        outcome = tuner.find_candidates(store)
        directory = (options.output or create_timestamped_directory(f"{job.model_name}-tune")).resolve()
        result = ResultBuilder(tuner, outcome, directory).build_result()
    with write_user_files(directory, options.overwrite) as transaction:
        staging_directory = transaction.staging_directory
        for selection in (outcome.best, *outcome.candidates, *outcome.extensions):
            write_config_files(selection, staging_directory)
        (staging_directory / SUMMARY).write_text(json.dumps(result.to_dict(), indent=1), "utf-8")
        (staging_directory / REPORT).write_bytes(render_tune_page(result))
    return result


def execute_tune_job(
    options: TuneJob, runner: StageRunner, store: Store
) -> tuple[TuneResult, AnalysisSummary]:
    """Run `options` as one job of a batch, which compares the time of the best candidate."""
    result = _compute_result(options, resolve_baseline_job(options), SerialPool(runner, store))
    headline, latencies_us = "", {}
    if result.candidates:
        headline, best = format_headline(result), result.candidates[0]
        if options.objective == "throughput" and best.throughput_per_s and not best.mean_latency_us:
            latencies_us = {"Time per sample": 1e6 / best.throughput_per_s}
        elif latency_us := best.mean_latency_us or best.latency_us:
            latencies_us = {"Latency": latency_us}
    summary = AnalysisSummary(
        headline=headline, latencies_us=latencies_us, output_directory=result.output_directory
    )
    return result, summary


def execute_tune(
    options: TuneJob,
    workers: WorkerOptions,
    on_progress: ProgressCallback | None = None,
    driver: Driver | None = None,
) -> TuneResult:
    """Run without Prefect, unless `driver` uses it."""
    job, driver = resolve_baseline_job(options), driver or Driver()
    with start_parallel_pool(workers, driver) as pool:
        return _compute_result(options, job, pool, on_progress).replace(flow_run_id=driver.flow_run_id)


def run_tune(job: TuneJob, options: WorkerOptions | None = None) -> dict[str, Any]:
    """Run `job` without Prefect, and return the object that `npuflow tune --json` prints."""
    return execute_tune(job, options or WorkerOptions()).to_dict()
