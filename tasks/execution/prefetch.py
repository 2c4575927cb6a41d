"""Runs a command's stages in a child process while this process imports Prefect and creates the flow run.

Both processes run the same pipeline, so they request the same cache keys in the same order, and each task
takes its result from the child. If the child fails or requests another key, the tasks compute the remaining
stages themselves. So errors and retries always occur in a task.
"""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, NamedTuple, cast

from ...data.process.child import attach_to_parent
from ...data.process.progress import PROGRESS_LISTENER, report_progress
from ...data.storage.store import UNCACHED, Artifact, Store
from ..report.text import format_size
from .candidates import Evaluator
from .request import StageRequest

# A forked child needs no imports, but forking is unsafe on macOS.
_CONTEXT = (
    multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
)

_EXIT_TIMEOUT_SECONDS = 2

type FileRow = dict[str, str | int]


class _Message(NamedTuple):
    kind: Literal["lookup", "computed", "progress", "finished"]
    key: str
    value: Any


def _list_stage_files(request: StageRequest, artifact: Artifact) -> list[FileRow]:
    from pyarrow.parquet import read_metadata

    from ...data.tables.base import Tables
    from ...data.tables.findings import Finding

    directory = request.directory
    codes = ", ".join(dict.fromkeys(finding.code for finding in Tables([directory]).collect_rows(Finding)))
    return [
        {
            "Stage": artifact.stage,
            "File": name,
            "Rows": read_metadata(directory / name).num_rows if name.endswith(".parquet") else "",
            "Size": format_size((directory / name).stat().st_size),
            "Findings": codes if name == "findings.parquet" else "",
        }
        for name in artifact.files
    ]


def _compute_stage(request: StageRequest) -> tuple[Artifact, list[FileRow]]:
    artifact = request.compute_artifact()
    return artifact, _list_stage_files(request, artifact)


def _send_stages(evaluate: Evaluator[object], connection: Connection) -> None:
    def run_stage(request: StageRequest) -> tuple[Artifact, bool]:
        if request.key.startswith(UNCACHED):
            # The parent has another random key, and a user's op must not run twice.
            sys.exit()
        connection.send(_Message("lookup", request.key, cached_artifact := request.find_cached_artifact()))
        if cached_artifact:
            return cached_artifact, True
        artifact, file_rows = _compute_stage(request)
        connection.send(_Message("computed", request.key, (artifact, file_rows)))
        return artifact, False

    parent = multiprocessing.parent_process()
    assert parent
    attach_to_parent(parent.sentinel)
    PROGRESS_LISTENER.set(lambda *counts: connection.send(_Message("progress", "", counts)))
    # The exception removes the staging directory of an interrupted stage.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The parent repeats the failed stage and reports its error.
    with suppress(Exception, SystemExit):
        connection.send(_Message("finished", "", evaluate(run_stage, Store())))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class StageProvider:
    """Finds and computes stages. It takes them from the child at `connection`, if there is one."""

    def __init__(self, connection: Connection | None = None) -> None:
        self._connection = connection
        self.file_rows: list[FileRow] = []  # the files and findings of the computed stages

    def _receive_message(self, kind: str, key: str) -> _Message | None:
        if self._connection:
            with suppress(EOFError, OSError):
                while (message := self._connection.recv()).kind == "progress":
                    report_progress(*message.value)
                if (message.kind, message.key) == (kind, key):
                    return message
            self._connection.close()
            self._connection = None
        return None

    def find_cached_artifact(self, request: StageRequest) -> Artifact | None:
        """Return the artifact if it was in the cache before the child computed it."""
        message = self._receive_message("lookup", request.key)
        return message.value if message else request.find_cached_artifact()

    def compute_artifact(self, request: StageRequest) -> Artifact:
        message = self._receive_message("computed", request.key)
        artifact, file_rows = message.value if message else _compute_stage(request)
        self.file_rows += file_rows
        return artifact

    def read_outcome(self) -> Any:
        """Return what the child's function returned, or None unless the child has provided every stage."""
        message = self._receive_message("finished", "")
        return message.value if message else None


STAGE_PROVIDER: ContextVar[StageProvider | None] = ContextVar("stage_provider", default=None)
"""Set within `prefetch_stages`. It is not a flow parameter, because Prefect stores and displays those."""


@contextmanager
def prefetch_stages(evaluate: Evaluator[object]) -> Iterator[StageProvider]:
    """Call `evaluate` in the child. Enter the block before this process starts a thread."""
    reader, writer = cast("tuple[Connection, Connection]", Pipe(duplex=False))
    process = _CONTEXT.Process(target=_send_stages, args=(evaluate, writer))
    with Store().acquire_lease(), reader:
        with writer:
            process.start()
        try:
            with STAGE_PROVIDER.set(provider := StageProvider(reader)):
                yield provider
        finally:
            process.terminate()
            process.join(_EXIT_TIMEOUT_SECONDS)
            process.kill()
            process.join()
