"""A job with gears: one pipeline run per gear, and numerics for the gear that matches the input."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.options.shapes import GEAR_FLAGS, Gear, Gears, format_shapes
from ...data.results import (
    GearFigures,
    PlanResult,
    ReportedFinding,
    SkippedCheck,
    StageRun,
    compute_throughput,
)
from ...data.storage.run_directory import GEARS, MANIFEST, SUMMARY, Manifest, format_summary, omit_plan_views
from ...data.storage.store import Store, compute_digest, hash_file
from .gear_totals import check_gear_totals, divide_stream_limit
from .padding import match_real_shapes
from .runner import UnsavedRun
from .sources import digest_input_files


def create_gear_job(job: Job, gear: Gear, numerics: bool = False) -> Job:
    """Return `job` with the static shapes of `gear`. It keeps its inputs only if `numerics` is true."""
    cleared_flags = [*GEAR_FLAGS, "gear", "real_shapes", "output"]
    if not numerics:
        cleared_flags += ["input", "pure_data_type"]
    return job.model_copy(update={**dict.fromkeys(cleared_flags), "input_shape": format_shapes(gear.shapes)})


def _format_gear_prefix(labels: list[str]) -> str:
    return f"Gear{'s' if len(labels) > 1 else ''} {'; '.join(labels)}: "


def merge_gear_results[Plan: PlanResult](selected: Plan, results: Mapping[str, PlanResult]) -> Plan:
    """Return `selected` with the findings and skipped checks of every gear in `results`.

    Each appears once. It names its gears, unless it is not an error and holds for all of them.
    """
    findings: dict[tuple[str, str], ReportedFinding] = {}
    skipped_labels: dict[SkippedCheck, list[str]] = {}
    for label, result in results.items():
        for finding in result.findings:
            previous = findings.get(key := (finding.code, finding.message), finding)
            # Task ids are those of the selected gear wherever it has the finding.
            findings[key] = (finding if result is selected else previous).replace(
                gears=(*previous.gears, label)
            )
        for entry in result.skipped:
            skipped_labels.setdefault(entry, []).append(label)
    return selected.replace(
        findings=[
            finding
            if len(finding.gears) == len(results) and finding.severity != "error"
            else finding.replace(message=_format_gear_prefix(list(finding.gears)) + finding.message)
            for finding in findings.values()
        ],
        skipped=[
            entry
            if len(labels) == len(results)
            else entry.replace(reason=_format_gear_prefix(labels) + entry.reason)
            for entry, labels in skipped_labels.items()
            # Only the selected gear receives the input.
            if entry.check != "numerics" or entry in selected.skipped
        ],
    )


def _select_gear_for_dynamic_aipp(job: Job, gears: Gears, runs: list[UnsavedRun]) -> Gear:
    """Every gear has the same image buffer, so return the only one that accepts the first sample."""
    from ..simulate.dynamic_aipp import read_plan_inputs

    digest_input_files(job.input_paths)  # rejects a missing or unreadable file
    errors: dict[str, InvalidInputError] = {}
    for gear, run in zip(gears.all, runs, strict=True):
        try:
            if samples := read_plan_inputs(run.tables, job)[0]:
                samples.load_sample(0)
        except InvalidInputError as error:
            errors[gear.label] = error
    matches = [gear for gear in gears.all if gear.label not in errors]
    if not matches:
        error = errors[label := gears.largest.label]
        raise InvalidInputError(error.code, f"The input matches no gear. Gear {label}: {error.message}")
    if len(matches) > 1:
        message = f"The input matches the gears {' and '.join(gear.label for gear in matches)}."
        raise InvalidInputError(ErrorCode.NO_SUCH_GEAR, f"{message} Select one with --gear.")
    return matches[0]


def _select_gear_for_input(job: Job, gears: Gears, runs: list[UnsavedRun]) -> Gear:
    """Return the only gear that matches the --input files. `runs` has one item per gear."""
    from ..simulate.dynamic_aipp import list_dynamic_inputs
    from ..simulate.images import read_input_bindings
    from ..simulate.inputs import count_files_per_batch, group_files_by_input, map_input_file

    if list_dynamic_inputs(runs[0].tables):
        return _select_gear_for_dynamic_aipp(job, gears, runs)
    gear_bindings = [read_input_bindings(run.tables) for run in runs]
    input_files = group_files_by_input(gear_bindings[0], job.input_paths)
    first_files = [paths[0] for paths in input_files]
    digest_input_files(job.input_paths)  # rejects a missing or unreadable file
    matches = [
        (gear, bindings)
        for gear, bindings in zip(gears.all, gear_bindings, strict=True)
        if all(count_files_per_batch(*pair) == 1 for pair in zip(bindings, first_files, strict=True))
    ]
    if not matches:
        arrays = map(map_input_file, gear_bindings[0], first_files, strict=True)
        sizes = ", ".join(
            f"{path} has {array.size:,} bytes"
            if path.suffix.lower() == ".bin"
            else f"{path} has shape {list(array.shape)}"
            for path, array in zip(first_files, arrays, strict=True)
        )
        raise InvalidInputError(
            ErrorCode.NO_SUCH_GEAR,
            f'The input matches no gear: {sizes}. The gears of "{format_shapes(gears.template)}" are: '
            f"{gears.label_list}. Pad the input to one of them, or give a directory of samples and select "
            "the batch with --gear.",
        )
    if len(matches) > 1:
        message = f"The input's size matches the gears {' and '.join(gear.label for gear, _ in matches)}."
        raise InvalidInputError(
            ErrorCode.NO_SUCH_GEAR, f"{message} Select one with --gear, or give .npy files."
        )
    ((gear, bindings),) = matches
    for binding, paths in zip(bindings, input_files, strict=True):
        if mismatch := next((path for path in paths if count_files_per_batch(binding, path) != 1), None):
            message = f"{paths[0]} matches the gear {gear.label}, and {mismatch} does not."
            raise InvalidInputError(ErrorCode.NO_SUCH_GEAR, f"{message} Run each gear's samples separately.")
    return gear


def _store_text(store: Store, text: str) -> Path:
    def write_text(directory: Path) -> None:
        (directory / "text").write_text(text, "utf-8")

    key = compute_digest(text)
    if not store.find_artifact("gears", key):
        store.publish_artifact("gears", key, write_text)
    return store.get_directory("gears", key) / "text"


def _build_gear_directory(store: Store, run: UnsavedRun, prefix: str) -> dict[str, Path]:
    """Return the files of a complete run directory under `prefix`, so that every command accepts it."""
    files = dict(run.files)
    files[SUMMARY] = _store_text(store, format_summary(run.result))
    digests = {name: hash_file(path) for name, path in sorted(omit_plan_views(files).items())}
    manifest = Manifest(job=run.job.model_copy(update={"overwrite": False}), chip=run.chip, files=digests)
    files[MANIFEST] = _store_text(store, manifest.model_dump_json(indent=1))
    return {f"{prefix}/{name}": path for name, path in files.items()}


def compute_gears(
    job: Job, gears: Gears, store: Store, compute_variant: Callable[[Job, str | None], UnsavedRun]
) -> UnsavedRun:
    """Return the run of the selected gear, with the other gears' runs in subdirectories.

    `compute_variant` receives a label for each of those other gears.
    """
    stages: list[StageRun] = []
    planned_job = divide_stream_limit(job, len(gears.all))

    def compute_gear(gear: Gear, numerics: bool = False) -> UnsavedRun:
        label = None if gear == (selected_gear or gears.largest) else f"gear {gear.label}"
        try:
            run = compute_variant(create_gear_job(planned_job, gear, numerics), label)
        except InvalidInputError as error:
            raise InvalidInputError(error.code, f"Gear {gear.label}: {error.message}") from error
        stages.extend(stage.replace(gear=gear.label) for stage in run.stages)
        if job.dynamic_batch_size and run.result.latency_us is not None:
            # The first input may have no batch dimension.
            throughput = compute_throughput(gear.sizes[0], run.result.latency_us)
            return run._replace(
                result=run.result.replace(batch_size=gear.sizes[0], throughput_per_s=throughput)
            )
        return run

    # The flags are validated before any stage runs.
    selected_gear = gears.find_gear(job.gear) if job.gear else None
    padding = match_real_shapes(gears, job.real_shapes) if job.real_shapes else None
    runs = list(map(compute_gear, gears.all))
    if selected_gear is None:
        selected_gear = _select_gear_for_input(job, gears, runs) if job.input else gears.largest
    selected_index = gears.all.index(selected_gear)
    if job.input or job.pure_data_type:
        runs[selected_index] = compute_gear(selected_gear, numerics=True)
    selected_run = runs[selected_index]
    files, rows, results = dict(selected_run.files), [], {}
    for index, (gear, run) in enumerate(zip(gears.all, runs, strict=True)):
        path = "."
        if index != selected_index:
            path = f"{GEARS}/{index}"
            files |= _build_gear_directory(store, run, path)
        results[gear.label] = run.result
        rows.append(
            run.result.convert_to(
                GearFigures,
                gear=gear.label,
                input_shape=run.job.input_shape,
                path=path,
                verdict=run.result.verdict,
            )
        )
    result = merge_gear_results(selected_run.result, results).replace(gear=selected_gear.label, gears=rows)
    result = check_gear_totals(result, results.values(), job, selected_run.chip)
    if padding:
        latencies = {row.gear: row.latency_us for row in rows}
        result = result.extend(padding.list_findings(), padding=padding.summarize_waste(latencies))
    return selected_run._replace(files=files, stages=stages, result=result)
