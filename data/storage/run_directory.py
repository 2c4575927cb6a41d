"""A run directory: a job's tables and results, stored for the user. It is self-contained."""

import json
import shutil
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..chips.profiles import Chip
from ..errors import ErrorCode, InvalidInputError
from ..options.job import Job
from ..results import RunResult
from .containment import check_symlinks_contained, is_relative_subpath
from .names import make_file_stem
from .store import hash_directory
from .user_files import JOURNAL, write_user_files

FORMAT_VERSION = 1
MANIFEST = "run.json"
REPORT = "report.html"
SUMMARY = "summary.json"
KEEP_DTYPE_FILE = "keep_dtype.cfg"
TABLES = "tables"
GEARS = "gears"  # contains a run directory for each gear except the one that was run
RANKS = "ranks"  # contains the files of each rank of a cluster except rank 0
PROFILE_DIRECTORY = "PROF_000001_19700101000000000_npuflow/mindstudio_profiler_output"
"""The path that the vendor's analysis tools expect. Its timestamp is constant."""
DEFAULT_PARENT = Path("npuflow-runs")
PLAN_VIEW = "plan_view.txt"
"""A file of the report stage. It is embedded in the report, and not copied to the run directory."""


class Manifest(BaseModel):
    npuflow_run: int = FORMAT_VERSION
    job: Job
    chip: Chip
    files: dict[str, str]  # the digest of each file when it was written
    # For each table that was edited before the simulation: the digest of the compiler's version, or "".
    compiled_digests: dict[str, str] = {}


def get_relative_path(name: str) -> str:
    """Return the path, relative to the run directory, of the stage output file `name`."""
    return f"{TABLES}/{name}" if name.endswith((".parquet", ".arrow")) else name


def get_rank_prefix(rank: int) -> str:
    return f"{RANKS}/{rank}/" if rank else ""


def group_rank_files(directory: Path, names: Iterable[str], rank_count: int) -> list[dict[str, Path]]:
    """Return the `cluster` stage's files in `directory`, by rank and by path within that rank's directory."""
    groups = [{} for _ in range(rank_count)]
    for name in names:
        rank, own_name = name.split("/", 2)[1:] if name.startswith(f"{RANKS}/") else (0, name)
        groups[int(rank)][get_relative_path(own_name)] = directory / name
    return groups


def _create_corrupt_file_error(path: Path, cause: Exception) -> InvalidInputError:
    return InvalidInputError(ErrorCode.NOT_A_RUN, f"{path} is damaged ({cause}). Restore it, or run again.")


def _clear_output_options(job: Job) -> Job:
    """Only the user chooses where a new run is written, never a stored job."""
    return job.model_copy(update={"output": None, "overwrite": False})


def open_run(directory: Path) -> Manifest:
    path = directory / MANIFEST
    if not path.is_file():
        if directory.is_dir():
            problem = f"has no {MANIFEST}"
        else:
            problem = "is not a directory" if directory.exists() else "does not exist"
        raise InvalidInputError(
            ErrorCode.NOT_A_RUN, f"{directory} {problem}. Specify a directory that `npuflow run` wrote."
        )
    check_symlinks_contained(directory)
    try:
        content: Any = json.loads(path.read_bytes())
        if (format_version := content["npuflow_run"]) > FORMAT_VERSION:
            message = (
                f"{directory} has format {format_version}, and this npuflow reads up to {FORMAT_VERSION}."
            )
            raise InvalidInputError(ErrorCode.NEWER_FORMAT, f"{message} Upgrade npuflow.")
        manifest = Manifest.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise _create_corrupt_file_error(path, error) from error
    manifest.job = _clear_output_options(manifest.job)
    return manifest


def list_changed_files(directory: Path, manifest: Manifest) -> list[str]:
    """Return the files that were edited or added since the run."""
    digests = hash_directory(directory).items()
    return [name for name, digest in digests if name != MANIFEST and manifest.files.get(name) != digest]


