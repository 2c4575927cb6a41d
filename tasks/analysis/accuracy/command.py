"""`npuflow accuracy`: runs a model, compares it with float32, and searches for a --keep_dtype list."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.results import ACCURACY_CHECK, RunResult
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ....data.storage.store import Store
from ....data.vendor.reader import is_vendor_file
from ...execution.candidates import ProgressCallback
from ...execution.jobs import compute_run, resolve_job, save_run
from ...execution.rank_jobs import check_single_device
from ...execution.runner import UnsavedRun
from .analysis import FLOAT32_OPTIONS, LAYER_TABLE_FILE, analyze_accuracy
from .trials import VALUE_DEPENDENT_ERROR_CODES

DEFAULT_TRIAL_COUNT = 30


class AccuracyRunResult(RunResult):
    layer_table: str | None
    keep_dtype: str | None


def _run_with_float32_fallback(job: Job, store: Store) -> UnsavedRun:
    """Run `job`, or run it in float32 if a value-dependent error stops it."""
    try:
        return compute_run(job, store)
    except InvalidInputError as error:
        if error.code not in VALUE_DEPENDENT_ERROR_CODES:
            raise
    return compute_run(job.model_copy(update=FLOAT32_OPTIONS), store)


def check_accuracy(
    job: Job, max_trials: int = DEFAULT_TRIAL_COUNT, on_progress: ProgressCallback | None = None
) -> AccuracyRunResult:
    """Compare `job` with float32 and write a run directory. `max_trials` limits the search's reruns."""
    store = Store()
    job = resolve_job(job, store)
    check_single_device(job, "accuracy")
    if is_vendor_file(job.model_path):
        raise InvalidInputError(
            ErrorCode.NOT_ONNX, f"{job.model} is already compiled, so it cannot be run. Pass the ONNX model."
        )
    if job.quantization:
        raise InvalidInputError(
            ErrorCode.BAD_FLAG,
            "--quantization int8 computes no outputs to compare. Remove it, and pass a quantized model.",
        )
    if not job.input and not job.pure_data_type:
        raise InvalidInputError(
            ErrorCode.NO_INPUT,
            "The accuracy comparison needs input data. Pass --input with data, or --pure_data_type random.",
        )
    run = _run_with_float32_fallback(job, store)
    executed_job = job.model_copy(update={flag: getattr(run.job, flag) for flag in FLOAT32_OPTIONS})
    with TemporaryDirectory(prefix=".accuracy-", dir=store.root.parent) as directory:
        analysis = analyze_accuracy(
            job, run.job, run.tables, run.result, Path(directory), max_trials, on_progress
        )
        result = run.result.replace(
            findings=(*analysis.findings, *run.result.findings),
            skipped=(*run.result.skipped, *analysis.skipped),
        )
        if analysis.section:
            result = result.replace(accuracy=analysis.section, checks=(*result.checks, ACCURACY_CHECK))
        result = save_run(
            executed_job, run._replace(files=run.files | analysis.files, result=result), "-accuracy"
        )
    layer_table, keep_dtype = (
        str(Path(result.run_folder, name)) if name in analysis.files else None
        for name in (LAYER_TABLE_FILE, KEEP_DTYPE_FILE)
    )
    return result.convert_to(AccuracyRunResult, layer_table=layer_table, keep_dtype=keep_dtype)
