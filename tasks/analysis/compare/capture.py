"""Reads the kernels of one iteration of each model in a profiler capture."""

from collections import defaultdict
from math import isnan
from pathlib import Path
from statistics import median, median_low
from typing import NamedTuple

from ....data.errors import ErrorCode, InvalidInputError
from ....simulator.ops.work import StoredTensor
from ..predict.dialects import NAME_COLUMNS, KernelRecord, read_kernel_table, read_text_column
from ..predict.files import find_export, read_table
from ..predict.operands import parse_operands


class CapturedKernel(NamedTuple):
    name: str
    op: str
    original_ops: tuple[str, ...]  # from the fusion_op file
    inputs: tuple[StoredTensor, ...]  # empty if the capture has no operands
    outputs: tuple[StoredTensor, ...]
    measured_us: float  # the median over the iterations


class CapturedModel(NamedTuple):
    name: str
    iteration_count: int
    kernels: list[CapturedKernel]


class Capture(NamedTuple):
    path: Path
    fusion_path: Path | None
    models: list[CapturedModel]
    untimed_row_count: int


def _find_fusion_file(path: Path) -> Path | None:
    """Return the fusion_op file beside `path`. Of several, return the one with the same suffix."""
    paths = sorted(path.parent.glob("fusion_op*.csv*"))
    if len(paths) < 2:
        return next(iter(paths), None)
    if (sibling := path.with_name(path.name.replace("op_summary", "fusion_op"))) in paths:
        return sibling
    raise InvalidInputError(
        ErrorCode.BAD_KERNEL_TABLE,
        f"Both {paths[0]} and {paths[1]} are beside {path}. Put each capture in its own directory.",
    )


def _read_original_ops(path: Path) -> dict[str, tuple[str, ...]]:
    """Return the source nodes of each fused kernel, by kernel name."""
    table = read_table(path)
    names, members = (read_text_column(table, (column,)) for column in ("Fusion Op", "Original Ops"))
    if names is None or members is None:
        raise InvalidInputError(
            ErrorCode.BAD_KERNEL_TABLE,
            f"{path} lacks the column Fusion Op or Original Ops. Export it again, or remove it.",
        )
    return {name: tuple(filter(None, text.split(";"))) for name, text in zip(names, members, strict=True)}


def _parse_record_operands(record: KernelRecord) -> tuple[tuple[StoredTensor, ...], tuple[StoredTensor, ...]]:
    """Return the inputs and the outputs, or no operands if their shapes are dynamic or invalid."""
    try:
        inputs = parse_operands(record.input_shapes, record.input_dtypes, record.input_formats)
        return inputs, parse_operands(record.output_shapes, record.output_dtypes, record.output_formats)
    except InvalidInputError:
        return (), ()


def _merge_iterations(
    model_name: str,
    durations: dict[tuple[str, KernelRecord], list[float]],
    original_ops: dict[str, tuple[str, ...]],
) -> CapturedModel:
    """Most kernels run once per iteration, so the median of the row counts is the number of iterations."""
    iteration_count = median_low(map(len, durations.values()))
    kernels = []
    for (name, record), times in durations.items():
        operands = _parse_record_operands(record)
        kernel = CapturedKernel(name, record.op_type, original_ops.get(name, ()), *operands, median(times))
        kernels += [kernel] * max(1, round(len(times) / iteration_count))
    return CapturedModel(model_name, iteration_count, kernels)


def read_capture(path: Path) -> Capture:
    """`path` is a profiler's table of kernels, or a directory that contains one."""
    path = find_export(path) if path.is_dir() else path
    rows = read_kernel_table(path)
    empty_column = [""] * len(rows.records)
    names = read_text_column(rows.table, NAME_COLUMNS) or empty_column
    model_names = read_text_column(rows.table, ("Model Name", "Model ID")) or empty_column
    durations: dict[str, dict[tuple[str, KernelRecord], list[float]]] = defaultdict(lambda: defaultdict(list))
    for model_name, name, record, measured_us in zip(
        model_names, names, rows.records, rows.measured_us, strict=True
    ):
        if not isnan(measured_us):
            durations[model_name][name, record].append(measured_us)
    if not durations:
        raise InvalidInputError(
            ErrorCode.BAD_KERNEL_TABLE,
            f"{path} has no row with a positive duration. Pass msprof's op_summary file, which has the "
            "column Task Duration(us).",
        )
    fusion_path = _find_fusion_file(path)
    original_ops = _read_original_ops(fusion_path) if fusion_path else {}
    models = [_merge_iterations(name, times, original_ops) for name, times in durations.items()]
    return Capture(path, fusion_path, models, sum(map(isnan, rows.measured_us)))