def _reject_foreign_files(directory: Path, present_files: Iterable[str], own_files: Iterable[str]) -> None:
    if foreign_files := set(present_files) - {*own_files, MANIFEST, JOURNAL}:
        message = f"--output {directory} contains {min(foreign_files)}, which npuflow did not write."
        raise InvalidInputError(
            ErrorCode.OUTPUT_NOT_EMPTY, f"{message} Move it, or specify another directory."
        )


def check_output_directory(
    directory: Path, overwrite: bool, digests: Mapping[str, str] | None = None
) -> set[str]:
    """Return the files in `directory` that a new run may replace, or raise if any content would be lost.

    `digests` describes the new run's files, once they are known.
    """
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return set()
    if (directory / JOURNAL).is_file():
        present_files = hash_directory(directory).keys() - {JOURNAL}
        _reject_foreign_files(directory, present_files, json.loads((directory / JOURNAL).read_bytes()))
        return present_files
    if not (directory / MANIFEST).is_file():
        raise InvalidInputError(
            ErrorCode.OUTPUT_NOT_EMPTY,
            f"--output {directory} already contains other files. Specify a new or empty directory.",
        )
    manifest = open_run(directory)
    changed = list_changed_files(directory, manifest)
    _reject_foreign_files(directory, changed, manifest.files)
    if not overwrite and (changed or digests not in (None, manifest.files)):
        message = f"--output {directory} contains another run, or an edited one."
        raise InvalidInputError(
            ErrorCode.OUTPUT_NOT_EMPTY, f"{message} Specify another directory, or pass --overwrite."
        )
    # The manifest may come from someone else, so only names that exist inside the directory count.
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def create_timestamped_directory(stem: str, parent: Path = DEFAULT_PARENT) -> Path:
    name = f"{make_file_stem(stem)}-{datetime.now():%Y%m%d-%H%M%S}"
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        directory = parent / (name if number == 1 else f"{name}-{number}")
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        return directory
    raise AssertionError


def format_summary(result: RunResult) -> str:
    return json.dumps(result.to_dict(), indent=1)


def locate_result(result: RunResult, directory: Path) -> RunResult:
    """Return `result` with the paths that it has as the run in `directory`."""
    outputs = [output.replace(path=str(directory / output.path)) for output in result.outputs]
    return result.replace(outputs=outputs, run_folder=str(directory))


def read_summary(path: Path) -> RunResult:
    try:
        result = RunResult.model_validate(json.loads(path.read_bytes()))
        for entry in (*result.outputs, *(result.gears or ()), *result.ranks):
            if not is_relative_subpath(entry.path):
                raise ValueError(f"the path {entry.path!r} is outside the run directory")
        return result
    except ValueError as error:
        raise _create_corrupt_file_error(path, error) from error


def omit_plan_views(files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if name.rpartition("/")[2] != PLAN_VIEW}


def write_run(
    job: Job,
    chip: Chip,
    files: Mapping[str, Path],
    result: RunResult,
    page: bytes,
    stem: str,
    compiled_digests: Mapping[str, str] | None = None,
) -> RunResult:
    """Write `files`, keyed by relative path, and `result` as a run directory, and return the located result.

    summary.json is rendered here, so `result` must already contain every finding. `page` is the report.
    """
    directory = (job.output or create_timestamped_directory(stem)).resolve()
    with write_user_files(
        directory, overwrite=False, manifest_name=MANIFEST, is_reserved=not job.output
    ) as transaction:
        staging_directory = transaction.staging_directory
        files = omit_plan_views(files)
        for parent in {name.rpartition("/")[0] for name in files}:
            (staging_directory / parent).mkdir(parents=True, exist_ok=True)
        for name, path in files.items():
            shutil.copyfile(path, f"{staging_directory}/{name}")
        (staging_directory / SUMMARY).write_text(format_summary(result), "utf-8")
        (staging_directory / REPORT).write_bytes(page)
        manifest = Manifest(
            job=_clear_output_options(job),
            chip=chip,
            files=hash_directory(staging_directory),
            compiled_digests=dict(compiled_digests or {}),
        )
        (staging_directory / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
        transaction.disposable_files = check_output_directory(directory, job.overwrite, manifest.files)
    return locate_result(result, directory)
