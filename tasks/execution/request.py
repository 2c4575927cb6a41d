"""One stage of one job, as a value that can be computed in this process or sent to a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...data.chips.profiles import Chip
from ...data.options.job import Job
from ...data.process.gc_control import disable_gc
from ...data.storage.store import Artifact, Store
from ..pipeline import ALL_FIELDS, NEEDS_ALL_WEIGHTS, OPTION_FILES, Stage
from .sources import SourceFile

if TYPE_CHECKING:
    from ...data.tables.base import ParsedRows, Tables

_PATH_FIELDS = {
    "model": "model_path",
    "inputs": "input_paths",
    **{flag: flag for flag in OPTION_FILES},
}


def _restrict_fields(options: Job | Chip, fields: tuple[str, ...]) -> Any:
    """Return only `fields` of `options`, so that a stage cannot depend on a field outside its cache key."""
    if fields == ALL_FIELDS:
        return options
    return SimpleNamespace({name: getattr(options, name) for name in fields})


class ProcessCache:
    """What the stages of one job share if they run in the same process."""

    def __init__(self) -> None:
        self.rows: ParsedRows = {}
        self.objects: dict[tuple[Path, ...], dict[type, Any]] = {}  # by the input directories of a stage


@dataclass(frozen=True)
class StageRequest:
    stage: Stage
    job: Job
    chip: Chip
    store: Store
    inputs: tuple[Artifact, ...]
    sources: tuple[SourceFile, ...]
    key: str
    cache: ProcessCache = field(default_factory=ProcessCache, compare=False, repr=False)
    first_ranks: tuple[int, ...] = ()  # see `StageContext`

    @property
    def label(self) -> str:
        """The name of its task run in the Prefect UI."""
        return self.stage.name

    @property
    def directory(self) -> Path:
        return self.store.get_directory(self.stage.name, self.key)

    def find_cached_artifact(self) -> Artifact | None:
        return self.store.find_artifact(self.stage.name, self.key)

    def compute_artifact(self) -> Artifact:
        return self.store.publish_artifact(self.stage.name, self.key, self._write_outputs)

    def _open_rank_tables(self) -> tuple[Tables, ...]:
        """Split `inputs` into ranks, each of which starts with the artifact of `ingest`."""
        from ...data.tables.base import Tables

        ranks: list[list[Artifact]] = []
        for artifact in self.inputs:
            if artifact.stage == "ingest":
                ranks.append([])
            ranks[-1].append(artifact)
        keys = [tuple(artifact.digest for artifact in artifacts) for artifacts in ranks]
        tables = {
            key: Tables([self.store.get_directory(artifact.stage, artifact.key) for artifact in artifacts])
            for key, artifacts in zip(keys, ranks, strict=True)
        }
        return tuple(tables[key] for key in keys)

    def _write_outputs(self, directory: Path) -> None:
        from ...data.tables.base import Tables, TableWriter
        from ..stage import StageContext, UncoveredWeightError

        stage = self.stage
        path_fields = tuple(_PATH_FIELDS[kind] for kind in stage.sources if kind in _PATH_FIELDS)
        job = _restrict_fields(self.job, stage.job_fields + path_fields)
        chip = _restrict_fields(self.chip, stage.chip_fields)
        input_directories = [self.store.get_directory(entry.stage, entry.key) for entry in self.inputs]
        tables, writer = Tables(input_directories, self.cache.rows), TableWriter(directory)
        objects = self.cache.objects.setdefault(tables.directories, {})
        rank_tables = self._open_rank_tables() if stage.name == "cluster" else ()
        context = StageContext(
            job, chip, tables, writer, "weights" in stage.sources, rank_tables, objects, self.first_ranks
        )
        with disable_gc():
            module = import_module(f"..{stage.module}", __package__)
            try:
                module.run(context)
            except UncoveredWeightError:
                for path in directory.iterdir():
                    path.unlink()
                (directory / NEEDS_ALL_WEIGHTS).touch()
        if undeclared := {path.stem for path in directory.glob("*.parquet")}.difference(stage.outputs):
            raise AssertionError(f"Stage {stage.name} wrote the undeclared tables {sorted(undeclared)}.")
        for file in self.sources:
            file.check_unchanged()
        for artifact in self.inputs:
            self.store.check_unchanged(artifact)
        # The rows are shared only after the checks above show that their files were intact.
        self.cache.rows |= tables.parsed
        self.cache.rows |= {self.directory / name: rows for name, rows in writer.shared_rows.items()}


StageComputer = Callable[[StageRequest], Artifact]
"""Computes a stage, in this process or on a worker, and publishes the artifact in the request's store."""

StageRunner = Callable[[StageRequest], tuple[Artifact, bool]]
"""Returns a stage's artifact, and whether it came from the cache."""

type GroupRunner[Outcome] = Callable[[str, Callable[[StageRunner], Outcome]], Outcome]
"""Takes a label and a function that runs several stages, and calls the function as one unit of work."""


def run_stage(
    request: StageRequest, compute: StageComputer = StageRequest.compute_artifact
) -> tuple[Artifact, bool]:
    """The `StageRunner` that does not use Prefect."""
    cached_artifact = request.find_cached_artifact()
    return cached_artifact or compute(request), cached_artifact is not None
