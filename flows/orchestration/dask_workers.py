"""Computes stages on a Dask cluster. Messages hold only references; all files go through the store."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings

from ...data.errors import ErrorCode, InvalidInputError
from ...data.storage.remote_store import open_remote_store, validate_location
from ...data.storage.store import Artifact, Store, create_staging_directory
from ...tasks.execution.candidates import WorkerPool
from ...tasks.execution.remote_request import RemoteRequest
from ...tasks.execution.request import StageRequest

if TYPE_CHECKING:
    from distributed import Client

WORKER_TIMEOUT_SECONDS = 60
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@task(name="compute", task_run_name="{stage} on Dask", cache_policy=NO_CACHE, persist_result=False)
def compute_on_worker(stage: str, request: RemoteRequest) -> Artifact:
    get_run_logger().info("Computing %s on %s", stage, platform.node())
    return request.compute_artifact()


def _check_api_reachable(client: Client) -> None:
    """Workers report to the Prefect API, and other hosts cannot reach it at a loopback address."""
    remote_hosts = set(cast("dict[str, str]", client.run(platform.node)).values()) - {platform.node()}
    if remote_hosts and urlsplit(get_current_settings().api.url or "").hostname in _LOOPBACK_HOSTS:
        raise InvalidInputError(
            ErrorCode.PREFECT_API_UNREACHABLE,
            f"The Dask worker on {min(remote_hosts)} cannot reach a Prefect server on this host's loopback. "
            "Set PREFECT_API_URL to a server that every machine can reach.",
        )


@contextmanager
def connect_dask_workers(address: str, store: Store) -> Iterator[WorkerPool]:
    try:
        from distributed import KilledWorker
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError as error:
        raise InvalidInputError(
            ErrorCode.MISSING_EXTRA, "--dask needs `pip install '.[dask]'` in a clone of npuflow."
        ) from error

    with ExitStack() as stack:
        runner = stack.enter_context(DaskTaskRunner(address=address))
        try:
            runner.client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            message = f"--dask {address} has no scheduler, or no worker ({error}). Start them, or correct it."
            raise InvalidInputError(ErrorCode.DASK_UNREACHABLE, message) from error
        _check_api_reachable(runner.client)
        if not store.remote:
            # A temporary directory is sufficient for workers that share this host's file system.
            stack.enter_context(store.acquire_lease())
            store = Store(remote=str(stack.enter_context(create_staging_directory(store.root / "dask"))))
        location = validate_location(store.remote or "")
        open_remote_store(location).check_access(require_write=True)
        store = Store(remote=location)
        # Prefect pickles the current context, and that of a stage's task holds locks and connections.
        flow_context = copy_context()

        def compute_stage(request: StageRequest) -> Artifact:
            parameters = {"stage": request.label, "request": RemoteRequest.upload_inputs(request)}
            try:
                artifact = flow_context.copy().run(runner.submit, compute_on_worker, parameters).result()
            except KilledWorker as error:
                message = (
                    f"The {request.stage.name} stage killed several Dask workers. Give them more memory."
                )
                raise InvalidInputError(ErrorCode.WORKER_DIED, message) from error
            store.fetch_artifact(artifact)
            return artifact

        thread_counts = cast("dict[str, int]", runner.client.nthreads())
        yield WorkerPool(compute_stage, sum(thread_counts.values()), store)
