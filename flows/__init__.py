"""The entry points: the Prefect flows, the command line and the ONNX backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..data.options.batch import Batch, WorkerOptions
    from ..data.options.job import Job
    from ..data.options.llm import LlmJob
    from ..data.options.tune import TuneJob
    from ..tasks.analysis.batch.command import run_batch
    from ..tasks.analysis.serving.command import run_llm
    from ..tasks.analysis.tune.command import run_tune
    from ..tasks.execution.jobs import run_job
    from .batch.flow import batch_flow
    from .calibration import calibrate_flow
    from .run import run_flow
    from .serving.flow import llm_flow
    from .tune.flow import tune_flow

__all__ = [
    "Batch",
    "Job",
    "LlmJob",
    "TuneJob",
    "WorkerOptions",
    "batch_flow",
    "calibrate_flow",
    "llm_flow",
    "run_batch",
    "run_flow",
    "run_job",
    "run_llm",
    "run_tune",
    "tune_flow",
]
# Imported on first use, so that the command line starts without Prefect.
_MODULES = {
    "Batch": "..data.options.batch",
    "batch_flow": ".batch.flow",
    "run_batch": "..tasks.analysis.batch.command",
    "calibrate_flow": ".calibration",
    "Job": "..data.options.job",
    "LlmJob": "..data.options.llm",
    "llm_flow": ".serving.flow",
    "run_llm": "..tasks.analysis.serving.command",
    "TuneJob": "..data.options.tune",
    "tune_flow": ".tune.flow",
    "run_tune": "..tasks.analysis.tune.command",
    "WorkerOptions": "..data.options.batch",
    "run_flow": ".run",
    "run_job": "..tasks.execution.jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
