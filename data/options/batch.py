"""The options of `batch` and `diff`. They are the flags, and the parameters of the batch flow."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Budgets(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_latency_increase: float = Field(default=5, ge=0, description="In percent of the baseline.")
    max_memory_increase: float = Field(
        default=5, ge=0, description="In percent, for the arena and for the weights."
    )
    max_stream_increase: int = Field(default=0, ge=0, description="The number of additional streams allowed.")
    max_event_increase: int = Field(default=0, ge=0, description="The number of additional events allowed.")
    max_new_aicpu_ops: int = Field(
        default=0, ge=0, description="The number of ops that may move to the AI CPU."
    )


class WorkerOptions(BaseModel):
    """Where the jobs of a batch or the candidates of a search are computed."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    workers: int | None = Field(
        default=None, ge=1, description="Local processes. Default: one per core, up to 8."
    )
    dask: str | None = Field(
        default=None, description="Compute on the Dask cluster with this scheduler address."
    )
    store: str | None = Field(
        default=None, description="Share results through this directory or URI, such as s3://b/p."
    )

    @model_validator(mode="after")
    def _check_single_pool(self) -> Self:
        if self.workers and self.dask:
            raise ValueError("--workers and --dask are mutually exclusive; remove one")
        return self


class Batch(WorkerOptions, Budgets):
    output: Path | None = Field(
        default=None, description="The batch directory. Default: a new one in ./npuflow-runs."
    )
    overwrite: bool = Field(
        default=False, description="Replace results that differ from those already in --output."
    )
    history: Path | None = Field(
        default=None, description="Add the batch to this directory, and compare with the latest one."
    )
    baseline: Path | None = Field(default=None, description="A batch directory to compare with.")

    @model_validator(mode="after")
    def _check_exclusive_flags(self) -> Batch:
        if self.output and self.history:
            raise ValueError("--output and --history are mutually exclusive; remove one")
        return self
