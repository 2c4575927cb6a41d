"""Evaluates many candidates in parallel: the jobs of a batch, or the points of a search.

A thread runs each candidate, and a worker computes each stage that it requests. Every stage is published in
the store when it ends, so an interrupted search resumes where it stopped.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...data.chips.profiles import Chip
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.batch import WorkerOptions
from ...data.options.job import Job
from ...data.process.threads import count_usable_cores
from ...data.results import Record
from ...data.storage.store import Artifact, Store, compute_digest, create_uncached_key
from ..pipeline import Stage
from .code_digest import get_installed_code_digest
from .request import StageComputer, StageRequest, StageRunner, run_stage
from .sources import share_digests
from .user_ops import can_affect_any_model, list_user_ops

MAX_DEFAULT_WORKERS = 8  # each may hold a whole model in memory
# While one candidate waits for a stage that it shares with another, a second one keeps the worker busy.
_CANDIDATES_PER_WORKER = 2
_ANALYSIS_STAGE = Stage("analysis", "", inputs=(), outputs=())
_RESULT_FILE = "result.json"

type Evaluator[Outcome] = Callable[[StageRunner, Store], Outcome]
"""Evaluates one candidate. It passes the runner and the store to `run_pipeline` or `run_analysis`."""

ProgressCallback = Callable[[int, int], None]
"""Receives the number of finished candidates and the total number."""


@dataclass(frozen=True, kw_only=True)
class _AnalysisRequest(StageRequest):
    compute_result: Callable[[Chip, Store], Record]
    title: str

    @property
    def label(self) -> str:
        return self.title

    def _write_outputs(self, directory: Path) -> None:
        result = self.compute_result(self.chip, self.store)
        (directory / _RESULT_FILE).write_text(result.model_dump_json(exclude_unset=True), "utf-8")


def run_analysis[Typed: Record](
    label: str,
    compute_result: partial[Typed],
    result_type: type[Typed],
    chip: Chip,
    runner: StageRunner,
    store: Store,
) -> Typed:
    """Return `compute_result(chip, store)`, which `runner` computes and caches like a stage.

    The cache key is the `repr` of the bound arguments, so they must be values, and name no file to read.
    """
    function = compute_result.func
    call = function.__module__, function.__qualname__, repr((compute_result.args, compute_result.keywords))
    key = compute_digest(get_installed_code_digest(), call, chip.model_dump(mode="json"))
    if can_affect_any_model(list_user_ops()):
        key = create_uncached_key()
    request = _AnalysisRequest(
        _ANALYSIS_STAGE, Job(), chip, store, (), (), key, compute_result=compute_result, title=label
    )
    runner(request)
    return result_type.model_validate_json((request.directory / _RESULT_FILE).read_bytes())


class WorkerPool(NamedTuple):
    compute_stage: StageComputer  # thread-safe
    worker_count: int
    store: Store


class Driver:
    """Starts the workers and runs the stages, without Prefect. `PrefectDriver` overrides both."""

    flow_run_id: str | None = None

    def start_workers(self, options: WorkerOptions, store: Store) -> AbstractContextManager[WorkerPool]:
        if options.dask:
            raise InvalidInputError(ErrorCode.BAD_FLAG, "--dask runs through Prefect. Remove --direct.")
        return _start_local_pool(options.workers, store)

    def create_stage_runner(self, compute: StageComputer) -> StageRunner:
        return partial(run_stage, compute=compute)


@contextmanager
def _start_local_pool(worker_count: int | None, store: Store) -> Iterator[WorkerPool]:
    from .workers import start_local_workers

    worker_count = worker_count or min(count_usable_cores(), MAX_DEFAULT_WORKERS)
    with start_local_workers(worker_count) as compute_stage:
        yield WorkerPool(compute_stage, worker_count, store)


class SerialPool:
    """Evaluates each candidate in the calling thread. A job of a batch uses it with the job's runner."""

    def __init__(self, runner: StageRunner, store: Store) -> None:
        self._runner, self._store = runner, store

    def evaluate_candidates[Outcome](
        self, evaluators: Iterable[Evaluator[Outcome]], on_progress: ProgressCallback | None = None
    ) -> list[Outcome]:
        outcomes, evaluators = [], list(evaluators)
        with self._store.acquire_lease(), share_digests():
            for evaluate in evaluators:
                outcomes.append(evaluate(self._runner, self._store))
                if on_progress:
                    on_progress(len(outcomes), len(evaluators))
        return outcomes


class ParallelPool:
    def __init__(self, executor: ThreadPoolExecutor, workers: WorkerPool, driver: Driver) -> None:
        self._executor, self._workers, self._driver = executor, workers, driver
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def submit_candidate[Outcome](self, evaluate: Evaluator[Outcome]) -> Future[Outcome]:
        def run_candidate() -> Outcome:
            runner = self._driver.create_stage_runner(self._workers.compute_stage)

            def run_stage_once(request: StageRequest) -> tuple[Artifact, bool]:
                # If several candidates need the same stage, one computes it and the others get a cache hit.
                with self._locks[request.key]:
                    return runner(request)

            return evaluate(run_stage_once, self._workers.store)

        context = copy_context()
        return self._executor.submit(lambda: context.run(run_candidate))

    def evaluate_candidates[Outcome](
        self, evaluators: Iterable[Evaluator[Outcome]], on_progress: ProgressCallback | None = None
    ) -> list[Outcome]:
        """Return the outcomes in the order of `evaluators`. The first exception is raised at once."""
        with self._workers.store.acquire_lease(), share_digests():
            futures = list(map(self.submit_candidate, evaluators))
            for finished_count, future in enumerate(as_completed(futures), 1):
                future.result()
                if on_progress:
                    on_progress(finished_count, len(futures))
        return [future.result() for future in futures]


CandidatePool = SerialPool | ParallelPool


@contextmanager
def start_parallel_pool(options: WorkerOptions, driver: Driver) -> Iterator[ParallelPool]:
    store = Store(remote=options.store)
    if store.remote:
        from ...data.storage.remote_store import open_remote_store

        open_remote_store(store.remote).check_access()
    # After an interrupt, the workers must stop before the threads that wait for them are joined.
    with ExitStack() as threads, driver.start_workers(options, store) as workers:
        executor = threads.enter_context(ThreadPoolExecutor(_CANDIDATES_PER_WORKER * workers.worker_count))
        try:
            yield ParallelPool(executor, workers, driver)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
