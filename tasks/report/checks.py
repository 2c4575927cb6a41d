"""Derives which checks ran on a plan, and which required ones did not, from what its stages reported."""

from ...data.options.job import Job
from ...data.results import BUDGET_CHECK, ORDERING_CHECK, PlanResult, RunResult, SkippedCheck
from ..pipeline import BUDGET_FLAGS, is_cluster_job

# Run directories of release 0.1.0 record these where a plan was not verified.
_UNKNOWN_SHAPES_CHECK, _VERIFICATION_CHECK = "the largest shapes", "verification"
_CLUSTER_CHECK = "ordering across ranks"


def _find_missing_checks(result: PlanResult, job: Job) -> list[SkippedCheck]:
    reasons = {entry.check: entry.reason for entry in result.skipped}
    missing = []
    # A simulation verifies the program that each input gives to a plan with dynamic shapes.
    has_outputs = isinstance(result, RunResult) and bool(result.outputs)
    if _UNKNOWN_SHAPES_CHECK in reasons and not has_outputs:
        reason = "The stored run did not verify this plan. Run `npuflow verify` on it."
        missing.append(SkippedCheck(check=ORDERING_CHECK, reason=reason))
    if _VERIFICATION_CHECK in reasons:
        missing.append(SkippedCheck(check=ORDERING_CHECK, reason=reasons[_VERIFICATION_CHECK]))
    is_unplanned = result.vendor is not None and result.vendor.planning == "none"
    for flag in BUDGET_FLAGS:
        if getattr(job, flag) is None:
            continue
        if missing or is_unplanned:
            reason = f"--{flag} was not evaluated, because the plan could not be verified."
            missing.append(SkippedCheck(check=BUDGET_CHECK, reason=reason))
        elif flag == "max_memory" and result.memory_bytes is None:
            reason = "--max_memory was not evaluated, because memory_bytes is unknown."
            advice = "Pass --input, or give each dimension an upper bound with --input_shape."
            missing.append(SkippedCheck(check=BUDGET_CHECK, reason=f"{reason} {advice}"))
    return missing


def assess_plan[Plan: PlanResult](result: Plan, job: Job) -> Plan:
    """Return `result` with its `checks`, and with each required check that did not run in `skipped`."""
    result = result.extend(skipped=_find_missing_checks(result, job))
    if job.rank_size and not is_cluster_job(job):
        result = result.extend(
            skipped=[SkippedCheck(check=_CLUSTER_CHECK, reason="Only one rank was compiled.")]
        )
    skipped = {entry.check for entry in result.skipped}
    is_verified = ORDERING_CHECK not in skipped
    has_run = {
        ORDERING_CHECK: is_verified,
        _CLUSTER_CHECK: is_verified and is_cluster_job(job),
        "chip limits": is_verified and "chip limits" not in skipped,
        BUDGET_CHECK: is_verified
        and BUDGET_CHECK not in skipped
        and any(getattr(job, flag) is not None for flag in BUDGET_FLAGS),
        "timing": isinstance(result, RunResult) and result.latency_us is not None,
        "numerics": isinstance(result, RunResult) and bool(result.outputs),
    }
    return result.replace(checks=[*(check for check in has_run if has_run[check]), *result.checks])
