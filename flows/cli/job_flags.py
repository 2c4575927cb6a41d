"""The parameters that `run`, `check` and `accuracy` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job

if TYPE_CHECKING:
    from ...data.options.llm import LlmJob

DEFAULTS = Job()
Model = Annotated[Path | None, Parameter(name="MODEL")]
Flags = Annotated[Job, Parameter(name="*")]
Direct = Annotated[bool, Parameter(show=False)]
"""A hidden flag for commands that never use Prefect, so that they accept the same flags as `run`."""


def with_model[Options: Job | LlmJob](job: Options, model: Path | None) -> Options:
    if model and job.model:
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"Two models are given: {model} and --model {job.model}. Remove one."
        )
    return job.model_copy(update={"model": model or job.model})
