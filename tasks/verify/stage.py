"""Checks the linked program. The findings hold for every legal execution order."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...data.chips.profiles import Chip
from ...data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.tables.base import NONE, Tables
from ...data.tables.findings import Finding, Skipped
from ...data.tables.plan_kind import PlanKind
from ...simulator.device.trace import ExecutionTrace
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.graph import HostGraph
from ...simulator.host.runtime import Runtime
from ..common.ordering import compute_ancestor_sets
from ..stage import StageContext
from .bindings import check_bindings, check_weight_offsets
from .contexts import check_contexts
from .execution import ExecutionCheck
from .hazards import HazardCheck
from .limits import check_limits
from .operands import OperandCheck
from .paths import PathExplorer
from .synchronization import SynchronizationCheck
from .task_order import validate_task_order

MAX_FINDINGS_PER_CODE = 50


def _check_trace(
    runtime: Runtime, trace: ExecutionTrace, diagnosis: Diagnosis, operands: OperandCheck | None
) -> list[Finding]:
    execution = ExecutionCheck(trace, diagnosis, operands) if operands else None
    sequence_numbers = execution.sequence_numbers if execution else [NONE] * len(trace.steps)
    hazards = HazardCheck(runtime.program, trace, diagnosis, sequence_numbers)
    synchronization = SynchronizationCheck(runtime.program, trace, diagnosis)
    ancestor_sets = compute_ancestor_sets([step.predecessors for step in trace.steps])
    for index, (step, ancestors) in enumerate(zip(trace.steps, ancestor_sets, strict=True)):
        synchronization.visit_step(index, step, ancestors)
        if step.work:
            hazards.visit_step(index, step.work, ancestors)
    findings = list(diagnosis.diagnose_failure(trace))
    findings += (*hazards.report_findings(), *synchronization.report_findings())
    if execution and trace.is_complete:
        # If there is another error, a missing or repeated task is reported as its explanation.
        has_error = any(finding.severity == "error" for finding in findings)
        findings += execution.report_counts("note" if has_error else "error")
    return findings


def _truncate_findings(findings: Iterable[Finding]) -> list[Finding]:
    kept_findings, counts = [], Counter()
    for finding in dict.fromkeys(findings):
        counts[finding.code, finding.severity] += 1
        if counts[finding.code, finding.severity] <= MAX_FINDINGS_PER_CODE:
            kept_findings.append(finding)
    for (code, severity), count in counts.items():
        if count > MAX_FINDINGS_PER_CODE:
            message = f"And {count - MAX_FINDINGS_PER_CODE:,} more with this code."
            kept_findings.append(Finding(code, severity, message))
    return kept_findings


def _check_loaded_plan(
    tables: Tables,
    job: Job,
    chip: Chip,
    inputs: Sequence[np.ndarray] | None,
    on_load: Callable[[Runtime], None],
) -> tuple[list[Finding], list[Skipped]]:
    try:
        on_load(runtime := Runtime(tables, job, chip, inputs))
        return check_runtime(runtime, job, chip)
    except InvalidInputError as error:
        if (
            inputs is not None
            or tables.plan_kind is not PlanKind.DYNAMIC_SHAPES
            or error.code == ErrorCode.BAD_TABLE
        ):
            raise
    findings, skipped = check_runtime(Runtime(tables, job, chip, uses_placeholders=True), job, chip)
    reason = "The shapes depend on the input, so ordering and memory were verified with placeholder sizes."
    return findings, [*skipped, Skipped("tensor sizes", reason)]


def verify_plan(
    tables: Tables,
    job: Job,
    chip: Chip,
    inputs: Sequence[np.ndarray] | None = None,
    on_load: Callable[[Runtime], None] = lambda _: None,
) -> tuple[list[Finding], list[Skipped]]:
    """Return the findings and skipped checks. Dynamic shapes are those of `inputs`, or else the largest."""
    if tables.plan_kind is not PlanKind.VENDOR and (findings := list(check_bindings(HostGraph(tables)))):
        skipped = Skipped("ordering and memory", "The bindings differ from the graph.")
        return _truncate_findings(findings), [skipped]
    try:
        if tables.plan_kind is PlanKind.DYNAMIC_SHAPES:
            validate_task_order(HostGraph(tables))
        findings, skipped = _check_loaded_plan(tables, job, chip, inputs, on_load)
    except DeviceFaultError as error:
        skipped = Skipped("ordering and memory", "The program cannot be loaded.")
        return [Finding(error.code, "error", error.message)], [skipped]
    if tables.plan_kind is PlanKind.DYNAMIC_SHAPES:
        reason = "The shapes are dynamic, so the plan is verified again for each input that it runs on."
        skipped.append(Skipped("other shapes", reason))
    return findings, skipped


def check_runtime(runtime: Runtime, job: Job, chip: Chip) -> tuple[list[Finding], list[Skipped]]:
    diagnosis, paths = Diagnosis(runtime), PathExplorer(runtime)
    findings = [*runtime.program.findings, *check_limits(runtime, job, chip)]
    findings += check_contexts(runtime, diagnosis)
    tables = runtime.graph.tables
    # Vendor tasks and dynamic-shape tasks take their operands from the nodes, so there is nothing to compare.
    is_vendor_plan = tables.plan_kind is PlanKind.VENDOR
    operands = (
        None if is_vendor_plan or tables.plan_kind is PlanKind.DYNAMIC_SHAPES else OperandCheck(diagnosis)
    )
    findings += () if is_vendor_plan else check_weight_offsets(runtime.graph)
    for trace in paths:
        findings += _check_trace(runtime, trace, diagnosis, operands)
    findings += operands.findings if operands else ()
    return _truncate_findings(findings), paths.skipped


def run(context: StageContext) -> None:
    def share_runtime(runtime: Runtime) -> None:
        # With dynamic shapes, the loaded program depends on the path through the branches.
        if context.tables.plan_kind is not PlanKind.DYNAMIC_SHAPES:
            context.shared_objects[Runtime] = runtime

    findings, skipped = verify_plan(context.tables, context.job, context.chip, on_load=share_runtime)
    if context.tables.plan_kind is PlanKind.DYNAMIC_SHAPES:
        # `simulate` reports the assumptions of the actual run.
        findings = [finding for finding in findings if not finding.code.endswith("_assumed")]
    context.out.write_rows(Finding, findings)
    context.out.write_rows(Skipped, skipped)
