"""`npuflow tune`."""

from typing import Annotated

from cyclopts import Parameter

from ...data.options.batch import WorkerOptions
from ...data.options.tune import TuneJob
from ...tasks.analysis.tune import text
from ...tasks.analysis.tune.command import execute_tune, resolve_baseline_job
from ...tasks.analysis.tune.results import TuneResult
from ...tasks.report.text import format_optional_time
from .app import Json
from .flow_call import call_flow
from .formatting import console, print_findings, print_line, print_rows, render_result, to_plain_text
from .job_flags import Model, with_model
from .progress import show_progress

_DEFAULT_JOB, _DEFAULT_OPTIONS = TuneJob(), WorkerOptions()
_MAX_SHOWN_ADVICE = 3


def _print_result(result: TuneResult) -> None:
    console.print(to_plain_text(text.format_title(result), "bold"))
    if result.candidates:
        console.print(to_plain_text(text.format_headline(result)), soft_wrap=True)
    for label, candidate in text.list_featured_candidates(result):
        console.print()
        print_line(label, text.format_settings(candidate), "bold")
        if candidate.settings:
            print_line("Cause", candidate.cause)
        for line in text.iterate_candidate_lines(candidate):
            print_line(*line)
        if candidate.atc_command:
            print_line("ATC", candidate.atc_command)
        print_line("Reproduce", text.format_run_command(result, candidate))
    console.print()
    for title, candidates in (groups := text.list_groups(result)):
        console.print(to_plain_text(title, "bold"))
        print_rows(text.format_candidate_rows(result, candidates))
    if result.objective != "memory" and any(entry.is_tie for _, candidates in groups for entry in candidates):
        print_line("Ties", text.TIE_EXPLANATION)
    for index, advice in enumerate(result.advice[:_MAX_SHOWN_ADVICE]):
        line = f"{format_optional_time(advice.time_us):>10}  {advice.cause}. {advice.action}"
        print_line("" if index else "Model", line)
    console.print()
    print_findings(result.findings)
    console.print()
    print_line("Directory", result.output_directory)
    print_line("Report", "report.html, with the commands of every candidate")
    if result.flow_run_id:
        print_line("Prefect UI", f"npuflow ui {result.flow_run_id}")


def handle_command(
    model: Model = None,
    /,
    *,
    job: Annotated[TuneJob, Parameter(name="*")] = _DEFAULT_JOB,
    options: Annotated[WorkerOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
    direct: bool = False,
    json: Json = False,
) -> int:
    """Search for the ATC settings with the best latency, throughput or memory.

    Each flag of `run` that you pass is fixed. With --input, the accuracy of each candidate is checked.

    Parameters
    ----------
    model
        An ONNX model. Default: the bundled example, with its inputs.
    direct
        Run without Prefect.
    """
    job = with_model(job, model)
    resolve_baseline_job(job)
    with show_progress("plans") as on_progress:

        def start_flow() -> None:
            from ..orchestration.driver import ON_PROGRESS
            from ..tune.flow import tune_flow

            ON_PROGRESS.set(on_progress)
            tune_flow(job, options)

        result = execute_tune(job, options, on_progress) if direct else call_flow(start_flow, TuneResult)
    return render_result(result, json, _print_result)
