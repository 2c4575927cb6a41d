"""The `verify` stage: findings that hold for every legal order of the linked program."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...data.chips import Chip
from ...data.errors import Fault, Refusal
from ...data.job import Job
from ...data.tables.base import Tables
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import OpenShape
from ...simulator.device.steps import Run
from ...simulator.host.diagnosis import Diagnosis
from ...simulator.host.runtime import Runtime
from ..ordering import pasts
from ..stage import StageContext
from .contexts import check_contexts
from .hazards import Hazards
from .limits import check_limits
from .operands import check_operands
from .order import OrderCheck
from .paths import Paths

MOST_PER_CODE = 50


def _check_run(runtime: Runtime, run: Run, diagnosis: Diagnosis) -> Iterator[Finding]:
    hazards, order = Hazards(runtime.program, run, diagnosis), OrderCheck(runtime.program, run, diagnosis)
    for index, (step, past) in enumerate(zip(run.steps, pasts([x.before for x in run.steps]), strict=True)):
        order.visit(index, step, past)
        if step.work:
            hazards.visit(index, step.work, past)
    yield from diagnosis.failure(run)
    yield from hazards.findings()
    yield from order.findings()


def _capped(findings: Iterable[Finding]) -> list[Finding]:
    kept, counts = [], Counter()
    for finding in dict.fromkeys(findings):
        counts[finding.code, finding.severity] += 1
        if counts[finding.code, finding.severity] <= MOST_PER_CODE:
            kept.append(finding)
    over = ((code, severity, count - MOST_PER_CODE) for (code, severity), count in counts.items())
    return kept + [
        Finding(code, severity, f"And {more:,} more like these.") for code, severity, more in over if more > 0
    ]


def verify_plan(
    tables: Tables, job: Job, chip: Chip, inputs: Sequence[np.ndarray] | None = None
) -> tuple[list[Finding], list[Skipped]]:
    """A plan with open shapes is checked for `inputs`, or else for its largest shapes."""
    try:
        findings, skipped = check_runtime(Runtime(tables, job, chip, inputs), job, chip)
    except Fault as fault:
        return [Finding(fault.code, "error", fault.message)], [
            Skipped("ordering and memory", "The program cannot be loaded.")
        ]
    except Refusal as refusal:
        if inputs is not None or not tables.has(OpenShape) or refusal.code == "bad_table":
            raise
        findings, skipped = [], [Skipped("the largest shapes", "Only a real input tells them.")]
    if tables.has(OpenShape):
        skipped.append(
            Skipped(
                "other shapes", "Shapes are open, so the plan is checked anew for each input that it runs on."
            )
        )
    return findings, skipped


def check_runtime(runtime: Runtime, job: Job, chip: Chip) -> tuple[list[Finding], list[Skipped]]:
    diagnosis, paths = Diagnosis(runtime), Paths(runtime)
    findings = [
        *runtime.program.findings,
        *check_limits(runtime, job, chip),
        *check_contexts(runtime, diagnosis),
        *check_operands(runtime),
    ]
    for run in paths:
        findings += _check_run(runtime, run, diagnosis)
    return _capped(findings), paths.skipped


def run(context: StageContext) -> None:
    findings, skipped = verify_plan(context.tables, context.job, context.chip)
    if context.tables.has(OpenShape):
        # `simulate` says what it assumed for the run that counts.
        findings = [x for x in findings if not x.code.endswith("_assumed")]
    context.out.write(Finding, findings)
    context.out.write(Skipped, skipped)
