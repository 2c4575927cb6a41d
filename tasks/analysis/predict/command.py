"""`npuflow predict`: predicts each row's time and compares it with the measured time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import isnan
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ....data.errors import ErrorCode, InvalidInputError
from ....data.results import Record, Result
from ....data.storage.user_files import write_user_files
from ....data.tables.findings import Finding, Skipped
from .comparison import (
    ErrorStatistics,
    TimeComparison,
    compute_error_statistics,
    group_by_label,
    render_error_page,
)
from .dialects import KernelTable, read_kernel_table
from .prediction import UNKNOWN_OP, Prediction, predict_records
from .rows import report_assumed_chip

_MAX_LISTED_OPS = 12


class _OpLabel(Record):
    op: str


class OpErrorStatistics(ErrorStatistics, _OpLabel):
    """The error over the rows of one op type."""


class PredictionResult(Result):
    rows: int
    priced_rows: int
    predicted_us: float | None
    bases: dict[str, int]
    error: ErrorStatistics | None
    error_by_op: tuple[OpErrorStatistics, ...]
    output: str | None
    plot: str | None


def _report_unpredicted_rows(kernels: KernelTable, predictions: list[Prediction]) -> Iterator[Finding]:
    ops_by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for record, prediction in zip(kernels.records, predictions, strict=True):
        if prediction.note:
            ops_by_reason[prediction.note if prediction.predicted_us is None else UNKNOWN_OP][
                record.op_type
            ] += 1
    for reason, counts in ops_by_reason.items():
        names = ", ".join(f"{op or 'unnamed'} ({count})" for op, count in counts.most_common(_MAX_LISTED_OPS))
        if len(counts) > _MAX_LISTED_OPS:
            names += f" and {len(counts) - _MAX_LISTED_OPS} more"
        if reason == UNKNOWN_OP:
            message = f"Unknown op types, estimated from their operands and marked extrapolated: {names}."
            yield Finding(ErrorCode.UNKNOWN_OP, "warning", message)
        else:
            message = f"No prediction for {counts.total():,} of the rows, because {reason}: {names}."
            if counts.total() == len(predictions) and "no operands" in reason:
                message += " Profile at level 1 or above to record them."
            yield Finding(ErrorCode.UNPRICED_OP, "warning", message)


def _append_predictions(kernels: KernelTable, predictions: list[Prediction]) -> pa.Table:
    columns = dict(zip(Prediction._fields, zip(*predictions, strict=True), strict=True))
    columns["measured_us"] = tuple(
        None if isnan(measured_us) else measured_us for measured_us in kernels.measured_us
    )
    table = kernels.table.drop_columns([name for name in columns if name in kernels.table.column_names])
    for name, column in columns.items():
        table = table.append_column(
            name, pa.array(column, pa.float64() if name.endswith("_us") else pa.string())
        )
    return table


def _check_output(output: Path, table: Path) -> None:
    if output.suffix.lower() != ".parquet" or output.is_dir():
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"--output {output} is not a Parquet file name. Use the suffix .parquet."
        )
    if output.resolve() == table.resolve():
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"--output {output} is the input table. Choose another file."
        )


def predict_table(
    table: Path, output: Path | None = None, soc_version: str | None = None, overwrite: bool = False
) -> PredictionResult:
    """Predict the rows of `table`. Write them to `output`, with an error plot if any has a measured time."""
    if output:
        _check_output(output, table)
    kernels = read_kernel_table(table)
    predictions = predict_records(kernels.records, soc_version)
    predicted_rows = [
        (record, measured_us, prediction)
        for record, measured_us, prediction in zip(
            kernels.records, kernels.measured_us, predictions, strict=True
        )
        if prediction.basis
    ]
    comparisons = [
        TimeComparison(
            record.op_type, measured_us, prediction.predicted_us, prediction.low_us, prediction.high_us
        )
        for record, measured_us, prediction in predicted_rows
        if prediction.predicted_us is not None
        and prediction.low_us is not None
        and prediction.high_us is not None
        and not isnan(measured_us)
    ]
    plot = output.with_suffix(".errors.html") if output and comparisons else None
    findings = [
        *report_assumed_chip(kernels.records, soc_version),
        *_report_unpredicted_rows(kernels, predictions),
    ]
    if 0 < len(comparisons) < len(predicted_rows):
        message = (
            f"{len(predicted_rows) - len(comparisons):,} rows have no valid time and are not in the errors."
        )
        findings.append(Finding(ErrorCode.TIME_MISSING, "note", message))
    unpriced_count = len(predictions) - len(predicted_rows)
    reason = (
        f"{unpriced_count:,} of the {len(predictions):,} rows have no prediction, and are not in the total."
    )
    fields = {
        "rows": len(predictions),
        "priced_rows": len(predicted_rows),
        "predicted_us": sum(prediction.predicted_us or 0 for _, _, prediction in predicted_rows)
        if predicted_rows
        else None,
        "bases": dict(Counter(prediction.basis for _, _, prediction in predicted_rows).most_common()),
        "error": compute_error_statistics(comparisons) if comparisons else None,
        "error_by_op": [
            compute_error_statistics(members).convert_to(OpErrorStatistics, op=op)
            for op, members in group_by_label(comparisons).items()
        ],
        "output": output and str(output),
        "plot": plot and str(plot),
        "findings": findings,
        "checks": ["timing"] if predicted_rows else [],
        "skipped": [Skipped("timing", reason)] if unpriced_count else [],
    }
    result = PredictionResult.model_validate(fields)
    if output:
        with write_user_files(output.parent, overwrite) as transaction:
            pq.write_table(
                _append_predictions(kernels, predictions), transaction.staging_directory / output.name
            )
            if plot:
                (transaction.staging_directory / plot.name).write_bytes(
                    render_error_page(comparisons, table.name, result)
                )
    return result
