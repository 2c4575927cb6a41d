"""Anchors a chip's fit to a measurement of the model in a run directory."""

from math import isfinite
from pathlib import Path

from ....data.chips.fit import Fit, parse_fit
from ....data.chips.profiles import Chip, load_chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.results import Record
from ....data.tables.plan_kind import PlanKind
from ....simulator.timing.timeline import Timeline
from ...execution.stored_runs import StoredRun
from ..compare.command import compare_with_capture
from .anchor import anchor_fit
from .network_samples import describe_timeline, time_plan

MAX_RATIO = 10  # between the measured and the predicted time
TOLERANCE = 0.005
MAX_CORRECTIONS = 6


class AnchorResult(Record):
    """Both times are latencies, or for a capture sums of task durations."""

    run: str
    measured_us: float
    predicted_us: float  # before the calibration


class AnchorRun:
    def __init__(self, directory: Path, soc_version: str | None) -> None:
        """`soc_version` is the profile to start from. The default is the shipped fit of the run's chip."""
        self.directory, self._run = directory, StoredRun(directory)
        self.chip: Chip = load_chip(soc_version or self._run.chip.name)
        if self.chip.name != self._run.chip.name:
            raise InvalidInputError(
                ErrorCode.BAD_FLAG,
                f"--run {directory} was compiled for {self._run.chip.name}, and --soc_version is "
                f"{self.chip.name}. Run the model again for the chip that you measured.",
            )
        if parse_fit(self.chip.fit).predates_added_terms:
            message = (
                f"--soc_version {soc_version} is a profile of npuflow 0.1.0, which --run cannot start from."
            )
            raise InvalidInputError(ErrorCode.BAD_FLAG, f"{message} Remove it, or calibrate it again.")
        if self._run.plan_kind is PlanKind.VENDOR:
            message = f"--run {directory} is the run of a vendor file. Run the ONNX model instead."
            raise InvalidInputError(ErrorCode.BAD_FLAG, message)
        stored_us = self._run.read_unedited_result().latency_us
        if not stored_us or abs(self._time_plan(self._run.chip.fit).latency_us / stored_us - 1) > TOLERANCE:
            raise InvalidInputError(
                ErrorCode.BAD_FLAG,
                f"The latency of --run {directory} is unknown, or depends on its inputs, on other devices or "
                "on another npuflow version. Run the model again on one device, without --input.",
            )

    def _time_plan(self, fit_text: str) -> Timeline:
        return time_plan(self._run.tables, self._run.job, self._run.chip.model_copy(update={"fit": fit_text}))

    def _predict_us(self, fit_text: str, is_task_sum: bool) -> float:
        timeline = self._time_plan(fit_text)
        if is_task_sum:
            return sum(span.end_us - span.start_us for span in timeline.list_spans() if span.op)
        return timeline.latency_us

    def read_capture_us(self, capture: Path) -> float:
        """Return the sum of the task durations of one iteration, or raise if it is of another model."""
        comparison = compare_with_capture(self.directory, capture)
        if comparison.skipped:
            message = f"{capture} is not a capture of --run {self.directory}. {comparison.skipped[0].reason}"
            raise InvalidInputError(ErrorCode.BAD_FLAG, message)
        return comparison.measured_us

    def anchor_fit(self, fit: Fit, measured_us: float, is_task_sum: bool) -> tuple[Fit, AnchorResult]:
        """Return `fit`, changed so that the run takes `measured_us`."""
        initial_us = self._predict_us(self.chip.fit, is_task_sum)
        times = f"The measured time is {measured_us / 1e3:g} ms, and {initial_us / 1e3:.4g} ms is predicted"
        if not (isfinite(measured_us) and 1 / MAX_RATIO <= measured_us / initial_us <= MAX_RATIO):
            raise InvalidInputError(
                ErrorCode.BAD_FLAG,
                f"{times}: they differ more than {MAX_RATIO} times. Check that --latency_ms is the time of "
                f"one batch in milliseconds, with the shapes and the chip of --run {self.directory}.",
            )
        network = describe_timeline(self._time_plan(fit.model_dump_json()))
        kernel_us, predicted_us = network.kernel_us, self._predict_us(fit.model_dump_json(), is_task_sum)
        # Concurrent kernels overlap, so the latency is not linear in their sum, and the target is corrected.
        for _ in range(MAX_CORRECTIONS):
            other_us = max(0.0, predicted_us - kernel_us)
            if not network.kernels or measured_us <= other_us:
                break
            kernel_us *= (measured_us - other_us) / (predicted_us - other_us)
            if kernel_us <= network.floor_us:
                break
            anchored_fit = anchor_fit(fit, self.chip.fitted_family, network, kernel_us)
            predicted_us = self._predict_us(anchored_fit.model_dump_json(), is_task_sum)
            if abs(predicted_us / measured_us - 1) < TOLERANCE:
                anchor = AnchorResult(
                    run=str(self.directory), measured_us=measured_us, predicted_us=initial_us
                )
                return anchored_fit, anchor
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            f"{times}. No change of the AI Core kernels' times reproduces it: the chip's peak rates or the "
            f"other tasks of --run {self.directory} prevent it. Check its shapes, precision and chip.",
        )
