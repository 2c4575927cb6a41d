"""`npuflow check`: lists every blocker of a model, or else the fallbacks and conversions of its plan."""

from collections import defaultdict
from collections.abc import Iterable

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.chip import resolve_chip
from ....data.options.job import Job
from ....data.options.shapes import parse_gears
from ....data.results import ORDERING_CHECK, Record, Result, RunResult, Verdict
from ....data.storage.store import Store
from ....data.tables.aipp import read_aipp_inputs
from ....data.tables.atc_issues import BLOCKER_CATEGORIES, AtcIssue
from ....data.tables.base import NONE
from ....data.tables.findings import Finding, Skipped
from ....data.vendor.reader import is_vendor_file
from ...execution.gears import create_gear_job
from ...execution.jobs import compute_run, resolve_job
from ...execution.rank_jobs import check_single_device
from ...execution.runner import run_pipeline
from ...execution.sources import share_digests
from ...report.fallbacks import Conversion, Fallback, FallbackAnalyzer

_SUPPORT_CHECK, _ATC_CHECK = "op support", "ATC's ONNX rules"
_INPUT_FILE_CODES = (
    ErrorCode.MISSING_FILE, ErrorCode.UNREADABLE_FILE, ErrorCode.BAD_INPUT_FILE, ErrorCode.WRONG_INPUT_COUNT,
    ErrorCode.WRONG_INPUT_SHAPE,
)  # fmt: skip


class ReportedBlocker(Record):
    code: str
    message: str
    nodes: tuple[str, ...]
    op: str
    domain: str
    opset: int | None
    dtypes: tuple[str, ...]
    atc: str | None
    category: str  # "npuflow", or a value of `BLOCKER_CATEGORIES`
    rule: str
    evidence: str
    remedy: str


class BlockedResult(Result):
    """The result for a model that cannot be compiled."""

    chip: str
    blockers: tuple[ReportedBlocker, ...]


class AippFigures(Record):
    """An `AippInput` row."""

    name: str
    mode: str
    model_shape: tuple[int, ...]
    parameter_input: str
    input_format: str
    source_shape: tuple[int, ...]
    source_order: str
    channel_order: str
    color_standard: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


class CheckResult(RunResult):
    aipp: tuple[AippFigures, ...] = ()
    blockers: tuple[ReportedBlocker, ...]  # none of them prevents npuflow's own plan
    fallbacks: tuple[Fallback, ...]
    conversions: tuple[Conversion, ...]


def _convert_atc_blockers(issues: Iterable[AtcIssue]) -> list[ReportedBlocker]:
    return [
        ReportedBlocker(
            code=issue.code,
            message=issue.message,
            nodes=issue.nodes,
            op=issue.op,
            domain=issue.domain,
            opset=None if issue.opset == NONE else issue.opset,
            dtypes=(),
            atc=issue.cause if category == "atc_rejects" else None,
            category=category,
            rule=issue.rule,
            evidence=issue.evidence,
            remedy=issue.remedy,
        )
        for issue in issues
        if (category := BLOCKER_CATEGORIES.get(issue.code))
    ]


def _escalate_atc_blockers[Checked: Result](result: Checked) -> Checked:
    """Return `result` with an error in place of each warning that is a blocker for ATC."""
    findings = [
        finding.replace(severity="error") if finding.code in BLOCKER_CATEGORIES else finding
        for finding in result.findings
    ]
    return result.replace(findings=findings)


