"""The user's files that stages read: their digests for cache keys, and detection of concurrent changes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import xxhash

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.input_files import list_input_files
from ...data.options.job import Job
from ...data.options.model_directory import is_model_config
from ...data.storage.containment import resolve_weight_file
from ...data.storage.safetensors import find_index_file, list_checkpoint_files, read_header_size
from ...data.storage.store import hash_file
from ..pipeline import OPTION_FILES, WEIGHT_FILE_LIST, SourceKind, WeightFile


class SourceFile(NamedTuple):
    path: str
    digest: str
    stamp: tuple[int, ...]  # inode, size and change times
    is_whole: bool = True  # otherwise `digest` covers only some byte ranges

    def check_unchanged(self) -> None:
        if not Path(self.path).is_file() or _read_stamp(Path(self.path)) != tuple(self.stamp):
            raise InvalidInputError(
                ErrorCode.FILE_CHANGED, f"{self.path} changed while it was being read. Run again."
            )


_SHARED_DIGESTS: ContextVar[dict[object, str]] = ContextVar("shared_digests")


@contextmanager
def share_digests() -> Iterator[None]:
    """Within the block, hash each file once for all gears, ranks or candidates, unless its stamp changes.

    No digest outlives the block, because a write through a memory map need not change the stamp.
    """
    with _SHARED_DIGESTS.set(_SHARED_DIGESTS.get({})):
        yield


def _read_stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_ranges(path: Path, ranges: list[tuple[int, int]]) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        for offset, size in ranges:
            file.seek(offset)
            digest.update(file.read(size))
    return digest.hexdigest()


def digest_source_file(
    path: Path, description: str, ranges: list[tuple[int, int]] | None = None
) -> SourceFile:
    """Digest the whole file, or only the `ranges`, each given as offset and size."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InvalidInputError(ErrorCode.MISSING_FILE, f"{description} {path} {problem}. Check the path.")
    try:
        stamp, digests = _read_stamp(path), _SHARED_DIGESTS.get({})
        if (key := (path, stamp, repr(ranges))) not in digests:
            digests[key] = hash_file(path) if ranges is None else _hash_ranges(path, ranges)
        return SourceFile(str(path), digests[key], stamp, is_whole=ranges is None)
    except PermissionError as error:
        raise InvalidInputError(
            ErrorCode.UNREADABLE_FILE, f"{description} {path} cannot be read. Check its permissions."
        ) from error


def digest_input_files(paths: Iterable[Path]) -> list[SourceFile]:
    """Return the files that --input names. Each of `paths` is a file or a directory of samples."""
    return [digest_source_file(file, "The --input file") for path in paths for file in list_input_files(path)]


def _digest_checkpoint(job: Job) -> list[SourceFile]:
    """Return the index and the headers of a Hugging Face model's weights. Only numerics read them."""
    path, sources = job.model_path, []
    if not (job.input or job.pure_data_type) or not is_model_config(path):
        return sources
    for name in list_checkpoint_files(path):
        header_range = (0, read_header_size(path.parent / name))
        sources.append(digest_source_file(path.parent / name, "The weight file", [header_range]))
    if index_path := find_index_file(path):
        sources.append(digest_source_file(index_path, "The index of the weight files"))
    return sources


def digest_job_files(job: Job) -> dict[SourceKind, list[SourceFile]]:
    """Return the files that `job` names. The weight files are known only after `ingest`."""
    if job.model_path.is_dir():
        raise InvalidInputError(
            ErrorCode.MISSING_FILE,
            f"The model {job.model} is not a file, and not a Hugging Face directory: it has no config.json. "
            "Check the path.",
        )
    files: dict[SourceKind, list[SourceFile]] = {
        "model": [digest_source_file(job.model_path, "The model")],
        "checkpoint": _digest_checkpoint(job),
        "inputs": digest_input_files(job.input_paths),
    }
    for flag in OPTION_FILES:
        path = getattr(job, flag)
        files[flag] = [digest_source_file(path, f"--{flag}")] if path else []
    return files


def digest_weight_files(model: Path, ingest_directory: Path, small_only: bool) -> list[SourceFile]:
    """Return the external weight files of `model`. Each must exist in its directory and be long enough."""
    sources = []
    for name, fields in json.loads((ingest_directory / WEIGHT_FILE_LIST).read_bytes()).items():
        required_size, small_ranges = WeightFile(*fields)
        resolve_weight_file(model, name)
        # A remote worker recreates the file under the name that the model uses, not the symlink's target.
        path = model.parent / name
        if not path.is_file():
            message = (
                f"The model stores its weights in {path}, which is missing. Put that file beside the model."
            )
            raise InvalidInputError(ErrorCode.MISSING_WEIGHTS, message)
        if (size := path.stat().st_size) < required_size:
            message = f"{path} has {size:,} bytes, but the model needs {required_size:,}."
            raise InvalidInputError(ErrorCode.SHORT_WEIGHTS, f"{message} Download or export it again.")
        sources.append(digest_source_file(path, "The weight file", small_ranges if small_only else None))
    return sources
