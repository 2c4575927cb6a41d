"""Runs one job: its stages, once per gear if it has gears, and then its run directory."""

from functools import partial
from typing import Any

from ...data.errors import ErrorCode, InvalidInputError
from ...data.graph import example
from ...data.options.assignments import parse_dim_sizes, parse_input_values
from ...data.options.atc_flags import check_unmodelled_flags
from ...data.options.chip import resolve_chip
from ...data.options.job import Job
from ...data.options.model_directory import is_model_config
from ...data.options.shapes import parse_gears
from ...data.results import RunResult, StageRun
from ...data.storage.compiled_copies import plan_copies
from ...data.storage.run_directory import (
    SUMMARY,
    check_output_directory,
    read_summary,
    write_run,
)
from ...data.storage.store import Store
from ...data.vendor.reader import is_vendor_file
from ..pipeline import is_cluster_job
from ..report.checks import assess_plan
from ..report.page.run_page import render_run_page
from .language_models import check_no_language_model_flags, resolve_language_model_job
from .rank_jobs import resolve_cluster_job
from .request import GroupRunner, StageRunner, run_stage
from .runner import StageCallback, UnsavedRun, run_pipeline
from .sources import share_digests


def _check_framework(job: Job) -> None:
    if not job.framework or not job.model_path.is_file():
        return
    if job.framework == 5 and is_vendor_file(job.model_path):
        message = f"--framework=5 means ONNX, and {job.model} looks like a compiled .om or a vendor graph."
        raise InvalidInputError(
            ErrorCode.NOT_ONNX, f"{message} Give the ONNX file, or drop the flag to check and time this one."
        )
    if job.framework == 1 and not is_vendor_file(job.model_path):
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            f"--framework=1 means AIR, and {job.model} is not an .air file. Use 5 for ONNX.",
        )


def _check_hf32(job: Job) -> None:
    if job.allow_hf32 and job.precision_mode_v2 in ("origin", "fp32", "allow_fp32_to_bf16"):
        raise InvalidInputError(
            ErrorCode.UNSUPPORTED_FLAG,
            f"--allow_hf32 would change the results in the precision mode {job.precision_mode_v2}, and "
            "npuflow does not model it. Remove it: float32 products here are always exact.",
        )


def resolve_job(job: Job, store: Store) -> Job:
    """Run the checks that need no stage. Return `job`, with the bundled example if it names no model."""
    resolve_chip(job)
    check_unmodelled_flags(job.unmodelled)
    _check_hf32(job)
    if parse_gears(job) and job.insert_op_conf:
        from ...data.aipp.config import check_gear_rules

        check_gear_rules(job)
    parse_dim_sizes(job.dim)
    parse_input_values(job.input_value)
    if job.output:
        check_output_directory(job.output, job.overwrite)
    if job.model and is_model_config(job.model_path):
        return resolve_language_model_job(job)
    check_no_language_model_flags(job)
    job = resolve_cluster_job(job)
    if job.model:
        _check_framework(job)
        return job
    directory, inputs = example.get_example_directory(store), job.input
    if not inputs and not job.pure_data_type and not job.quantization:
        inputs = ",".join(str(directory / name) for name in example.INPUTS)
    return job.model_copy(update={"model": directory / example.MODEL, "input": inputs})


@share_digests()
def compute_run(
    job: Job,
    store: Store,
    runner: StageRunner = run_stage,
    on_stage: StageCallback | None = None,
    replan: bool = False,
    run_group: GroupRunner[UnsavedRun] | None = None,
) -> UnsavedRun:
    """Run every stage of `job`, once per gear if it has gears. The arguments are those of `run_pipeline`.

    With `run_group`, each gear except the selected one runs through it, and not through `runner`.
    """

    def compute_variant(variant: Job, runner: StageRunner = runner) -> UnsavedRun:
        pipeline = run_pipeline(variant, store, replan=replan, runner=runner, on_stage=on_stage)
        files = pipeline.list_files()
        stages = [
            StageRun(name=name, cached=stage.cached, seconds=stage.seconds)
            for name, stage in pipeline.stages.items()
        ]
        result = assess_plan(read_summary(files[SUMMARY]), variant)
        return UnsavedRun(variant, pipeline, files | plan_copies(files), stages, result)

    def compute_gear(variant: Job, group_label: str | None) -> UnsavedRun:
        if run_group and group_label:
            return run_group(group_label, partial(compute_variant, variant))
        return compute_variant(variant)

    if is_cluster_job(job):
        from .clusters import compute_cluster

        return compute_cluster(job, store, runner, on_stage)
    if gears := parse_gears(job):
        from .gears import compute_gears

        return compute_gears(job, gears, store, compute_gear)
    return compute_variant(job)


def list_stage_runs(job: Job, runner: StageRunner, store: Store) -> list[StageRun]:
    """Run every stage of `job`, and return only their names and times."""
    return compute_run(job, store, runner).stages


def save_run(job: Job, run: UnsavedRun, name_suffix: str = "") -> RunResult:
    page = render_run_page(run.result, job.model_path.name, run.files)
    result = write_run(job, run.chip, run.files, run.result, page, job.model_name + name_suffix)
    return result.replace(flow_run_id=None, stages=run.stages)


def execute_job(
    job: Job,
    runner: StageRunner = run_stage,
    on_stage: StageCallback | None = None,
    store: Store | None = None,
    run_group: GroupRunner[UnsavedRun] | None = None,
) -> RunResult:
    """Run the stages and write the run directory. Invalid input raises; findings are in the result."""
    store = store or Store()
    with store.acquire_lease():
        job = resolve_job(job, store)
        return save_run(job, compute_run(job, store, runner, on_stage, run_group=run_group))


def run_job(job: Job, on_stage: StageCallback | None = None) -> dict[str, Any]:
    """Run `job` without Prefect, and return the object that `npuflow run --json` prints."""
    return execute_job(job, on_stage=on_stage).to_dict()
