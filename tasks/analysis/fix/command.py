"""`npuflow check --fix`: rewrites a model, confirms its outputs, checks it and writes it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.job import Job
from ....data.results import COMPARISON_CHECK
from ....data.storage.store import Store
from ....data.storage.user_files import write_user_files
from ....data.tables.findings import Finding, Skipped
from ....data.vendor.reader import is_vendor_file
from ...execution.jobs import resolve_job
from ...execution.rank_jobs import check_single_device
from ...execution.runner import run_pipeline
from ..check.blockers import BLOCKER_CODES
from ..check.command import BlockedResult, CheckResult, check_job
from .confirmation import Confirmation, confirm_outputs
from .model_file import SourceModel, get_weights_name
from .results import BlockedFixResult, FixResult
from .rewriter import Change, rewrite_model


class _OutputsDifferError(Exception):
    """Discards the staged files. Its argument is the `Confirmation`."""


def _find_ingest_blocker(job: Job, store: Store) -> str | None:
    """Return why the model cannot be read, if it cannot. A missing or foreign file raises."""
    path = job.model_path
    if path.is_dir() or path.suffix.lower() == ".json" or (path.is_file() and is_vendor_file(path)):
        message = f"--fix rewrites only ONNX files, and {path} is not one. Remove --fix."
        raise InvalidInputError(ErrorCode.NOT_ONNX, message)
    try:
        run_pipeline(job, store, until="ingest")
    except InvalidInputError as error:
        if error.code not in BLOCKER_CODES:
            raise
        return error.message
    return None


def _check_output_path(path: Path, source_files: Collection[Path]) -> None:
    if path.suffix.lower() != ".onnx":
        raise InvalidInputError(ErrorCode.BAD_FLAG, f"--fix is {path}. Give a file name that ends in .onnx.")
    for target in filter(Path.exists, (path, path.with_name(get_weights_name(path)))):
        if any(source.exists() and source.samefile(target) for source in source_files):
            message = f"--fix would replace {target}, which is part of the input model. Use another name."
            raise InvalidInputError(ErrorCode.OUTPUT_EXISTS, message)


def _build_result(
    check: BlockedResult | CheckResult, confirmation: Confirmation, **report: Any
) -> BlockedFixResult | FixResult:
    report |= {
        "confirmed": not (confirmation.difference or confirmation.skip_reason),
        "sample_count": confirmation.sample_count,
        "max_error": confirmation.max_error,
    }
    result = check.convert_to(BlockedFixResult if isinstance(check, BlockedResult) else FixResult, fix=report)
    if confirmation.skip_reason:
        return result.extend(skipped=[Skipped(COMPARISON_CHECK, confirmation.skip_reason)])
    message = f"{confirmation.difference} No file was written. Export the model at opset 18 instead."
    findings = [Finding(ErrorCode.OUTPUT_DIFFERS, "error", message)] if confirmation.difference else []
    return result.extend(findings, checks=(*result.checks, COMPARISON_CHECK))


def fix_job(job: Job, path: Path) -> BlockedFixResult | FixResult:
    """Write the fixed model to `path` and check it. If nothing is written, check the original instead."""
    store = Store()
    job = resolve_job(job.model_copy(update={"output": None}), store)
    check_single_device(job, "check")
    if blocker := _find_ingest_blocker(job, store):
        unfixed = [Change(f"Cannot read the model: {blocker.rstrip('.')}")]
        confirmation = Confirmation(skip_reason="No fixed model was written.")
        return _build_result(check_job(job), confirmation, path=None, rewrites=(), unfixed=unfixed)
    source = SourceModel(job.model_path)
    _check_output_path(path, source.files.values())
    rewritten = rewrite_model(source.proto)
    try:
        with write_user_files(path.parent, job.overwrite, last_name=path.name, flag="--fix") as transaction:
            staged_path = transaction.staging_directory / path.name
            source.save_model(rewritten.proto, staged_path)
            confirmation = confirm_outputs(job, staged_path, rewritten, store)
            if confirmation.difference:
                raise _OutputsDifferError(confirmation)
            check = check_job(job.model_copy(update={"model": staged_path}))
    except _OutputsDifferError as error:
        return _build_result(check_job(job), *error.args, path=None, rewrites=(), unfixed=rewritten.unfixed)
    return _build_result(
        check, confirmation, path=str(path), rewrites=rewritten.rewrites, unfixed=rewritten.unfixed
    )