def _report_blockers(job: Job, store: Store, error: InvalidInputError) -> BlockedResult:
    from .blockers import BLOCKER_CODES, Blocker, BlockerScan, find_file_blockers, find_graph_blockers

    # With dynamic shapes, an invalid node may be detected only when the host launches it.
    if error.code not in {*BLOCKER_CODES, ErrorCode.BAD_INPUT_SHAPE}:
        raise error
    gears, notes, scan = parse_gears(job), [], BlockerScan([], 0)
    try:
        tables = run_pipeline(job, store, until="ingest").tables
    except InvalidInputError as ingest_error:
        scan = find_file_blockers(job, ingest_error)
    else:
        notes, gears_by_blocker = tables.collect_rows(Finding), defaultdict(list)
        for gear in gears.all if gears else [None]:
            scan = find_graph_blockers(create_gear_job(job, gear) if gear else job, tables)
            for blocker in scan.blockers:
                gears_by_blocker[blocker].append(gear.label if gear else "")
        if gears:
            labeled_blockers = [
                blocker._replace(message=f"Gear {'; '.join(labels)}: {blocker.message}")
                for blocker, labels in gears_by_blocker.items()
            ]
            scan = scan._replace(blockers=labeled_blockers)
    blockers = [
        ReportedBlocker(**blocker._asdict(), category="npuflow", rule="", evidence="", remedy="")
        for blocker in dict.fromkeys(scan.blockers) or [Blocker(error.code, error.message)]
    ]
    skipped = [Skipped("fallbacks and conversions", "They need a plan. Fix the blockers first.")]
    if scan.unchecked_count:
        reason = f"For {scan.unchecked_count:,} nodes with unknown shapes, only the op type was checked."
        skipped.append(Skipped("shapes and attributes", reason))
    skipped.append(Skipped(ORDERING_CHECK, "The model has no plan to verify."))
    findings = [
        *(Finding(blocker.code, "error", blocker.message, blocker.nodes) for blocker in blockers),
        *notes,
        *(issue.to_finding() for issue in scan.atc_issues),
    ]
    blockers += _convert_atc_blockers(scan.atc_issues)
    fields = {"blockers": blockers, "findings": findings, "skipped": skipped, "checks": [_SUPPORT_CHECK]}
    return _escalate_atc_blockers(BlockedResult.model_validate(fields | {"chip": resolve_chip(job).name}))


def _remove_input_data(job: Job, store: Store) -> Job:
    """Return `job` without input data, but with the shapes that its --input files supply."""
    if job.input and not parse_gears(job):
        try:
            job = run_pipeline(job, store, until="ingest").job
        except InvalidInputError as error:
            if error.code in _INPUT_FILE_CODES:
                raise
            # Any other error recurs without the files, and is then reported with the other blockers.
    return job.model_copy(update={"input": None, "pure_data_type": None})


@share_digests()
def check_job(job: Job) -> BlockedResult | CheckResult:
    """Check `job` without input data. No large weight is loaded and no run directory is written."""
    store = Store()
    job = resolve_job(job.model_copy(update={"output": None}), store)
    check_single_device(job, "check")
    job = _remove_input_data(job, store)
    if is_vendor_file(job.model_path):
        message = f"{job.model} is a compiled model. Use `npuflow verify` on it, or pass the ONNX file."
        raise InvalidInputError(ErrorCode.NOT_ONNX, message)
    try:
        run = compute_run(job, store)
    except InvalidInputError as error:
        return _report_blockers(job, store, error)
    result, checks, blockers = _escalate_atc_blockers(run.result), [_SUPPORT_CHECK], []
    if run.tables.has_table(AtcIssue):
        checks.append(_ATC_CHECK)
        blockers = _convert_atc_blockers(run.tables.read_rows(AtcIssue))
    if blockers and result.gears:  # no such blocker depends on the gear
        result = result.replace(gears=[gear.replace(verdict=Verdict.FAILED) for gear in result.gears])
    analyzer = FallbackAnalyzer(run.tables, run.chip, result.latency_us)
    reason = "`npuflow run --input` finds overflows, and `npuflow accuracy` compares with float32."
    return result.convert_to(
        CheckResult,
        aipp=read_aipp_inputs(run.tables),
        blockers=blockers,
        fallbacks=analyzer.list_fallbacks(),
        conversions=analyzer.list_conversions(),
        checks=(*checks, *result.checks),
        skipped=[
            entry.replace(reason=reason) if entry.check == "numerics" else entry for entry in result.skipped
        ],
        stages=run.stages,
    )
