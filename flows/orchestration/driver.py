"""Runs the stages of parallel candidates as tasks of the current flow, on local workers or on Dask."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from prefect.runtime import flow_run

from ...data.options.batch import WorkerOptions
from ...data.storage.store import Store
from ...tasks.execution.candidates import Driver, ProgressCallback, WorkerPool
from ...tasks.execution.prefect_task import PrefectRunner
from ...tasks.execution.prefetch import STAGE_PROVIDER
from ...tasks.execution.request import StageComputer, StageRunner

ON_PROGRESS: ContextVar[ProgressCallback | None] = ContextVar("on_progress", default=None)
"""The caller's progress callback. It is not a flow parameter, because Prefect stores and displays those."""


def report_progress(finished_count: int, total_count: int) -> None:
    # Dask pickles the flow function with every global that it names, and a ContextVar cannot be pickled.
    if callback := ON_PROGRESS.get():
        callback(finished_count, total_count)


class PrefectDriver(Driver):
    def __init__(self) -> None:
        self.flow_run_id = flow_run.id

    def start_workers(self, options: WorkerOptions, store: Store) -> AbstractContextManager[WorkerPool]:
        if not options.dask:
            return super().start_workers(options, store)
        from .dask_workers import connect_dask_workers

        return connect_dask_workers(options.dask, store)

    def create_stage_runner(self, compute: StageComputer) -> StageRunner:
        if provider := STAGE_PROVIDER.get():
            return PrefectRunner(provider.compute_artifact, provider.find_cached_artifact)
        return PrefectRunner(compute)
