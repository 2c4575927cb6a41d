"""Runs the stage graph for one job: derives each stage's cache key, then finds or computes its artifact."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...data.chips.profiles import Chip
from ...data.options.chip import resolve_chip
from ...data.options.declared_inputs import DECLARED_INPUTS_FILE, read_declared_inputs
from ...data.options.input_files import list_input_files
from ...data.options.job import Job
from ...data.process.gc_control import disable_gc
from ...data.results import RunResult, StageRun
from ...data.storage.run_directory import get_relative_path
from ...data.storage.store import Artifact, Store, compute_digest, create_uncached_key
from ...data.tables.plan_kind import PlanKind, detect_plan_kind
from ..pipeline import (
    ALL_FIELDS,
    BUDGET_FLAGS,
    COMPILER_STAGES,
    NEEDS_ALL_WEIGHTS,
    OPTION_FILES,
    VENDOR_PLANNING_STAGES,
    WEIGHT_FILE_LIST,
    SourceKind,
    Stage,
    StageName,
    select_stages,
)
from .code_digest import get_installed_code_digest
from .request import ProcessCache, StageRequest, StageRunner, run_stage
from .sources import SourceFile, digest_job_files, digest_weight_files
from .symbolic_dimensions import resolve_symbolic_dimensions
from .user_ops import OpKeys, can_affect_any_model, is_referenced_by_model, list_user_ops

if TYPE_CHECKING:
    from ...data.tables.base import Tables


class StageResult(NamedTuple):
    artifact: Artifact
    directory: Path
    cached: bool
    seconds: float


StageCallback = Callable[[StageResult], None]


class PipelineResult(NamedTuple):
    chip: Chip  # the job's chip, unless a vendor file names its own
    stages: dict[StageName, StageResult]  # in execution order
    job: Job  # as the last stage received it, with the shapes from --dim and --input in `input_shape`

    @property
    def tables(self) -> Tables:
        """The tables of all stages that ran. Each access opens them again."""
        from ...data.tables.base import Tables

        return Tables([stage.directory for stage in self.stages.values()])

    def list_files(self) -> dict[str, Path]:
        """Return the files that belong in a run directory, by their paths in it."""
        return {
            get_relative_path(name): stage.directory / name
            for stage in self.stages.values()
            for name in stage.artifact.files
            if name not in (WEIGHT_FILE_LIST, DECLARED_INPUTS_FILE)
        }


class UnsavedRun(NamedTuple):
    """A job's results, while they are still in the store."""

    job: Job  # of the selected gear, if there are gears
    pipeline: PipelineResult
    files: dict[str, Path]  # by path relative to the run directory
    stages: list[StageRun]
    result: RunResult

    @property
    def chip(self) -> Chip:
        return self.pipeline.chip

    @property
    def tables(self) -> Tables:
        return self.pipeline.tables


def _dump_fields(options: Job | Chip, fields: tuple[str, ...]) -> dict[str, Any]:
    return options.model_dump(mode="json", include=None if fields == ALL_FIELDS else set(fields))


def compute_cache_key(
    stage: Stage,
    job: Job,
    chip: Chip,
    inputs: tuple[Artifact, ...],
    files: Mapping[SourceKind, list[SourceFile]],
    user_ops: OpKeys,
) -> str:
    # A file's suffix selects its reader, and an input file's name determines the names of its outputs.
    contents: dict[str, object] = {
        kind: [
            (file.digest, Path(file.path).name if kind == "inputs" else Path(file.path).suffix.lower())
            for file in files[kind]
        ]
        for kind in stage.sources
    }
    if "inputs" in stage.sources:
        contents["sample_counts"] = [
            path.is_dir() and len(list_input_files(path)) for path in job.input_paths
        ]
    if stage.name == "ingest":
        # It inlines a function unless a user op has that name.
        contents["user_ops"] = sorted(name for tag, name in user_ops if tag == 0)
    options = _dump_fields(job, stage.job_fields), _dump_fields(chip, stage.chip_fields)
    input_digests = [artifact.digest for artifact in inputs]
    return compute_digest(stage.name, get_installed_code_digest(), options, input_digests, contents)


