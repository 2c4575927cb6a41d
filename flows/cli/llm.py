"""`npuflow llm`."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ...data.options.batch import WorkerOptions
from ...data.options.llm import LlmJob
from ...data.storage.run_directory import REPORT
from ...tasks.analysis.serving.command import execute_llm
from ...tasks.analysis.serving.inputs import LlmInputs
from ...tasks.analysis.serving.results import LlmResult, SearchResult
from ...tasks.analysis.serving.text import (
    MAX_LISTED_CANDIDATES,
    format_point_rows,
    format_title,
    list_result_lines,
)
from .app import Json
from .flow_call import call_flow, prefetch_flow_stages
from .formatting import console, print_findings, print_line, print_rows, render_result, to_plain_text
from .job_flags import with_model
from .progress import show_progress

_DEFAULT_JOB, _DEFAULT_OPTIONS = LlmJob(), WorkerOptions()
_SHORT_FLAGS = {
    "-tp": "--tensor_parallel_size",
    "-pp": "--pipeline_parallel_size",
    "-dp": "--data_parallel_size",
    "-ep": "--enable_expert_parallel",
    "-q": "--quantization",
}


def normalize_vllm_arguments(arguments: Sequence[str]) -> list[str]:
    """Accept vLLM's spellings of the flags: hyphens, and short forms."""

    def normalize_flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('-', '_')}" if match[1] else _SHORT_FLAGS.get(match[0], match[0])

    return [re.sub(r"^(?:--(\w[\w-]*)|-\w+)(?==|$)", normalize_flag, argument) for argument in arguments]


def _print_result(result: LlmResult) -> None:
    console.print(to_plain_text(format_title(result), "bold"))
    if isinstance(result, SearchResult) and result.candidates:
        print_rows(format_point_rows(result.candidates[:MAX_LISTED_CANDIDATES]))
    for label, text in list_result_lines(result):
        print_line(label, text)
    console.print()
    print_findings(result.findings)
    console.print()
    print_line("Directory", result.output_directory)
    print_line("Report", REPORT)
    if result.flow_run_id:
        print_line("Prefect UI", f"npuflow ui {result.flow_run_id}")


def handle_command(
    model: Annotated[Path | None, Parameter(name="MODEL")] = None,
    /,
    *,
    job: Annotated[LlmJob, Parameter(name="*")] = _DEFAULT_JOB,
    options: Annotated[WorkerOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    direct: bool = False,
    json: Json = False,
) -> int:
    """Predict the latency, throughput and memory of a language model's deployment, or search for the best.

    Parameters
    ----------
    model
        A Hugging Face config.json, or its directory. No weights are read.
    direct
        Run without Prefect.
    """
    inputs = LlmInputs(with_model(job, model))
    is_local_point = not (inputs.job.search or options.dask or options.store)
    evaluate_point = partial(inputs.evaluate_job, inputs.job)
    with (
        prefetch_flow_stages(evaluate_point) if is_local_point and not direct else nullcontext(),
        show_progress("deployments") as on_progress,
    ):

        def start_flow() -> None:
            from ..orchestration.driver import ON_PROGRESS
            from ..serving.flow import llm_flow

            ON_PROGRESS.set(on_progress)
            llm_flow(inputs.job, options)

        result = execute_llm(inputs, options, on_progress) if direct else call_flow(start_flow, LlmResult)
    return render_result(result, json, _print_result)
