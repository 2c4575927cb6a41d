"""Inspects, verifies and simulates a run directory in its current state, which may be edited."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...data.chips.profiles import load_chip
from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.job import Job
from ...data.process.gc_control import disable_gc
from ...data.results import ORDERING_CHECK, PlanResult, RunResult
from ...data.storage.run_directory import (
    GEARS,
    SUMMARY,
    TABLES,
    Manifest,
    check_output_directory,
    get_relative_path,
    list_changed_files,
    locate_result,
    open_run,
    read_summary,
    write_run,
)
from ...data.storage.store import hash_directory
from ...data.tables.base import Tables, TableWriter
from ...data.tables.findings import Finding, Skipped
from ...data.tables.graph import Binding
from ...data.tables.plan_kind import PlanKind, detect_plan_kind
from ...data.tables.results import HostCopy, HostLaunch, InputSource, Outcome, Output, Span
from ..pipeline import BUDGET_FLAGS
from ..report.checks import assess_plan
from ..report.page.run_page import render_run_page
from ..report.stage import write_report
from ..report.summary import compute_plan_figures, summarize_plan
from ..stage import StageContext
from .sources import digest_input_files

if TYPE_CHECKING:
    from ..simulate.inputs import Samples
    from ..verify.edits import StoredPlan

# Relative to the largest value. Another order of a split sum, or another BLAS, changes results this much.
_TOLERANCES = {"origin": 1e-4, "fp32": 1e-4, "mixed_bfloat16": 8e-2}
_FP16_TOLERANCE = 1e-2


def _are_outputs_close(old: np.ndarray, new: np.ndarray, tolerance: float) -> bool:
    if old.dtype.kind != "f" or old.shape != new.shape:
        return np.array_equal(old, new)
    largest = float(np.abs(old[np.isfinite(old)]).max(initial=0))
    return np.allclose(new, old, rtol=0, atol=tolerance * largest, equal_nan=True)


def _write_empty_results(out: TableWriter) -> None:
    """Write the result tables of a plan that cannot be loaded."""
    out.write_rows(Outcome, [Outcome(ended=False, latency_us=0.0, memory_bytes=0, inputs="none")])
    out.write_rows(
        Skipped, [Skipped(check, "The program cannot be loaded.") for check in ("timing", "numerics")]
    )
    for row in (Span, Output, HostLaunch, HostCopy):
        out.write_rows(row, [])


class RunOverview(RunResult):
    edited: tuple[str, ...] = ()
    tables: dict[str, int] = {}  # noqa: RUF012


class _Inputs(NamedTuple):
    samples: Samples | None
    source: InputSource
    are_stored: bool = False  # whether they are those of the stored run


class StoredRun:
    def __init__(self, directory: Path, manifest: Manifest | None = None, **options: Any) -> None:
        """`options` replace those of the stored job, where they are not None."""
        self.directory, self.manifest = directory, manifest or open_run(directory)
        overrides = {name: value for name, value in options.items() if value is not None}
        stored_options = self.manifest.job.model_dump(exclude={"input", "pure_data_type"})
        self.job, self.chip = Job.model_validate(stored_options | overrides), self.manifest.chip
        self.tables = Tables([directory / TABLES])
        # The manifest decides, because the user may have added or removed tables.
        self.plan_kind = detect_plan_kind(lambda name: get_relative_path(name) in self.manifest.files)
        if "soc_version" in overrides:
            if self.plan_kind is not PlanKind.VENDOR:
                message = (
                    f"{directory} was compiled for {self.chip.name}. Run the model again for another chip."
                )
                raise InvalidInputError(ErrorCode.BAD_FLAG, message)
            self.chip = load_chip(self.job.soc_version)

    @cached_property
    def plan(self) -> StoredPlan:
        """The plan to verify and simulate. In contrast, `tables` has the current files, for `inspect`."""
        from ..verify.edits import StoredPlan

        return StoredPlan(self.directory, self.manifest, self.plan_kind)

    def read_result(self) -> RunResult:
        """Return the result that was stored when the run was written."""
        result = locate_result(read_summary(self.directory / SUMMARY), self.directory.resolve())
        return assess_plan(result, self.manifest.job)

    def read_unedited_result(self) -> RunResult:
        """Return the stored result, or raise if a file of the run was edited."""
        for name in list_changed_files(self.directory, self.manifest):
            if name in self.manifest.files:
                message = f"{self.directory / name} was edited, so the run's figures are stale."
                advice = f"Run `npuflow simulate {self.directory}`, and compare its result."
                raise InvalidInputError(ErrorCode.EDITED_RUN, f"{message} {advice}")
        return self.read_result()

    def get_overview(self) -> RunOverview:
        edited = list_changed_files(self.directory, self.manifest)
        figures = compute_plan_figures(self.tables, self.job, self.chip)
        result = self.read_result()
        if result.gears:  # the tables are those of one gear
            figures = figures.replace(total_streams=result.total_streams, total_events=result.total_events)
        overview = result.convert_to(RunOverview, **figures.get_fields(), edited=edited)
        if not any(Path(name).parent.name == TABLES for name in edited):
            return overview
        reason = f"Tables were edited after the run. Run `npuflow verify {self.directory}`."
        return overview.extend(skipped=[Skipped(ORDERING_CHECK, reason)], checks=())

    def run_verifier(self, samples: Samples | None) -> tuple[list[Finding], list[Skipped]]:
        plan = self.plan
        findings = [*plan.load_errors, *plan.check_constants(), *plan.report_description_edits()]
        if plan.load_errors or plan.kernel_errors or plan.lost_graph_tables:
            edited_tables = ", ".join(sorted(plan.edited_tables))
            return findings, [Skipped(ORDERING_CHECK, f"The edits to {edited_tables} prevent it.")]
        if self.plan_kind is PlanKind.VENDOR:
            from ..vendor.verify import verify_plan

            program_findings, skipped = verify_plan(plan.tables, self.job, self.chip)
        else:
            from ..verify.stage import verify_plan

            # An input determines the program of a plan with dynamic shapes.
            arrays = samples.load_sample(0) if samples and self.plan_kind is PlanKind.DYNAMIC_SHAPES else None
            program_findings, skipped = verify_plan(plan.tables, self.job, self.chip, arrays)
        return findings + program_findings, skipped

    @disable_gc()
    def verify_plan(self) -> PlanResult:
        samples = self.load_inputs().samples if self.plan_kind is PlanKind.DYNAMIC_SHAPES else None
        result = summarize_plan(self.plan.tables, self.job, self.chip, *self.run_verifier(samples))
        if not any(name.startswith(f"{GEARS}/") for name in self.manifest.files):
            return result
        from .gear_totals import check_gear_totals
        from .gears import merge_gear_results

        budgets = self.job.model_dump(include=set(BUDGET_FLAGS))
        results = {
            gear.gear: result
            if gear.path == "."
            else StoredRun(self.directory / GEARS / str(index), **budgets).verify_plan()
            for index, gear in enumerate(self.read_result().gears)
        }
        result = merge_gear_results(result, results).replace(verified_gears=list(results))
        return check_gear_totals(result, results.values(), self.job, self.chip)

    def load_inputs(self) -> _Inputs:
        from ..simulate.dynamic_aipp import read_plan_inputs
        from ..simulate.inputs import read_input_files

        if self.plan_kind is PlanKind.VENDOR or self.plan.load_errors:
            return _Inputs(None, "none")
        bindings = [
            binding for binding in self.plan.tables.read_rows(Binding) if binding.direction == "input"
        ]
        if self.job.input or self.job.pure_data_type:
            digest_input_files(self.job.input_paths)  # rejects a missing or unreadable file
            return _Inputs(*read_plan_inputs(self.plan.tables, self.job))
        source = self.plan.tables.read_rows(Outcome)[0].inputs
        paths = sorted(
            (self.directory / "inputs").glob("[0-9]*_*"),
            key=lambda path: (len(path.name.split("_")[0]), path),
        )
        samples = None if source == "none" else read_input_files(bindings, paths)
        return _Inputs(samples, source, are_stored=True)

    def compare_outputs(self, results: Tables) -> list[Finding]:
        tolerance, findings = _TOLERANCES.get(self.job.precision_mode_v2, _FP16_TOLERANCE), []
        for output in results.read_rows(Output):
            stored_path = self.directory / output.path
            if stored_path.is_file() and not _are_outputs_close(
                np.load(stored_path), np.load(results.directories[-1] / output.path), tolerance
            ):
                message = (
                    f"Output {output.name!r} differs from the stored run's, for the same inputs. "
                    "Run `npuflow verify` for the cause."
                )
                findings.append(Finding(ErrorCode.OUTPUT_DIFFERS, "error", message))
        return findings

    def _run_simulator(self, context: StageContext, inputs: _Inputs) -> list[Finding]:
        from ...simulator.ops.base import Invalid
        from ..simulate.stage import simulate_plan
        from ..vendor.simulate import time_plan

        # An op's rules raise these for an edited kernel, which is already reported.
        kernel_exceptions = (Invalid, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
        if not self.plan.load_errors:
            with suppress(*kernel_exceptions if self.plan.kernel_errors else ()):
                if self.plan_kind is PlanKind.VENDOR:
                    return time_plan(context)
                return simulate_plan(context, inputs.samples, inputs.source)
        _write_empty_results(context.out)
        return []

    @disable_gc()
    def simulate_plan(self) -> RunResult:
        """Verify and simulate the plan into a new run directory. This one is left unchanged."""
        if self.job.output:
            check_output_directory(self.job.output, self.job.overwrite)
        inputs = self.load_inputs()
        plan_findings, plan_skipped = self.run_verifier(inputs.samples)
        with TemporaryDirectory() as temporary_directory:
            out = TableWriter(Path(temporary_directory))
            context = StageContext(self.job, self.chip, self.plan.tables, out)
            findings = self._run_simulator(context, inputs)
            results = Tables([*self.plan.tables.directories, out.directory])
            findings += plan_findings + (self.compare_outputs(results) if inputs.are_stored else [])
            skipped = [*plan_skipped, *results.read_rows(Skipped)]
            result = write_report(StageContext(self.job, self.chip, results, out), findings, skipped)
            result = assess_plan(result, self.job)
            result_files = {
                get_relative_path(name): out.directory / name for name in hash_directory(out.directory)
            }
            compiled_digests = {
                name: digest
                for name, digest in self.plan.compiled_digests.items()
                if name not in result_files
            }
            stem = f"{self.directory.resolve().name}-simulated"
            files = self.plan.list_files(result_files)
            page = render_run_page(result, self.job.model_path.name, files)
            return write_run(self.job, self.chip, files, result, page, stem, compiled_digests)