def _configure_vendor_run(job: Job, ingest_directory: Path, replan: bool) -> tuple[Chip, tuple[Stage, ...]]:
    """Reject the flags that do not apply to a vendor file. Return its chip and the stages to skip."""
    from ...data.tables.base import Tables
    from ...data.tables.vendor import VendorSummary
    from ..vendor.options import check_flags, resolve_vendor_chip

    summary = Tables([ingest_directory]).read_rows(VendorSummary)[0]
    needs_planning = replan or summary.planning == "ours"
    compiler_flags = {flag for stage in COMPILER_STAGES for flag in stage.job_fields}.difference(BUDGET_FLAGS)
    compiler_flags |= {*OPTION_FILES, "placement", "aicore_num"}
    planning_flags = {flag for stage in VENDOR_PLANNING_STAGES for flag in stage.job_fields}
    check_flags(job, compiler_flags, planning_flags if needs_planning else set())
    return resolve_vendor_chip(job, summary), () if needs_planning else VENDOR_PLANNING_STAGES


@disable_gc()  # between stages, a collection would only traverse the rows that they share
def run_pipeline(
    job: Job,
    store: Store,
    *,
    until: StageName = "report",
    chip: Chip | None = None,
    replan: bool = False,
    runner: StageRunner = run_stage,
    on_stage: StageCallback | None = None,
) -> PipelineResult:
    """Run the stages of `job` up to and including `until`. Their artifacts stay in `store`.

    `chip` overrides the chip that the job names. `replan` replaces the streams, events and memory plan of a
    vendor file with npuflow's. `on_stage` is called after each stage.
    """
    chip, user_ops = chip or resolve_chip(job), list_user_ops()
    files, is_uncached = digest_job_files(job), can_affect_any_model(user_ops)
    results: dict[StageName, StageResult] = {}
    process_cache, skipped_stages = ProcessCache(), ()

    def create_request(stage: Stage, chip: Chip) -> StageRequest:
        for kind in ("weights", "small_weights"):
            if kind in stage.sources and kind not in files:
                ingest_directory = results["ingest"].directory
                files[kind] = digest_weight_files(job.model_path, ingest_directory, kind == "small_weights")
        inputs = tuple(results[name].artifact for name in stage.inputs if name in results)
        sources = tuple(file for kind in stage.sources for file in files[kind])
        if is_uncached or (stage.debug_variable and os.environ.get(stage.debug_variable)):
            key = create_uncached_key()
        else:
            key = compute_cache_key(stage, job, chip, inputs, files, user_ops)
        return StageRequest(stage, job, chip, store, inputs, sources, key, process_cache)

    for stage in select_stages(job, until):
        if stage in skipped_stages:
            continue
        start_time = time.perf_counter()
        artifact, cached = runner(request := create_request(stage, chip))
        if NEEDS_ALL_WEIGHTS in artifact.files:
            artifact, cached = runner(request := create_request(stage.with_all_weights(), chip))
        plan_kind = detect_plan_kind(artifact.files.__contains__)
        if plan_kind is PlanKind.DYNAMIC_SHAPES:
            job = job.model_copy(update={"executor": "dynamic"})
        if stage.name == "ingest":
            is_uncached = is_uncached or is_referenced_by_model(user_ops, request.directory)
            if plan_kind is PlanKind.VENDOR:
                chip, skipped_stages = _configure_vendor_run(job, request.directory, replan)
            else:
                job = resolve_symbolic_dimensions(job, read_declared_inputs(request.directory))
        results[stage.name] = StageResult(
            artifact, request.directory, cached, time.perf_counter() - start_time
        )
        if on_stage:
            on_stage(results[stage.name])
    return PipelineResult(chip, results, job)
