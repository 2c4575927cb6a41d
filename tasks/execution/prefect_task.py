"""Turns a stage into a Prefect task, with the stage's key as its cache key."""

import errno
from collections.abc import Callable
from typing import Any

from prefect import Task, get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ...data.storage.store import Artifact
from .request import StageComputer, StageRequest, StageRunner

RETRY_DELAY_SECONDS = [0.5, 2.0]
_PERMANENT_ERRNOS = (
    errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EISDIR,
)  # fmt: skip


def _is_transient(_task: Any, _run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, OSError) and state.data.errno not in _PERMANENT_ERRNOS


class PrefectRunner:
    """Runs the stages of one job as tasks of the current flow."""

    def __init__(
        self,
        compute: StageComputer = StageRequest.compute_artifact,
        find: Callable[[StageRequest], Artifact | None] = StageRequest.find_cached_artifact,
    ) -> None:
        self._compute, self._find = compute, find
        self._references: dict[str, dict[str, Any]] = {}  # the result of each task, by cache key
        self._ancestors: dict[str, set[str]] = {}

    def run_group[Outcome](self, label: str, run_stages: Callable[[StageRunner], Outcome]) -> Outcome:
        """Run several stages as one task. A task costs about as much as a small stage."""
        outcomes, computed_stages = [], []

        def run_stage(request: StageRequest) -> tuple[Artifact, bool]:
            if cached_artifact := self._find(request):
                return cached_artifact, True
            computed_stages.append(request.label)
            return self._compute(request), False

        def run_group() -> State[Any]:
            outcomes.append(run_stages(run_stage))
            get_run_logger().info("Computed %s", ", ".join(computed_stages) or "no stage")
            return Completed(name="Completed" if computed_stages else "Cached")

        Task(
            run_group,
            name="stages",
            task_run_name=label,
            persist_result=False,
            retries=len(RETRY_DELAY_SECONDS),
            retry_delay_seconds=RETRY_DELAY_SECONDS,
            retry_condition_fn=_is_transient,
        )()
        return outcomes[-1]

    def __call__(self, request: StageRequest) -> tuple[Artifact, bool]:
        stage, cached_artifact = request.stage, self._find(request)
        if cached_artifact and request.key in self._references:
            # Gears and ranks that share a stage share its task.
            return cached_artifact, True

        def run_stage(**inputs: dict[str, Any]) -> dict[str, Any]:
            artifact = cached_artifact or self._compute(request)
            get_run_logger().info("%s %s", "Found" if cached_artifact else "Computed", request.directory)
            return artifact._asdict()

        stage_task = Task(
            run_stage,
            name=stage.name,
            task_run_name=request.label,
            cache_key_fn=lambda *_: f"npuflow-{stage.name}-{request.key}",
            # Prefect keeps only a reference, which is invalid once the store has evicted the files.
            refresh_cache=cached_artifact is None,
            persist_result=True,
            result_serializer="json",
            retries=len(RETRY_DELAY_SECONDS),
            retry_delay_seconds=RETRY_DELAY_SECONDS,
            # A hit fails only if Prefect reads its reference just as another run is writing it.
            retry_condition_fn=None if cached_artifact else _is_transient,
        )
        # Passing upstream results draws the dependencies in the UI. Transitive ones are omitted.
        indirect_inputs = {name for entry in request.inputs for name in self._ancestors[entry.stage]}
        upstream = {
            entry.stage: self._references[entry.key]
            for entry in request.inputs
            if entry.stage not in indirect_inputs
        }
        self._ancestors[stage.name] = indirect_inputs.union(stage.inputs)
        reference = self._references[request.key] = stage_task(**upstream)
        return cached_artifact or Artifact(**reference), cached_artifact is not None
