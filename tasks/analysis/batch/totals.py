"""The figures of a batch that span jobs: latency by chip, and the totals on shared cards."""

from collections import defaultdict
from collections.abc import Iterator

from ....data.chips.profiles import load_chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.results import CARD_CHECK, ReportedFinding, Result, SkippedCheck
from ...execution.batch import JobResult
from ...execution.jobs_file import JobEntry
from ...report.text import format_size
from .results import CardResources, CardTotals, ChipLatencies

FinishedJobs = list[tuple[JobEntry, JobResult]]
_RESOURCE_FORMATTERS = {
    "streams": "{:,} streams".format,
    "events": "{:,} events".format,
    "memory_bytes": format_size,
}


def compare_chips(finished_jobs: FinishedJobs) -> Iterator[ChipLatencies]:
    """Yield a row for each set of jobs that differ only in the chip. A failed job has no latency."""
    groups: dict[str, FinishedJobs] = defaultdict(list)
    for entry, result in finished_jobs:
        if entry.command == "run":
            key = entry.job.model_dump_json(exclude={"soc_version", "output", "overwrite"})
            groups[key].append((entry, result))
    for group in groups.values():
        latencies = {
            job.chip or entry.job.soc_version: None if job.errors else job.latency_us for entry, job in group
        }
        if len(latencies) > 1:
            ranking = sorted((latency, chip) for chip, latency in latencies.items() if latency is not None)
            yield ChipLatencies(
                name=group[0][0].label, latency_us=latencies, fastest=ranking[0][1] if ranking else None
            )


def _compute_requirements(job: JobResult) -> CardResources | None:
    """Return what the job needs, or None if that is unknown. Its gears share memory, but not streams."""
    run = job.run
    plans = (run.gears or [run]) if run else []
    if not run or any(plan.memory_bytes is None for plan in plans):
        return None
    return CardResources(
        streams=run.total_streams or 0,
        events=run.total_events or 0,
        memory_bytes=max((plan.memory_bytes or 0) + plan.weight_bytes for plan in plans),
    )


def _sum_card(card: str, chip_name: str, members: FinishedJobs) -> CardTotals:
    """The shapes and schedules of one model in one [[job]] are alternatives, so the largest counts."""
    chip, requirements_by_model, uncounted = load_chip(chip_name), defaultdict(list), []
    for entry, job in members:
        if requirements := _compute_requirements(job):
            requirements_by_model[entry.table_index, entry.job.model].append(requirements)
        else:
            uncounted.append(job.name)
    totals = {
        key: sum(max(getattr(plan, key) for plan in plans) for plans in requirements_by_model.values())
        for key in _RESOURCE_FORMATTERS
    }
    limits = CardResources(
        streams=chip.limits.streams, events=chip.limits.events, memory_bytes=int(chip.memory_gib * 2**30)
    )
    # The jobs of a card describe the same other users, so their reservations do not add up.
    reservations = {
        key: max(getattr(entry.job, key) or 0 for entry, _ in members)
        for key in ("reserved_streams", "reserved_events")
    }
    model_count = len(requirements_by_model)
    return CardTotals(
        card=card,
        chip=chip_name,
        models=model_count,
        limits=limits,
        not_counted=tuple(uncounted),
        **totals,
        **reservations,
    )


def check_cards(finished_jobs: FinishedJobs) -> tuple[list[CardTotals], Result]:
    """Return the totals of each card, and the result of comparing them with its chip's limits."""
    members_by_card: dict[tuple[str, str], FinishedJobs] = defaultdict(list)
    for entry, job in finished_jobs:
        if entry.card:
            members_by_card[entry.card, job.chip or ""].append((entry, job))
    cards, findings, skipped = [], [], []
    for (card, chip_name), members in members_by_card.items():
        label = f"card {card!r} ({chip_name or 'no chip'})"
        try:
            cards.append(totals := _sum_card(card, chip_name, members))
        except InvalidInputError:
            reason = f"The limits of {label} are unknown. Set soc_version to a supported chip."
            skipped.append(SkippedCheck(check=CARD_CHECK, reason=reason))
            continue
        for key, format_value in _RESOURCE_FORMATTERS.items():
            reserved = getattr(totals, f"reserved_{key}", 0)
            if (total := getattr(totals, key)) + reserved > (limit := getattr(totals.limits, key)):
                reservation = f", of which {reserved:,} are reserved" if reserved else ""
                message = (
                    f"The models on {label} need {format_value(total)} together, and it has "
                    f"{format_value(limit)}{reservation}. Move one to another card."
                )
                findings.append(
                    ReportedFinding(code=ErrorCode.CARD_OVERFULL, severity="error", message=message)
                )
        if totals.not_counted:
            message = f"The totals of {label} omit jobs without figures: {', '.join(totals.not_counted)}."
            findings.append(
                ReportedFinding(code=ErrorCode.CARD_INCOMPLETE, severity="warning", message=message)
            )
            skipped.append(SkippedCheck(check=CARD_CHECK, reason=message))
    checks = (CARD_CHECK,) if cards and not skipped else ()
    return cards, Result(checks=checks, findings=tuple(findings), skipped=tuple(skipped))
