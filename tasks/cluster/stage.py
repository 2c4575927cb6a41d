"""The `cluster` stage: it replaces `simulate` and `report`, and verifies the ranks together.

It writes the files of rank 0 and of the whole cluster to its directory, and those of rank N to `ranks/N`.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.options.atc_flags import list_unmodelled_warnings
from ...data.options.job import Job
from ...data.options.rank_inputs import assign_input_paths
from ...data.results import ORDERING_CHECK, ReportedFinding, RunResult
from ...data.storage.run_directory import SUMMARY, format_summary, get_rank_prefix
from ...data.tables.base import Tables, TableWriter
from ...data.tables.cluster import CollectiveTask, RankModel, RankSpan, Transfer
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import Binding
from ...data.tables.results import InputSource, Span
from ..report.stage import write_report
from ..report.trace import encode_cluster_trace_events, write_trace_file
from ..simulate.dynamic_aipp import read_plan_inputs
from ..simulate.inputs import Samples
from ..stage import StageContext
from .plans import RankPlan, expand_plans, load_ranks
from .simulation import Simulation, check_single_sample, simulate_ranks, write_empty_results
from .summary import merge_findings, merge_run_results, select_rank_findings
from .verification import verify_ranks


def create_rank_writers(out: TableWriter, rank_count: int, source: InputSource) -> list[TableWriter]:
    """Return a writer for each rank, whose result tables exist and are empty."""
    writers = [TableWriter(out.directory / get_rank_prefix(rank)) for rank in range(rank_count)]
    for writer in writers:
        writer.directory.mkdir(parents=True, exist_ok=True)
        write_empty_results(writer, source)
    return writers


def verify_cluster(
    plans: Sequence[RankPlan], job: Job, chip: Chip, has_one_model: bool
) -> tuple[list[ReportedFinding], list[Skipped]]:
    try:
        return verify_ranks(load_ranks(plans, job, chip, shares_memory=True), has_one_model)
    except DeviceFaultError as fault:
        finding = ReportedFinding(code=fault.code, severity="error", message=fault.message)
        return [finding], [Skipped(ORDERING_CHECK, "The program cannot be loaded.")]


def simulate_cluster(
    context: StageContext,
    plans: Sequence[RankPlan],
    inputs: Sequence[Samples],
    source: InputSource,
    writers: Sequence[TableWriter],
) -> Simulation:
    try:
        ranks = load_ranks(plans, context.job, context.chip, shares_memory=not inputs)
        return simulate_ranks(ranks, inputs, source, writers, context.job, context.chip)
    except DeviceFaultError as fault:
        finding = ReportedFinding(code=fault.code, severity="error", message=fault.message)
        return skip_simulation(len(plans))._replace(findings=[finding])


def skip_simulation(rank_count: int) -> Simulation:
    skipped = [Skipped(check, "The program cannot be loaded.") for check in ("timing", "numerics")]
    return Simulation([], [[] for _ in range(rank_count)], skipped, [])


def write_cluster_report(
    context: StageContext,
    plans: Sequence[RankPlan],
    writers: Sequence[TableWriter],
    verification: tuple[list[ReportedFinding], list[Skipped]],
    simulation: Simulation,
) -> RunResult:
    rank_findings = [
        [*plan.findings, *rows] for plan, rows in zip(plans, simulation.rank_findings, strict=True)
    ]
    findings = [*merge_findings(rank_findings), *verification[0]]
    # The verifier has found the same hang, and may have added the branches that cause it.
    findings += [
        row
        for row in simulation.findings
        if not any(other.message.startswith(row.message) for other in findings)
    ]
    skipped = [*(entry for plan in plans for entry in plan.skipped), *verification[1], *simulation.skipped]
    rank_tables = [
        Tables([*plan.tables.directories, out.directory], plan.tables.parsed)
        for plan, out in zip(plans, writers, strict=True)
    ]
    spans = [tables.read_rows(Span) for tables in rank_tables]
    context.out.write_rows(
        RankSpan, [RankSpan(rank, *span) for rank, rows in enumerate(spans) for span in rows]
    )
    context.out.write_rows(Transfer, simulation.transfers)
    results = [
        write_report(replace(context, tables=tables, out=out), select_rank_findings(findings, rank), skipped)
        for rank, (tables, out) in enumerate(zip(rank_tables, writers, strict=True))
    ]
    result = merge_run_results(results, spans, simulation.transfers, context.job, context.chip)
    result = result.replace(findings=findings)
    write_trace_file(context.out.directory, encode_cluster_trace_events(spans))
    (context.out.directory / SUMMARY).write_text(format_summary(result), "utf-8")
    return result


def _read_inputs(rank_tables: Sequence[Tables], job: Job) -> tuple[list[Samples], InputSource]:
    if not (job.input_paths or job.pure_data_type):
        return [], "none"
    bindings = [tables.read_rows(Binding) for tables in rank_tables]
    names = [[row.name for row in rows if row.direction == "input"] for rows in bindings]
    inputs = []
    for rank, paths in enumerate(assign_input_paths(job.input_paths, names)):
        rank_job = copy(job)  # it holds only the fields that the stage declares
        vars(rank_job).update(input_paths=paths)
        try:
            samples, _ = read_plan_inputs(rank_tables[rank], rank_job)
        except InvalidInputError as error:
            raise InvalidInputError(error.code, f"Rank {rank}: {error.message}") from error
        inputs.append(check_single_sample(samples or Samples.from_arrays([], [])))
    return inputs, job.pure_data_type or "given"


def run(context: StageContext) -> None:
    job, rank_tables = context.job, context.rank_tables
    inputs, source = _read_inputs(rank_tables, job)
    warnings = [
        Finding(ErrorCode.FLAG_NOT_MODELLED, "warning", text)
        for text in list_unmodelled_warnings(job.unmodelled)
    ]
    plans = [
        RankPlan(tables, tasks, tables.collect_rows(Finding) + warnings, tables.collect_rows(Skipped))
        for tables, tasks in zip(rank_tables, expand_plans(rank_tables), strict=True)
    ]
    writers = create_rank_writers(context.out, len(plans), source)
    for plan, out in zip(plans, writers, strict=True):
        out.write_rows(CollectiveTask, plan.collective_tasks)
    context.out.write_rows(RankModel, [RankModel(*pair) for pair in enumerate(context.first_ranks)])
    verification = verify_cluster(plans, job, context.chip, has_one_model=not any(context.first_ranks))
    simulation = simulate_cluster(context, plans, inputs, source, writers)
    for finding in simulation.findings:
        if finding.code == ErrorCode.BAD_DATA:  # the plan has not been edited, so the input is the cause
            raise InvalidInputError(ErrorCode.BAD_DATA, f"{finding.message} Correct the input.")
    write_cluster_report(context, plans, writers, verification, simulation)
