"""A job on several devices: one pipeline run per distinct rank, and then the `cluster` stage."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

from ...data.errors import InvalidInputError
from ...data.options.declared_inputs import DeclaredInput, read_declared_inputs
from ...data.options.job import Job
from ...data.options.model_directory import is_model_config
from ...data.results import RunResult, StageRun
from ...data.storage.compiled_copies import plan_copies
from ...data.storage.run_directory import SUMMARY, get_rank_prefix, group_rank_files, read_summary
from ...data.storage.store import Store, compute_digest, create_uncached_key
from ..pipeline import CLUSTER_STAGE, StageName
from ..report.checks import assess_plan
from .language_models import list_rank_jobs
from .rank_jobs import check_rank_count, list_model_jobs
from .request import StageRequest, StageRunner
from .runner import PipelineResult, StageCallback, StageResult, UnsavedRun, compute_cache_key, run_pipeline
from .sources import digest_job_files
from .user_ops import list_user_ops


def label_models(result: RunResult, job: Job) -> RunResult:
    """The cached result names no file."""
    names = [path.name for path in job.rank_models] or [job.model_path.name] * len(result.ranks)
    return result.replace(ranks=[row.replace(model=names[row.rank]) for row in result.ranks])


@contextmanager
def _name_rank(rank: int, job: Job) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(
            error.code, f"Rank {rank} ({job.model_path.name}): {error.message}"
        ) from error


def _list_first_ranks(job: Job, pipelines: Sequence[PipelineResult]) -> tuple[int, ...]:
    """Return, by rank, the lowest rank with the same model.

    Equal plans can have different constants, so this compares the keys. Without the `weights` stage, no key
    covers large external tensors, so the models must also be in one directory.
    """
    identities = [
        (
            [result.artifact.key for result in pipeline.stages.values()],
            None if "weights" in pipeline.stages else path.parent.resolve(),
        )
        for pipeline, path in zip(pipelines, job.rank_models or repeat(job.model_path), strict=False)
    ]
    return tuple(map(identities.index, identities))


class _ClusterRunner:
    def __init__(self, job: Job, store: Store, runner: StageRunner, on_stage: StageCallback | None) -> None:
        self.job, self.store, self.runner, self.on_stage = job, store, runner, on_stage
        self._pipelines: dict[tuple[str, StageName], PipelineResult] = {}
        self._stages: dict[Path, StageRun] = {}  # by artifact

    def _record_stage(self, result: StageResult) -> None:
        if result.directory not in self._stages:
            self._stages[result.directory] = StageRun(
                name=result.artifact.stage, cached=result.cached, seconds=result.seconds
            )
            if self.on_stage:
                self.on_stage(result)

    def _run_pipeline(self, job: Job, until: StageName) -> PipelineResult:
        if (key := (job.model_dump_json(), until)) not in self._pipelines:
            self._pipelines[key] = run_pipeline(
                job, self.store, until=until, runner=self.runner, on_stage=self._record_stage
            )
        return self._pipelines[key]

    def _read_inputs(self, job: Job) -> list[DeclaredInput]:
        with _name_rank(self.job.rank_models.index(job.model_path) if self.job.rank_models else 0, job):
            return read_declared_inputs(self._run_pipeline(job, "ingest").stages["ingest"].directory)

    def compile_ranks(self) -> list[PipelineResult]:
        job, pipelines = self.job, []
        check_rank_count(job.rank_size or 1)
        jobs = (
            list_rank_jobs(job)
            if is_model_config(job.model_path)
            else list_model_jobs(job, self._read_inputs)
        )
        for rank, rank_job in enumerate(jobs):
            with _name_rank(rank, rank_job):
                pipelines.append(self._run_pipeline(rank_job, "verify"))
        return pipelines

    def _run_cluster_stage(self, pipelines: Sequence[PipelineResult]) -> StageResult:
        job, chip, stage, start_time = self.job, pipelines[0].chip, CLUSTER_STAGE, time.perf_counter()
        inputs = tuple(result.artifact for pipeline in pipelines for result in pipeline.stages.values())
        files, user_ops = digest_job_files(job), list_user_ops()
        first_ranks = _list_first_ranks(job, pipelines)
        # The code of a user's op is in no artifact.
        key = (
            create_uncached_key()
            if user_ops
            else compute_digest(compute_cache_key(stage, job, chip, inputs, files, user_ops), first_ranks)
        )
        sources = tuple(file for kind in stage.sources for file in files[kind])
        request = StageRequest(stage, job, chip, self.store, inputs, sources, key, first_ranks=first_ranks)
        artifact, cached = self.runner(request)
        result = StageResult(artifact, request.directory, cached, time.perf_counter() - start_time)
        self._record_stage(result)
        return result

    def run_ranks(self, pipelines: Sequence[PipelineResult]) -> UnsavedRun:
        stage, files = self._run_cluster_stage(pipelines), {}
        stage_files = group_rank_files(stage.directory, stage.artifact.files, len(pipelines))
        for rank, (pipeline, result_files) in enumerate(zip(pipelines, stage_files, strict=True)):
            rank_files = pipeline.list_files() | result_files
            files |= {
                get_rank_prefix(rank) + name: path
                for name, path in (rank_files | plan_copies(rank_files)).items()
            }
        result = label_models(assess_plan(read_summary(files[SUMMARY]), self.job), self.job)
        pipeline = pipelines[0]._replace(stages={**pipelines[0].stages, "cluster": stage})
        return UnsavedRun(self.job, pipeline, files, list(self._stages.values()), result)


def compute_cluster(
    job: Job, store: Store, runner: StageRunner, on_stage: StageCallback | None
) -> UnsavedRun:
    """Return the run of rank 0 with the whole cluster's result, and the other ranks in subdirectories."""
    cluster = _ClusterRunner(job, store, runner, on_stage)
    return cluster.run_ranks(cluster.compile_ranks())
