"""A stage request for another host, which needs only the shared store. The user's files are uploaded too."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ...data.chips.profiles import is_profile_path
from ...data.errors import InvalidInputError
from ...data.options.atc_flags import FILE_FLAGS
from ...data.options.job import Job
from ...data.options.llm import LlmJob
from ...data.storage.store import Artifact, Store, create_staging_directory, hash_file
from .code_digest import compute_worker_code_digest
from .request import StageRequest
from .sources import SourceFile
from .workers import check_same_code

_STAGE, _CONTENT = "file", "content"


def map_job_paths[Options: Job | LlmJob](job: Options, map_path: Callable[[Path], Path]) -> Options:
    """Return `job` with `map_path` applied to every path. It still records which flags were set."""
    changes: dict[str, object] = {name: map_path(value) for name, value in job if isinstance(value, Path)}
    if is_profile_path(job.soc_version):
        changes["soc_version"] = str(map_path(Path(job.soc_version)))
    if not isinstance(job, Job):
        return job.model_copy(update=changes)
    if job.rank_models:
        changes["rank_models"] = tuple(map(map_path, job.rank_models))
    if job.input:
        changes["input"] = ",".join(str(map_path(path)) for path in job.input_paths)
    if file_flags := FILE_FLAGS.intersection(job.unmodelled):
        mapped_paths = {flag: str(map_path(Path(job.unmodelled[flag]))) for flag in file_flags}
        changes["unmodelled"] = job.unmodelled | mapped_paths
    return job.model_copy(update=changes)


def _store_file(file: SourceFile, store: Store) -> Artifact:
    def copy_file(directory: Path) -> None:
        shutil.copyfile(file.path, directory / _CONTENT)
        file.check_unchanged()

    key = file.digest if file.is_whole else hash_file(Path(file.path))
    file.check_unchanged()
    return store.find_artifact(_STAGE, key) or store.publish_artifact(_STAGE, key, copy_file)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


@dataclass(frozen=True)
class RemoteRequest:
    request: StageRequest
    files: dict[str, Artifact]  # by absolute path on the sender's host
    code_digest: str

    @classmethod
    def upload_inputs(cls, request: StageRequest) -> RemoteRequest:
        files = {
            str(_normalize_path(Path(file.path))): _store_file(file, request.store)
            for file in request.sources
        }
        for artifact in (*request.inputs, *files.values()):
            request.store.upload_artifact(artifact)
        return cls(
            replace(request, job=map_job_paths(request.job, _normalize_path)),
            files,
            compute_worker_code_digest(),
        )

    def compute_artifact(self) -> Artifact:
        """Run on the worker: recreate the user's files in its local store, compute, and upload the result."""
        check_same_code(self.code_digest)
        request, store = self.request, Store(remote=self.request.store.remote)
        with store.acquire_lease(), create_staging_directory(store.root / _STAGE) as mirror:

            def to_mirror_path(path: Path) -> Path:
                return mirror.joinpath(*path.parts[1:])

            for artifact in request.inputs:
                store.fetch_artifact(artifact)
            for name, artifact in self.files.items():
                to_mirror_path(Path(name)).parent.mkdir(parents=True, exist_ok=True)
                to_mirror_path(Path(name)).hardlink_to(store.fetch_artifact(artifact) / _CONTENT)
            local_request = replace(
                request, job=map_job_paths(request.job, to_mirror_path), store=store, sources=()
            )
            try:
                artifact = local_request.compute_artifact()
            except InvalidInputError as error:
                raise InvalidInputError(error.code, error.message.replace(str(mirror), "")) from None
            store.upload_artifact(artifact)
            return artifact
