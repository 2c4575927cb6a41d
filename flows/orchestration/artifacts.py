"""Publishes a flow run's UI artifacts from a background thread, so that no stage waits for the API."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate, LogCreate
from prefect.context import FlowRunContext

from ...data.results import Result, Verdict
from ...data.storage.run_directory import REPORT
from ...tasks.report.text import MAX_LISTED_FINDINGS, escape_markdown

PROGRESS_INTERVAL_SECONDS = 1.0
_LOG_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "note": logging.INFO}


class ArtifactPublisher:
    """If a request fails, the UI lacks that artifact and the flow run continues."""

    def __init__(self, executor: ThreadPoolExecutor, tags: list[str]) -> None:
        context = FlowRunContext.get()
        assert context and context.flow_run
        self._executor, self._client, self._flow_run_id = executor, context.client, context.flow_run.id
        self._start_time = context.flow_run.start_time or context.start_time
        # Only the flow run is tagged: a tagged task queries its concurrency limits before it starts.
        tags = sorted({"npuflow", *tags, *context.flow_run.tags})
        self._submit_request(partial(self._client.update_flow_run, self._flow_run_id, tags=tags))
        self._progress = self._create_artifact("progress", None, "Progress", 0.0)
        self._last_update_time, self._last_fraction = time.monotonic(), 0.0

    def _submit_request(self, request: Callable[[], Any]) -> Future[Any]:
        # Prefect's settings are in the context. Without them it would start a server of its own.
        return self._executor.submit(copy_context().run, request)

    def _create_artifact(self, kind: str, key: str | None, description: str, data: Any) -> Future[Any]:
        artifact = ArtifactCreate(
            type=kind,
            key=key,
            description=description,
            data=data,
            flow_run_id=self._flow_run_id,
        )
        return self._submit_request(partial(self._client.create_artifact, artifact))

    def update_progress(self, fraction: float) -> None:
        is_due = fraction == 1 or time.monotonic() - self._last_update_time >= PROGRESS_INTERVAL_SECONDS
        if is_due and fraction != self._last_fraction:
            self._last_update_time, self._last_fraction = time.monotonic(), fraction
            update = ArtifactUpdate(data=round(100.0 * fraction, 1))
            self._submit_request(lambda: self._client.update_artifact(self._progress.result().id, update))

    def publish_table(self, key: str, description: str, rows: list[dict[str, Any]]) -> None:
        self._create_artifact("table", key, description, json.dumps(rows))

    def _log_findings(self, result: Result) -> None:
        logger = get_run_logger()
        for finding in result.findings[:MAX_LISTED_FINDINGS]:
            logger.log(_LOG_LEVELS[finding.severity], "%s [%s]", finding.message, finding.code)
        for entry in result.missing_checks[:MAX_LISTED_FINDINGS]:
            logger.warning("Skipped %s: %s", entry.check, entry.reason)

    def publish_result(self, result: Result, key: str, markdown: str, directory: str) -> None:
        """Show the verdict and the location of the report in `directory`, as a log and as an artifact."""
        verdict = " ".join(filter(None, (f"{result.verdict.capitalize()}.", result.explain_verdict())))
        location = f"The report is {Path(directory, REPORT)}"
        self._create_artifact(
            "markdown", key, "\n\n".join(map(escape_markdown, (verdict, location))), markdown
        )
        self._log_findings(result)
        get_run_logger().info("The results are in %s.", directory)
        # The UI opens on the logs, oldest first, so this record has the start time of the flow run.
        record = LogCreate(
            name="npuflow.verdict",
            level=logging.INFO if result.verdict is Verdict.PASSED else logging.ERROR,
            message=f"{verdict}\n{location}",
            timestamp=self._start_time,
            flow_run_id=self._flow_run_id,
        )
        self._submit_request(partial(self._client.create_logs, [record]))


@contextmanager
def open_artifact_publisher(tags: list[str]) -> Iterator[ArtifactPublisher]:
    with ThreadPoolExecutor(1) as executor:
        yield ArtifactPublisher(executor, tags)
