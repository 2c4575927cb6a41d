"""`npuflow run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from ...data.options.job import Job
from ...data.options.shapes import parse_gears
from ...data.results import RunResult
from ...data.storage.store import Store
from ...tasks.execution.jobs import execute_job, list_stage_runs, resolve_job
from ...tasks.execution.runner import StageCallback
from ...tasks.pipeline import is_cluster_job, list_stage_names
from .app import Json
from .flow_call import call_flow, prefetch_flow_stages
from .formatting import print_summary, render_result
from .job_flags import DEFAULTS, Flags, Model, with_model
from .progress import show_progress


@contextmanager
def _show_stages(job: Job) -> Iterator[StageCallback | None]:
    step_names, finished_counts = [*list_stage_names(job), "saving"], count(1)
    total_count = None if parse_gears(job) or is_cluster_job(job) else len(step_names)
    with show_progress(step_names[0], total_count) as update_bar:
        yield update_bar and (
            lambda result: update_bar(
                next(finished_counts), total_count, step_names[step_names.index(result.artifact.stage) + 1]
            )
        )


def _run_directly(job: Job) -> RunResult:
    with _show_stages(job) as on_stage:
        return execute_job(job, on_stage=on_stage)


def _call_run_flow(job: Job) -> RunResult:
    with prefetch_flow_stages(partial(list_stage_runs, job)), _show_stages(job) as on_stage:

        def start_flow() -> None:
            from ..run import ON_STAGE, run_flow

            with ON_STAGE.set(on_stage):
                run_flow(job)

        return call_flow(start_flow, RunResult)


def handle_command(
    model: Model = None, /, *, job: Flags = DEFAULTS, direct: bool = False, json: Json = False
) -> int:
    """Compile a model, verify the plan and simulate it.

    Parameters
    ----------
    model
        An ONNX model, a JSON graph file, a Hugging Face directory or a vendor file. Default: the bundled
        example, with its inputs.
    direct
        Run the same stages, with the same cache, without Prefect.
    """
    job = resolve_job(with_model(job, model), Store())
    return render_result(_run_directly(job) if direct else _call_run_flow(job), json, print_summary)
