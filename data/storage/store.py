"""The artifact store: one directory per stage result, published atomically and verified before each use."""

# The paths of single files are strings: with pathlib, they take a quarter of the time of a small run.
# ruff: noqa: PTH113, PTH123, PTH202

import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

import xxhash

from .home import get_home_directory

if TYPE_CHECKING:
    from .remote_store import RemoteStore

MANIFEST = "manifest.json"
LEASES = "running"
# A key with this prefix is never requested twice. Its result is stored in the subdirectory of that name.
UNCACHED = "uncached"
_INSTALL_ATTEMPTS = 5
_MAX_REHASHED_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 20


def compute_digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def hash_file(path: Path | str) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the digest of each file, keyed by its path relative to `directory`."""
    root = os.fspath(directory)
    paths = sorted(f"{parent}{os.sep}{name}" for parent, _, names in os.walk(root) for name in names)
    return {
        path[len(root) + 1 :].replace(os.sep, "/"): hash_file(path) for path in paths if os.path.isfile(path)
    }


def create_uncached_key() -> str:
    return f"{UNCACHED}_{uuid4().hex}"


@cache
def get_host_id() -> str:
    """Identify the scope in which this process's PID is valid. Hosts and containers may share a hostname."""
    scope = []
    with suppress(OSError):
        scope += Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()
    return compute_digest(platform.node(), scope)


def make_staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{uuid4().hex[:12]}.partial")


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield an empty directory that can be renamed to `target`. It is removed if it is not renamed."""
    staging_directory = make_staging_path(target)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


class ArtifactLostError(OSError):
    """An artifact was deleted or changed while it was needed. Running again recreates it."""


class Artifact(NamedTuple):
    """A reference to a stage's result."""

    stage: str
    key: str  # the digest of all its inputs
    digest: str  # the digest of its content
    files: dict[str, str]


def _read_verified_digests(directory: Path) -> dict[str, str] | None:
    """Return the digests of an artifact's files, or None if they differ from its manifest."""
    try:
        # Record the time of last use, which protects the artifact from eviction.
        os.utime(directory / MANIFEST)
        manifest_digests, digests = json.loads((directory / MANIFEST).read_bytes()), hash_directory(directory)
    except OSError, ValueError:
        return None
    digests.pop(MANIFEST, None)
    return digests if manifest_digests == digests else None


class Store:
    """Artifacts are read from `root`. With a `remote` remote store, they are also uploaded and downloaded."""

    def __init__(self, root: Path | None = None, remote: str | None = None) -> None:
        self.root = root or get_home_directory() / "cache"
        self.remote = remote or os.environ.get("NPUFLOW_STORE")

    def get_directory(self, stage: str, key: str) -> Path:
        return (self.root / UNCACHED if key.startswith(UNCACHED) else self.root) / f"{stage}-{key}"

    @contextmanager
    def acquire_lease(self) -> Iterator[None]:
        """Protect every artifact that the block finds or publishes from eviction, until the block ends.

        Uncached results that no other lease protects are then deleted.
        """
        try:
            with self._create_lease_file():
                yield
        finally:
            with suppress(OSError):
                if any((self.root / UNCACHED).iterdir()):
                    from .eviction import remove_uncached_results

                    remove_uncached_results(self)

    @contextmanager
    def _create_lease_file(self) -> Iterator[None]:
        lease = self.root / LEASES / f"{uuid4().hex}@{os.getpid()}@{get_host_id()}"
        lease.parent.mkdir(parents=True, exist_ok=True)
        lease.touch()
        try:
            yield
        finally:
            lease.unlink(missing_ok=True)

    def find_artifact(self, stage: str, key: str) -> Artifact | None:
        """Return the artifact, or None if it does not exist or a file is missing, added or corrupt."""
        if key.startswith(UNCACHED):
            return None
        directory = self.get_directory(stage, key)
        files = _read_verified_digests(directory)
        if files is None and self.remote:
            files = self._download_directory(directory)
        return None if files is None else Artifact(stage, key, compute_digest(files), files)

    def publish_artifact(self, stage: str, key: str, write_files: Callable[[Path], None]) -> Artifact:
        directory = self.get_directory(stage, key)
        with self._create_lease_file(), create_staging_directory(directory) as staging_directory:
            write_files(staging_directory)
            files = hash_directory(staging_directory)
            (staging_directory / MANIFEST).write_text(json.dumps(files), "utf-8")
            files = self._install_directory(staging_directory, directory, files)
            if self.remote and not key.startswith(UNCACHED):
                self._get_remote_store().try_upload_directory(directory)
        return Artifact(stage, key, compute_digest(files), files)

    def check_unchanged(self, artifact: Artifact) -> None:
        """Raise if `artifact` was changed or deleted, so that no result derived from it is cached."""
        directory = self.get_directory(artifact.stage, artifact.key)
        for name, digest in artifact.files.items():
            path = f"{directory}{os.sep}{name}"
            # Large files were hashed when they were found. Hashing them after every stage is too slow.
            if not os.path.isfile(path) or (
                os.path.getsize(path) < _MAX_REHASHED_BYTES and hash_file(path) != digest
            ):
                raise ArtifactLostError(f"{path} changed while it was in use. Run again")

    def upload_artifact(self, artifact: Artifact) -> None:
        """Upload `artifact` to the remote store, unless it is there. Raise OSError if the upload fails."""
        directory = self.get_directory(artifact.stage, artifact.key)
        if not self._get_remote_store().has_object(directory.name):
            self._get_remote_store().upload_directory(directory)

    def fetch_artifact(self, artifact: Artifact) -> Path:
        """Return the local directory of `artifact`. Download it if the local content differs."""
        directory = self.get_directory(artifact.stage, artifact.key)
        if (
            _read_verified_digests(directory) != artifact.files
            and self._download_directory(directory, artifact.files) != artifact.files
        ):
            raise ArtifactLostError(
                f"{directory.name} is missing or damaged in the store {self.remote}. "
                "Specify a --store that every machine can read and write."
            )
        return directory

    def _get_remote_store(self) -> RemoteStore:
        from .remote_store import open_remote_store

        assert self.remote
        return open_remote_store(self.remote)

    def _download_directory(
        self, directory: Path, expected_digests: dict[str, str] | None = None
    ) -> dict[str, str] | None:
        with self._create_lease_file(), create_staging_directory(directory) as staging_directory:
            if not self._get_remote_store().download_object(directory.name, staging_directory):
                return None
            files = _read_verified_digests(staging_directory)
            if files is None or expected_digests not in (None, files):
                self._get_remote_store().delete_object(directory.name)
                return None
            return self._install_directory(
                staging_directory, directory, files, require_same_content=expected_digests is not None
            )

    @staticmethod
    def _install_directory(
        staging_directory: Path, directory: Path, files: dict[str, str], require_same_content: bool = False
    ) -> dict[str, str]:
        for attempts_left in reversed(range(_INSTALL_ATTEMPTS)):
            try:
                staging_directory.rename(directory)
                break
            except OSError:
                # Another run published the artifact first, or a corrupt artifact has this path.
                existing_digests = _read_verified_digests(directory)
                if existing_digests is not None and (existing_digests == files or not require_same_content):
                    return existing_digests
                if not attempts_left:
                    raise
                with create_staging_directory(directory) as trash_directory, suppress(FileNotFoundError):
                    directory.rename(trash_directory / "damaged")
        return files
