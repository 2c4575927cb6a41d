"""The reasons why a figure of a result is unknown."""

from ....data.results import PlanResult


def _find_reason(result: PlanResult, keyword: str) -> str:
    if result.vendor and result.vendor.obstacle:
        return result.vendor.obstacle
    reasons = (entry.reason for entry in result.skipped if keyword in entry.check)
    return next(reasons, "The run did not finish. The findings give the cause.")


def explain_unknown_latency(result: PlanResult) -> str:
    return _find_reason(result, "timing")


def explain_unknown_memory(result: PlanResult) -> str:
    return _find_reason(result, "memory")
