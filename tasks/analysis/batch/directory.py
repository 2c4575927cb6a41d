"""A batch directory: a run directory for each job, and the combined results."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.batch import Batch
from ....data.storage.names import make_file_stem
from ....data.storage.run_directory import DEFAULT_PARENT, REPORT, create_timestamped_directory
from ....data.storage.user_files import write_user_files
from ...execution.batch import JobResult
from .page import render_batch_page
from .results import BatchResult
from .text import format_batch_markdown

FORMAT_VERSION = 1
BATCH_FILE, RESULTS_FILE, SUMMARY_FILE = "batch.json", "results.parquet", "summary.md"

_STRING_COLUMNS = (
    "name",
    "status",
    "model",
    "chip",
    "schedule",
    "executor",
    "precision",
    "input_shape",
    "card",
)
_INTEGER_COLUMNS = (
    "memory_bytes", "peak_live_bytes", "weight_bytes", "streams", "events", "contexts", "nodes", "tasks",
    "aicpu_ops", "errors", "warnings",
)  # fmt: skip
_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in _STRING_COLUMNS),
        ("latency_us", pa.float64()),
        *((name, pa.int64()) for name in _INTEGER_COLUMNS),
        *((name, pa.string()) for name in ("first_error", "run_folder")),
        *((name, pa.float64()) for name in ("throughput_per_s", "h2d_us", "d2h_us")),
        *((name, pa.float64()) for name in ("ttft_ms", "tpot_ms", "e2e_ms", "output_tokens_per_s")),
    ]
)


def _encode_record(fields: dict[str, Any]) -> str:
    return json.dumps({"npuflow_batch": FORMAT_VERSION, **fields})


def _build_table(result: BatchResult) -> pa.Table:
    rows = [
        job.to_dict()
        | {
            "aicpu_ops": len(job.run.aicpu_ops) if job.run else None,
            "errors": len(job.errors),
            "warnings": sum(finding.severity == "warning" for finding in job.findings),
            "first_error": job.errors[0].message if job.errors else None,
            "run_folder": job.output_directory and os.path.relpath(job.output_directory, result.batch_folder),
        }
        for job in result.jobs
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)


def _read_record(directory: Path) -> dict[str, Any]:
    try:
        record = json.loads((directory / BATCH_FILE).read_bytes())
        if record["npuflow_batch"] > FORMAT_VERSION:
            raise InvalidInputError(
                ErrorCode.NEWER_FORMAT, f"A newer npuflow wrote {directory}. Upgrade npuflow."
            )
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"{directory} has no {BATCH_FILE} that `npuflow batch` wrote. Use another directory."
        raise InvalidInputError(ErrorCode.NOT_A_BATCH, message) from error
    return record


def _is_finished(directory: Path) -> bool:
    return "jobs" in _read_record(directory)


def _create_conflict_error(directory: Path) -> InvalidInputError:
    message = f"--output {directory} contains a finished batch with different results."
    return InvalidInputError(
        ErrorCode.OUTPUT_NOT_EMPTY, f"{message} Use another directory, or pass --overwrite."
    )


def begin_batch(batch: Batch, stem: str, job_names: list[str]) -> Path:
    """Return the batch directory, marked as such so that a killed batch can be resumed in it."""
    directory = (
        batch.output or create_timestamped_directory(stem, batch.history or DEFAULT_PARENT)
    ).resolve()
    if not (directory / BATCH_FILE).is_file():
        if directory.exists() and any(path.suffix != ".partial" for path in directory.iterdir()):
            message = f"--output {directory} already contains other files. Name a new or empty directory."
            raise InvalidInputError(ErrorCode.OUTPUT_NOT_EMPTY, message)
        with write_user_files(directory, overwrite=False) as transaction:
            (transaction.staging_directory / BATCH_FILE).write_text(_encode_record({}), "utf-8")
        return directory
    is_protected = _is_finished(directory) and not batch.overwrite
    if is_protected and [job.name for job in open_batch(directory).jobs] != job_names:
        raise _create_conflict_error(directory)
    return directory


def finish_batch(result: BatchResult, overwrite: bool) -> None:
    """Write the batch's files. Repeating a finished batch with equal results writes nothing."""
    directory, table = Path(result.batch_folder), _build_table(result)
    if _is_finished(directory) and not overwrite:
        stored = open_batch(directory)
        is_equal = (stored.findings, stored.baseline) == (result.findings, result.baseline)
        if not is_equal or _build_table(stored) != table:
            raise _create_conflict_error(directory)
        return
    with write_user_files(directory, overwrite, last_name=BATCH_FILE) as transaction:
        transaction.disposable_files = {BATCH_FILE}
        pq.write_table(table, transaction.staging_directory / RESULTS_FILE)
        (transaction.staging_directory / SUMMARY_FILE).write_text(format_batch_markdown(result), "utf-8")
        (transaction.staging_directory / REPORT).write_bytes(render_batch_page(result))
        (transaction.staging_directory / BATCH_FILE).write_text(_encode_record(result.to_dict()), "utf-8")


def open_batch(directory: Path) -> BatchResult:
    record = _read_record(directory)
    if "jobs" not in record:
        raise InvalidInputError(
            ErrorCode.NOT_A_BATCH,
            f"The batch in {directory} did not finish. Run it again with --output {directory}.",
        )
    try:
        original_directory, directory = Path(record["batch_folder"]), directory.resolve()
        for job in record["jobs"]:
            fields, key = (job["analysis"], "output_directory") if "analysis" in job else (job, "run_folder")
            if key in fields and Path(fields[key]).is_relative_to(original_directory):
                fields[key] = str(directory / Path(fields[key]).relative_to(original_directory))
        return BatchResult.model_validate(record | {"batch_folder": str(directory)})
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInputError(
            ErrorCode.NOT_A_BATCH, f"{directory / BATCH_FILE} is damaged ({error}). Restore it."
        ) from error


def _iterate_history(history: Path, stem: str) -> Iterator[BatchResult]:
    """Yield the finished batches of one jobs file, newest first."""
    pattern = re.compile(rf"{re.escape(make_file_stem(stem))}-(\d{{8}})-(\d{{6}})-?(\d*)")
    matches = filter(None, (pattern.fullmatch(path.name) for path in history.glob("*")))
    for match in sorted(matches, key=lambda match: [int(part or 0) for part in match.groups()], reverse=True):
        if (history / match[0] / BATCH_FILE).is_file() and _is_finished(history / match[0]):
            yield open_batch(history / match[0])


def _rank_baseline(job: JobResult) -> tuple[bool, bool, bool]:
    return job.has_latency, job.output_directory is not None, not job.errors


def read_history_baseline(history: Path, stem: str, job_names: Collection[str]) -> BatchResult | None:
    """Return the latest batch, with each of `job_names` taken from the latest batch in which it succeeded."""
    batches = _iterate_history(history, stem)
    if (latest := next(batches, None)) is None:
        return None
    jobs = {job.name: job for job in latest.jobs}
    while any(name not in jobs or not all(_rank_baseline(jobs[name])) for name in job_names):
        if (earlier := next(batches, None)) is None:
            break
        for job in earlier.jobs:
            if job.name in job_names:
                jobs[job.name] = max(jobs.get(job.name, job), job, key=_rank_baseline)
    return latest.replace(jobs=list(jobs.values()))
