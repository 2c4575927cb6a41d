"""The wording of a `tune` result, which the terminal, the Prefect UI and the report share."""

import shlex
from collections.abc import Iterator, Sequence

from ...report.text import format_count, format_optional_time, format_size, format_throughput
from .results import Candidate, Evaluation, TuneResult

_CHANGE_LABELS = {
    "prerequisite": "Do first",
    "chip": "Chip",
    "interface": "Interface",
    "numerics": "Numerics",
    "host_work": "Host work",
}
GROUP_TITLES = {
    "candidates": "Candidates for ATC, best first",
    "alternatives": "Alternatives that need work outside ATC",
    "npuflow_only": "Settings that only npuflow has",
}
TIE_EXPLANATION = "A tie is a gain within the 80% interval of the baseline's latency. Measure it on a card."


def format_title(result: TuneResult) -> str:
    return (
        f"Best {result.objective} on {result.chip}: {format_count(len(result.evaluations), 'plan')} evaluated"
    )


def format_settings(evaluation: Evaluation) -> str:
    return ", ".join(evaluation.settings) or "the baseline"


def format_gain(candidate: Candidate) -> str:
    if not candidate.settings:
        return ""
    return (
        "unknown" if candidate.gain is None else f"{candidate.gain:.1%}{' (tie)' if candidate.is_tie else ''}"
    )


def format_change_kinds(candidate: Candidate) -> str:
    kinds = {change.kind for change in candidate.changes}
    return ", ".join(kind for kind in ("chip", "interface", "numerics") if kind in kinds) or "nothing"


def format_accuracy(candidate: Candidate) -> str:
    accuracy = candidate.accuracy
    if accuracy.status != "passed":
        return f"{accuracy.status}. {accuracy.reason}"
    distance = "" if accuracy.distance is None else f", with a relative distance of {accuracy.distance:.2g}"
    return f"passed against float32{distance}."


def format_run_command(result: TuneResult, candidate: Candidate) -> str:
    return shlex.join(["npuflow", "run", result.model, *candidate.flags])


def format_headline(result: TuneResult) -> str:
    """Return one sentence about the best candidate, for a result that has one."""
    best = result.candidates[0]
    if not best.settings:
        return f"No setting that ATC can apply directly improves the {result.objective} of the baseline."
    sentence = f"The best candidate is: {format_settings(best)}."
    if best.gain is None:
        return sentence
    if best.gain <= 0:
        return f"{sentence} It is feasible, and the baseline is not."
    quantity = "mean latency" if best.mean_latency_us and result.objective != "memory" else result.objective
    tie = ", which is within the error of the prediction" if best.is_tie else ""
    return f"{sentence} It improves the {quantity} by {best.gain:.1%}{tie}."


def list_groups(result: TuneResult) -> list[tuple[str, Sequence[Candidate]]]:
    """Return the title and the candidates of each list that is not empty."""
    return [(title, getattr(result, name)) for name, title in GROUP_TITLES.items() if getattr(result, name)]


def format_candidate_rows(result: TuneResult, candidates: Sequence[Candidate]) -> list[dict[str, str]]:
    rows = []
    for candidate in candidates:
        row = {"Settings": format_settings(candidate), "Latency": format_optional_time(candidate.latency_us)}
        if candidate.mean_latency_us is not None:
            row["Mean latency"] = format_optional_time(candidate.mean_latency_us)
        elif result.objective == "throughput":
            row["Throughput"] = format_throughput(candidate.throughput_per_s)
        row |= {
            "Memory": format_size(candidate.total_memory_bytes),
            "Gain": format_gain(candidate),
            "Changes": format_change_kinds(candidate),
        }
        if result.baseline.accuracy.status != "unchecked":
            row["Accuracy"] = candidate.accuracy.status
        rows.append(row)
    return rows


def iterate_candidate_lines(candidate: Candidate) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each consequence of `candidate`."""
    for kind, label in _CHANGE_LABELS.items():
        if descriptions := [change.description for change in candidate.changes if change.kind == kind]:
            descriptions += ["The figures do not include this time."] if kind == "host_work" else []
            yield label, " ".join(descriptions)
    yield "Accuracy", format_accuracy(candidate)


def list_featured_candidates(result: TuneResult) -> list[tuple[str, Candidate]]:
    """Return the candidates that are shown in full, each with its label."""
    if result.nearest_miss:
        return [("Nearest", result.nearest_miss)]
    featured, drop_in = [("Best", result.candidates[0])], result.best_drop_in
    if drop_in and drop_in is not result.candidates[0]:
        featured.append(("Drop-in", drop_in))
    return featured
