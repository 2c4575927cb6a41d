"""The `report` stage: the summary, all findings together, the trace and the page's view of the plan."""

from ...data.errors import ErrorCode
from ...data.options.atc_flags import list_unmodelled_warnings
from ...data.results import RunResult, sort_by_severity
from ...data.storage.run_directory import PLAN_VIEW, SUMMARY, format_summary
from ...data.tables.findings import Finding, Skipped
from ...data.tables.results import Span
from ..stage import StageContext
from .msprof import write_profiler_files
from .page.plan_view import encode_plan_view
from .summary import summarize_run
from .trace import encode_trace_events, write_trace_file


def write_report(context: StageContext, findings: list[Finding], skipped: list[Skipped]) -> RunResult:
    findings, skipped = sort_by_severity(findings), list(dict.fromkeys(skipped))
    directory = context.out.directory
    result = summarize_run(context.tables, context.job, context.chip, findings, skipped)
    context.out.write_rows(Finding, findings)
    context.out.write_rows(Skipped, skipped)
    (directory / SUMMARY).write_text(format_summary(result), "utf-8")
    (directory / PLAN_VIEW).write_bytes(encode_plan_view(context.tables, context.chip, result))
    events_json = encode_trace_events(context.tables.read_rows(Span))
    write_profiler_files(context.tables, result.executor, events_json, directory)
    write_trace_file(directory, events_json)
    return result


def run(context: StageContext) -> None:
    warnings = list_unmodelled_warnings(context.job.unmodelled)
    flag_findings = [Finding(ErrorCode.FLAG_NOT_MODELLED, "warning", message) for message in warnings]
    write_report(
        context, context.tables.collect_rows(Finding) + flag_findings, context.tables.collect_rows(Skipped)
    )
