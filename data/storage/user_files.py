"""The one function that writes to a path that the user specified."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ErrorCode, InvalidInputError
from .store import create_staging_directory, hash_file

JOURNAL = ".replacing.json"
"""Lists a directory's files while they are replaced, so that a killed command can be repeated."""


class OutputTransaction:
    """Collects files in `staging_directory`, under their paths relative to the output directory."""

    def __init__(self, staging_directory: Path) -> None:
        self.staging_directory = staging_directory
        # Existing files that the caller has shown to be disposable. Those that are not staged are removed.
        self.disposable_files: Collection[str] = ()


def _find_changed_files(
    staging_directory: Path, directory: Path, replaceable: Collection[str], flag: str
) -> list[str]:
    changed_files = []
    for path in sorted(filter(Path.is_file, staging_directory.rglob("*"))):
        name = path.relative_to(staging_directory).as_posix()
        target = directory / name
        if target.is_file() and hash_file(target) == hash_file(path):
            continue
        if target.is_dir():
            raise InvalidInputError(
                ErrorCode.OUTPUT_EXISTS, f"{target} is a directory. Move it, or use another {flag}."
            )
        if os.path.lexists(target) and name not in replaceable:
            message = f"{target} exists and has different content. Use another {flag}, or pass --overwrite."
            raise InvalidInputError(ErrorCode.OUTPUT_EXISTS, message)
        changed_files.append(name)
    return changed_files


def _remove_file(directory: Path, name: str) -> None:
    (directory / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()


@contextmanager
def write_user_files(
    directory: Path,
    overwrite: bool,
    manifest_name: str | None = None,
    last_name: str | None = None,
    flag: str = "--output",
    is_reserved: bool = False,
) -> Iterator[OutputTransaction]:
    """Move the files that the block stages into `directory`, each by an atomic rename.

    Nothing is written if the block raises, or if a file would replace different content without `overwrite`.
    With `manifest_name` the files form a unit that is valid only while that file exists: it is removed
    first and installed last. `last_name` is only installed last. `directory` itself stays, as it may be a
    mount point or a working directory. An error names `flag` as the source of the path. `is_reserved`
    means that the caller has just created `directory` for these files, so that none can conflict.
    """
    with create_staging_directory(directory if manifest_name else directory / "output") as staging_directory:
        yield (transaction := OutputTransaction(staging_directory))
        if not directory.exists():
            staging_directory.rename(directory)
            return
        if is_reserved:
            for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == manifest_name):
                path.rename(directory / path.name)
            return
        staged = {path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*")}
        disposable = set(transaction.disposable_files)
        changed = _find_changed_files(staging_directory, directory, staged if overwrite else disposable, flag)
        obsolete = disposable - staged
        if manifest_name and (changed or obsolete):
            (staging_directory / JOURNAL).write_text(json.dumps(sorted(disposable | staged)), "utf-8")
            shutil.move(staging_directory / JOURNAL, directory / JOURNAL)
            (directory / manifest_name).unlink(missing_ok=True)
            changed = [*(name for name in changed if name != manifest_name), manifest_name]
        for name in obsolete:
            _remove_file(directory, name)
        for name in sorted(changed, key=lambda name: name == last_name):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staging_directory / name, directory / name)
        if manifest_name:
            (directory / JOURNAL).unlink(missing_ok=True)
