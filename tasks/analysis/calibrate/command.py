"""`npuflow calibrate`: writes a profile for one chip, or a fit for each chip family."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....data.chips.fit import PROFILE_VERSION, Fit, Profile, parse_fit, read_profile
from ....data.chips.profiles import Chip, get_fit_file_name, load_chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.results import FlowResult
from ....data.storage.user_files import write_user_files
from ....data.tables.findings import Finding
from ..predict.dialects import KernelRecord, read_kernel_table
from ..predict.files import read_table
from ..predict.rows import load_named_chip, report_assumed_chip
from .anchor_run import AnchorResult, AnchorRun
from .families import StepRunner, fit_kernel_families, fit_network_families
from .fitting import FitResult
from .network_fit import HeldOutNetwork, fit_networks
from .network_intervals import compute_network_intervals
from .network_samples import NetworkSample, build_network_samples
from .network_table import is_network_table, read_network_rows
from .profile import fit_profile
from .samples import Sample, build_kernel_samples
from .validation_errors import HeldOutStatistics, compute_validation_errors

DEFAULT_PROFILE, DEFAULT_DIRECTORY = Path("npuflow-profile.json"), Path("npuflow-fits")
MIN_ROW_COUNT = 5


class CalibrationResult(FlowResult):
    rows: int
    chip: str = ""  # set only for the profile of one chip
    output: str
    validation_errors: tuple[HeldOutStatistics, ...]
    anchor: AnchorResult | None = None

    def _adjust_json(self, fields: dict[str, Any]) -> dict[str, Any]:
        fields["errors"] = fields.pop("validation_errors")
        return fields


class _Measurements(NamedTuple):
    kernels: list[Sample]
    networks: list[NetworkSample]
    findings: list[Finding]

    @property
    def row_count(self) -> int:
        return len(self.kernels) + len(self.networks)

    @property
    def chip_names(self) -> set[str]:
        return {sample.chip for sample in self.kernels} | {sample.chip_name for sample in self.networks}


class _Fits(NamedTuple):
    by_family: Mapping[str, Fit]
    kernel_results: list[FitResult]
    held_out_networks: list[HeldOutNetwork]


def _run_directly(_name: str, function: Any) -> Any:
    return function()


def _write_fits(directory: Path, text_by_name: dict[str, str], overwrite: bool) -> None:
    with write_user_files(directory, overwrite) as transaction:
        for name, text in text_by_name.items():
            (transaction.staging_directory / name).write_text(text + "\n", "utf-8")


def _write_profile(path: Path, chip: Chip, fit: Fit, overwrite: bool) -> None:
    profile = Profile(format_version=PROFILE_VERSION, chip=chip.name, fit=fit)
    _write_fits(path.parent, {path.name: profile.model_dump_json()}, overwrite)


def _check_profile_path(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"--output {path} does not end in .json, as a chip profile must. Rename it."
        )
    if path.exists():
        try:
            read_profile(path)
        except InvalidInputError:
            raise InvalidInputError(
                ErrorCode.OUTPUT_NOT_EMPTY,
                f"--output {path} exists and is not a chip profile. Choose another file.",
            ) from None


def _check_fit_directory(directory: Path) -> None:
    if directory.suffix or (directory.exists() and not directory.is_dir()):
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            f"The tables cover several chips, so --output {directory} must be a directory. "
            "For one chip's profile, pass --soc_version.",
        )


def _report_unused_rows(
    records: Sequence[KernelRecord], soc_version: str | None, kernel_count: int, network_count: int
) -> Iterator[Finding]:
    """`kernel_count` and `network_count` are the numbers of rows that are not fitted."""
    yield from report_assumed_chip(records, soc_version)
    if kernel_count:
        reasons = "have no operands or no time, ran on the AI CPU, or come from another chip"
        yield Finding(
            ErrorCode.ROWS_UNUSED, "note", f"{kernel_count:,} rows were not fitted: they {reasons}."
        )
    if network_count:
        message = (
            f"{network_count:,} latencies were not fitted: they come from another chip, are neither float16 "
            "nor int8, or have no graph. To fit a model, name its ONNX file in the column graph."
        )
        yield Finding(ErrorCode.ROWS_UNUSED, "note", message)


def _read_measurements(paths: Sequence[Path], soc_version: str | None, step: StepRunner) -> _Measurements:
    network_paths = [path for path in paths if path.is_file() and is_network_table(read_table(path))]
    tables = [read_kernel_table(path) for path in paths if path not in network_paths]
    kernels = step(
        "describe kernels",
        lambda: [sample for table in tables for sample in build_kernel_samples(table, soc_version)],
    )
    rows = [row for path in network_paths for row in read_network_rows(path)]
    chip_name = load_chip(soc_version).name if soc_version else None
    chip_rows = [
        (row, load_named_chip(row.chip))
        for row in rows
        if row.graph and (not chip_name or row.chip.casefold() == chip_name.casefold())
    ]
    networks = step("compile networks", lambda: build_network_samples(chip_rows)) if chip_rows else []
    records = [record for table in tables for record in table.records]
    findings = _report_unused_rows(
        records, soc_version, len(records) - len(kernels), len(rows) - len(networks)
    )
    measurements = _Measurements(kernels, networks, list(findings))
    if measurements.row_count < MIN_ROW_COUNT:
        raise InvalidInputError(
            ErrorCode.TOO_FEW_MEASUREMENTS,
            f"{', '.join(map(str, paths)) or 'No table'}: {measurements.row_count} rows have operands or a "
            f"graph, and a time on {soc_version or 'a known chip'}, and a fit needs {MIN_ROW_COUNT}. "
            "Profile a whole model at level 1 or above, or pass one latency with --run and --latency_ms.",
        )
    return measurements


def _add_network_intervals(fits: _Fits) -> _Fits:
    intervals = compute_network_intervals(fits.held_out_networks)
    return fits._replace(
        by_family={
            family: fit.model_copy(update={"spreads": {**fit.spreads, **intervals}})
            for family, fit in fits.by_family.items()
        }
    )


def _fit_families(measurements: _Measurements, step: StepRunner) -> _Fits:
    results = fit_kernel_families(measurements.kernels, step)
    fits, held_out = {family: result.fit for family, result in results.items()}, []
    if measurements.networks:
        network_result = step("fit networks", lambda: fit_network_families(measurements.networks, results))
        fits, held_out = {**fits, **network_result.fits}, network_result.held_out
    return _add_network_intervals(_Fits(fits, list(results.values()), held_out))


def _fit_chip(measurements: _Measurements, chip: Chip, step: StepRunner) -> _Fits:
    fit, results, held_out = parse_fit(chip.fit).model_copy(update={"sources": []}), [], []
    if measurements.kernels:
        results = [step(f"fit {chip.name}", lambda: fit_profile(measurements.kernels, chip))]
        fit = results[0].fit
    fits = {chip.fitted_family: fit}
    if measurements.networks:
        network_result = step(
            "fit networks", lambda: fit_networks(measurements.networks, lambda _: fits, is_own_card=True)
        )
        return _add_network_intervals(_Fits(network_result.fits, results, network_result.held_out))
    return _Fits(fits, results, held_out)


def _summarize_fits(measurements: _Measurements, fits: _Fits, output: Path) -> CalibrationResult:
    intervals = next(iter(fits.by_family.values())).spreads
    errors = compute_validation_errors(fits.kernel_results, fits.held_out_networks, intervals)
    return CalibrationResult(
        rows=measurements.row_count,
        output=str(output),
        validation_errors=errors,
        checks=("cross-validation",) if errors else (),
        flow_run_id=None,
    ).extend(measurements.findings)


def _calibrate_run(
    paths: Sequence[Path], run: AnchorRun, latency_ms: float | None, soc_version: str | None, step: StepRunner
) -> tuple[_Measurements, _Fits, AnchorResult]:
    """Fit the kernels of the capture, if any. Then anchor the run to `latency_ms` or to their sum."""
    chip, measured_us = run.chip, (latency_ms or 0) * 1e3
    measurements = _Measurements([], [], [])
    if paths:
        capture_us = run.read_capture_us(paths[0])
        measured_us = capture_us if latency_ms is None else measured_us
        measurements = _read_measurements(paths, soc_version or chip.name, step)
    fits = _fit_chip(measurements, chip, step)
    fit, anchor = step(
        "anchor", lambda: run.anchor_fit(fits.by_family[chip.fitted_family], measured_us, latency_ms is None)
    )
    if latency_ms is not None:
        sources = [*fit.sources, f"{latency_ms:g} ms for {run.directory.resolve().name}"]
        fit = fit.model_copy(update={"sources": sources})
    return measurements, fits._replace(by_family={chip.fitted_family: fit}), anchor


def _check_anchor_flags(paths: Sequence[Path], run: Path | None, latency_ms: float | None) -> None:
    if latency_ms is not None and not run:
        message = "--latency_ms needs --run, the directory that `npuflow run` wrote for the measured model."
        raise InvalidInputError(ErrorCode.BAD_FLAG, message)
    if run and (len(paths) > 1 or (not paths and latency_ms is None)):
        message = "--run needs one measurement of its model. Pass --latency_ms, or one op_summary file."
        raise InvalidInputError(ErrorCode.BAD_FLAG, message)


def calibrate_tables(
    paths: Sequence[Path],
    output: Path | None = None,
    soc_version: str | None = None,
    overwrite: bool = False,
    step: StepRunner = _run_directly,
    *,
    run: Path | None = None,
    latency_ms: float | None = None,
) -> CalibrationResult:
    """Fit the tables at `paths`. Rows of one chip give a profile, and rows of several a fit per family.

    The profile reproduces `latency_ms`, or else the capture at `paths`, for the run directory `run`.
    """
    _check_anchor_flags(paths, run, latency_ms)
    profile_path, anchor = output or DEFAULT_PROFILE, None
    if run:
        _check_profile_path(profile_path)
        chip = (anchor_run := AnchorRun(run, soc_version)).chip
        measurements, fits, anchor = _calibrate_run(paths, anchor_run, latency_ms, soc_version, step)
    elif len((measurements := _read_measurements(paths, soc_version, step)).chip_names) > 1:
        _check_fit_directory(directory := output or DEFAULT_DIRECTORY)
        fits = _fit_families(measurements, step)
        texts = {get_fit_file_name(family): fit.model_dump_json() for family, fit in fits.by_family.items()}
        _write_fits(directory, texts, overwrite)
        return _summarize_fits(measurements, fits, directory)
    else:
        _check_profile_path(profile_path)
        chip = load_chip(soc_version or min(measurements.chip_names))
        fits = _fit_chip(measurements, chip, step)
    _write_profile(profile_path, chip, fits.by_family[chip.fitted_family], overwrite)
    result = _summarize_fits(measurements, fits, profile_path)
    return result.replace(chip=chip.name, anchor=anchor, rows=result.rows + (latency_ms is not None))
