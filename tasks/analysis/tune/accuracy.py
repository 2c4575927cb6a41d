"""Compares the outputs of candidates with those of float32, by the criteria of `npuflow accuracy`."""

from collections import defaultdict
from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

from ....data.errors import InvalidInputError
from ....data.options.job import Job
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ....data.storage.store import Store, compute_digest
from ...execution.runner import UnsavedRun
from ...simulate.dynamic_aipp import read_plan_inputs
from ..accuracy.analysis import FLOAT32_OPTIONS, analyze_accuracy
from ..accuracy.command import DEFAULT_TRIAL_COUNT
from ..accuracy.metrics import compare_output
from ..accuracy.trials import VALUE_DEPENDENT_ERROR_CODES
from .results import AccuracyCheck
from .settings import Selection, apply_selection
from .trials import JobRunner


def _create_unchecked(reason: str) -> AccuracyCheck:
    return AccuracyCheck(status="unchecked", reason=reason, distance=None)


NO_INPUT = _create_unchecked("No input was given. Pass --input.")


def _select_value_settings(selection: Selection) -> Selection:
    """A verified plan computes the same values with any streams, padding or declared batch size."""
    return tuple(setting for setting in selection if setting.affects_values)


def _load_outputs(run: UnsavedRun) -> list[tuple[str, list[np.ndarray]]]:
    """Return the name of each output, with its array in each sample."""
    arrays = defaultdict(list)
    for output in run.result.outputs:
        arrays[output.name].append(np.load(run.files[output.path], mmap_mode="r"))
    return list(arrays.items())


def _compare_runs(run: UnsavedRun, reference: UnsavedRun) -> AccuracyCheck:
    if not run.result.outputs:
        reason = f"The run with the input did not complete. {run.result.explain_verdict()}"
        return AccuracyCheck(status="failed", reason=reason, distance=None)
    failures, distances, has_values = [], [], False
    for (name, arrays), (_, expected_arrays) in zip(
        _load_outputs(run), _load_outputs(reference), strict=True
    ):
        for actual, expected in zip(arrays, expected_arrays, strict=True):
            if expected.size and expected.dtype.kind == "f" and np.isnan(expected).all():
                return _create_unchecked(f"Output {name!r} is NaN in float32. Pass other input data.")
            has_values |= expected.size > 0
            metrics = compare_output(actual, expected, expected.shape[:1] == (reference.result.batch_size,))
            failures += (
                [f"Output {name!r} differs from float32: {metrics.failure}."] if metrics.failure else []
            )
            distances += [metrics.distance] if isfinite(metrics.distance) else []
    if not has_values and not failures:
        return _create_unchecked("Every output is empty in float32. Pass other input data.")
    return AccuracyCheck(
        status="failed" if failures else "passed",
        reason=next(iter(failures), ""),
        distance=max(distances, default=None),
    )


class AccuracyChecker:
    """Runs the user's samples. Selections that compute the same values share one check."""

    def __init__(self, job: Job, runner: JobRunner, scratch_directory: Path) -> None:
        """`job` is the baseline with its input. `scratch_directory` has the configuration files."""
        self._job, self._runner, self._directory = job, runner, scratch_directory
        self._checks: dict[Selection, AccuracyCheck] = {}
        self._reference = runner.run_job(job.model_copy(update=FLOAT32_OPTIONS))
        samples, _ = read_plan_inputs(self._reference.tables, self._reference.job)
        assert samples
        self._samples, self._input_names = samples, [binding.name for binding in samples.bindings]

    def load_first_sample(self) -> dict[str, np.ndarray]:
        return dict(zip(self._input_names, self._samples.load_sample(0), strict=True))

    def get_check(self, selection: Selection) -> AccuracyCheck | None:
        return self._checks.get(_select_value_settings(selection))

    def _write_samples(self, selection: Selection) -> str:
        """Return the --input for `selection`: a directory per input, whose samples fill any batch size."""
        root = Path(mkdtemp(dir=self._directory))
        directories = [root / str(index) for index in range(len(self._input_names))]
        for sample_index in range(len(self._samples.names)):
            arrays = self._samples.load_sample(sample_index)
            for name, array, directory in zip(self._input_names, arrays, directories, strict=True):
                for setting in selection:
                    array = setting.convert_input(name, array) if setting.convert_input else array
                directory.mkdir(exist_ok=True)
                np.save(directory / f"{sample_index:08}.npy", array)
        return ",".join(map(str, directories))

    def _create_jobs(self, selection: Selection) -> tuple[Job, Job]:
        """Return the job of `selection`, and the float32 job that has the same outputs."""
        job = apply_selection(self._job, selection, self._directory)
        if any(setting.convert_input or setting.overrides_batch_size for setting in selection):
            job = job.model_copy(update={"input": self._write_samples(selection), "pure_data_type": None})
        return job, self._job.model_copy(update=FLOAT32_OPTIONS | {"out_nodes": job.out_nodes})

    def check_selections(self, selections: Iterable[Selection]) -> None:
        jobs: dict[Selection, tuple[Job, Job]] = {}
        for selection in dict.fromkeys(map(_select_value_settings, selections)):
            flags = {flag for setting in selection for flag in setting.flags if not setting.convert_input}
            if "quantization" in flags:
                reason = "The estimate has no calibrated scales. Run `npuflow accuracy` on AMCT's model."
                self._checks[selection] = _create_unchecked(reason)
            elif "insert_op_conf" in flags:
                reason = "--input does not determine the pixels. Run `npuflow accuracy` with an image."
                self._checks[selection] = _create_unchecked(reason)
            elif selection not in self._checks:
                jobs[selection] = self._create_jobs(selection)
        runs = self._runner.run_jobs([job for pair in jobs.values() for job in pair])
        for selection, run, reference in zip(jobs, runs[::2], runs[1::2], strict=True):
            if isinstance(reference, InvalidInputError) or not reference.result.outputs:
                check = _create_unchecked(
                    "The float32 reference run did not complete. Try `npuflow accuracy`."
                )
            elif not isinstance(run, InvalidInputError):
                check = _compare_runs(run, reference)
            elif run.code in VALUE_DEPENDENT_ERROR_CODES:
                check = AccuracyCheck(status="failed", reason=run.message, distance=None)
            else:
                check = _create_unchecked(run.message.replace(f"{self._directory}/", ""))
            self._checks[selection] = check

    def find_keep_dtype_list(self, store: Store) -> str:
        """Return the content of a --keep_dtype file with which the baseline passes, or "" if none does."""
        reference = self._reference

        def write_list(directory: Path) -> None:
            with TemporaryDirectory(dir=self._directory) as scratch:
                plan = reference.job, reference.tables, reference.result
                analysis = analyze_accuracy(self._job, *plan, Path(scratch), DEFAULT_TRIAL_COUNT)
                path = analysis.files.get(KEEP_DTYPE_FILE)
                (directory / KEEP_DTYPE_FILE).write_bytes(path.read_bytes() if path else b"")

        (run,) = self._runner.run_jobs([self._job])
        stage_keys = [
            entry.pipeline.stages["simulate"].artifact.key
            for entry in (reference, run)
            if not isinstance(entry, InvalidInputError)
        ]
        key = compute_digest(stage_keys, self._job.model_dump(mode="json"))
        if not store.find_artifact("keep_dtype", key):
            store.publish_artifact("keep_dtype", key, write_list)
        return (store.get_directory("keep_dtype", key) / KEEP_DTYPE_FILE).read_text("utf-8")
