"""Computes stages in worker processes, so that jobs run in parallel and a crash fails only one stage.

The executors are loky's: unlike those of the standard library, they do not import the caller's `__main__`.
"""

import multiprocessing.resource_tracker
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Pipe
from queue import LifoQueue

import loky.backend.resource_tracker
from loky.process_executor import BrokenProcessPool, ProcessPoolExecutor, ShutdownExecutorError

from ...data.errors import CodedError, ErrorCode, InvalidInputError
from ...data.process.child import attach_to_parent
from ...data.process.environment import override_environment
from ...data.process.threads import THREAD_LIMIT_VARIABLES, count_usable_cores
from ...data.storage.store import Artifact
from .code_digest import compute_worker_code_digest
from .request import StageComputer, StageRequest

# Keeps files in the working directory from shadowing the modules that a child process imports.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}


def check_same_code(expected_digest: str) -> None:
    """Reject a worker that would store the results of different code under the batch's cache keys."""
    if expected_digest != compute_worker_code_digest():
        raise InvalidInputError(
            ErrorCode.WORKER_DIFFERS,
            "A worker runs different code than the batch. Install the same versions of Python, npuflow and "
            "its libraries for both, and install custom ops as a package with an npuflow.ops entry point.",
        )


class _Worker:
    """An executor with one process, because a crash fails every pending call of an executor.

    The process starts on the first request, and again after a crash.
    """

    def __init__(self, thread_count: int) -> None:
        limits = {name: os.environ.get(name, str(thread_count)) for name in THREAD_LIMIT_VARIABLES}
        self._environment = limits | _SAFE_PATH
        self._executor: ProcessPoolExecutor | None = None
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._is_closed = False

    def compute_artifact(self, request: StageRequest) -> Artifact:
        try:
            return self._submit_request(request).result()
        except ShutdownExecutorError:
            raise InvalidInputError(
                ErrorCode.INTERRUPTED, "The batch was interrupted. Run it again to resume it."
            ) from None
        except BrokenProcessPool as error:
            self.stop_process(can_restart=True)
            raise ChildProcessError(
                f"The worker process for the {request.stage.name} stage terminated unexpectedly, possibly "
                "because it ran out of memory. Use fewer --workers, or smaller shapes."
            ) from error

    def stop_process(self, can_restart: bool = False) -> None:
        with self._lock:
            self._is_closed |= not can_restart
            self._executor = None
            self._resources.close()

    def _submit_request(self, request: StageRequest) -> Future[Artifact]:
        with self._lock:
            if self._is_closed:
                raise ShutdownExecutorError
            if not self._executor:
                # Only this process has the write end, so the pipe closes when this process exits.
                reader, _writer = map(self._resources.enter_context, Pipe(duplex=False))
                self._executor = ProcessPoolExecutor(
                    1, initializer=attach_to_parent, initargs=(reader,), env=self._environment
                )
                self._resources.callback(self._executor.shutdown, kill_workers=True)
            return self._executor.submit(_compute_request, request, compute_worker_code_digest())


@contextmanager
def start_local_workers(worker_count: int) -> Iterator[StageComputer]:
    """Yield a thread-safe function that computes a request in one of `worker_count` processes."""
    if os.name == "posix":
        # The executors would start these two processes with the working directory on `sys.path`.
        with override_environment(_SAFE_PATH):
            multiprocessing.resource_tracker.ensure_running()
            loky.backend.resource_tracker.ensure_running()
    # Last in, first out, so that a worker that is never needed never starts.
    idle_workers: LifoQueue[_Worker] = LifoQueue()

    def compute(request: StageRequest) -> Artifact:
        worker = idle_workers.get()
        try:
            return worker.compute_artifact(request)
        finally:
            idle_workers.put(worker)

    with ExitStack() as cleanup:
        for _ in range(worker_count):
            worker = _Worker(max(1, count_usable_cores() // worker_count))
            cleanup.callback(worker.stop_process)
            idle_workers.put(worker)
        yield compute


def _compute_request(request: StageRequest, expected_digest: str) -> Artifact:
    try:
        check_same_code(expected_digest)
        return request.compute_artifact()
    except CodedError, OSError, MemoryError:
        raise
    except BaseException as error:
        # Other exceptions may fail to unpickle, and SystemExit would end the batch.
        raise RuntimeError(repr(error)) from error
    finally:
        # The process is killed at the end of the batch, which would discard what a custom op printed.
        sys.stdout.flush()
