"""Parses the kernel table and each profiler's export into one record type."""

import json
import unicodedata
from collections.abc import Sequence
from math import isfinite, nan
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ....data.errors import ErrorCode, InvalidInputError
from .files import find_export, read_table
from .operands import MISSING_VALUES


class KernelRecord(NamedTuple):
    """The columns that a prediction depends on."""

    chip: str
    op_type: str
    input_shapes: str
    input_dtypes: str
    input_formats: str
    output_shapes: str
    output_dtypes: str
    output_formats: str
    attributes: str
    timing: str
    name: str = ""  # only of a compiled graph's kernel, whose name lists the nodes that it fuses


class KernelTable(NamedTuple):
    table: pa.Table  # as it was read
    records: list[KernelRecord]
    measured_us: list[float]  # NaN if the row has no valid time
    sources: list[str]  # the capture that each row comes from


_COLUMN_ALIASES = {
    "op_type": ("op_type", "OP Type", "Type"),
    "input_dtypes": ("input_dtypes", "Input Data Types"),
    "output_dtypes": ("output_dtypes", "Output Data Types"),
}
_DURATION_COLUMNS = ("median_us", "Task Duration(us)", "Duration(us)", "task_time(us)", "measured_us")
NAME_COLUMNS = ("Op Name", "Name", "kernel_name")
# MindSpore's 2022 releases wrote the name of the preceding member of the dtype enum.
_SHIFTED_TYPES = {
    "BEGIN": "bool", "BOOL": "int32", "INT": "int8", "INT8": "int16", "INT16": "int32", "INT32": "int64",
    "UINT": "uint8", "UINT8": "uint16", "UINT16": "uint32", "UINT32": "uint64", "FLOAT": "float16",
    "FLOAT16": "float32",
}  # fmt: skip


def _normalize_column_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace(" ", "").replace("_", "")


def read_text_column(table: pa.Table, names: Sequence[str]) -> list[str] | None:
    """Return the cells of the first column in `names` that `table` has, or None."""
    indices = {_normalize_column_name(name): index for index, name in enumerate(table.column_names)}
    index = next(
        (indices[_normalize_column_name(name)] for name in names if _normalize_column_name(name) in indices),
        None,
    )
    if index is None:
        return None
    cells = ("" if cell is None else str(cell) for cell in table.column(index).to_pylist())
    return ["" if cell in MISSING_VALUES else cell for cell in cells]


def _parse_duration(text: str, unit: float, decimal_comma: bool) -> float:
    """Return NaN unless `text` is a positive number. It may have thousands separators."""
    try:
        value = float(text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", ""))
    except ValueError:
        return nan
    return value * unit if isfinite(value) and value > 0 else nan


def parse_durations(texts: Sequence[str], unit: float = 1) -> list[float]:
    """Parse a column of times, scaled by `unit`. The majority of cells decides the decimal separator."""
    comma_count, point_count = (
        sum(text.rfind(separator) > text.rfind(other) for text in texts) for separator, other in (",.", ".,")
    )
    return [_parse_duration(text, unit, comma_count > point_count) for text in texts]


def _parse_kernel_table(table: pa.Table, path: Path) -> KernelTable:
    empty_column = [""] * len(table)
    columns = {
        field: read_text_column(table, _COLUMN_ALIASES.get(field, (field,))) for field in KernelRecord._fields
    }
    names = read_text_column(table, NAME_COLUMNS)
    has_task_rows = (
        columns["input_shapes"] is not None or read_text_column(table, _DURATION_COLUMNS) is not None
    )
    if (columns["op_type"] is None and names is None) or not has_task_rows:
        raise InvalidInputError(
            ErrorCode.BAD_KERNEL_TABLE,
            f"{path} is not a table of kernels: it needs an op type and input shapes for each. Pass msprof's "
            "op_summary, PyTorch's kernel_details, MindSpore's framework_raw, or columns op_type and "
            "input_shapes.",
        )
    # Collectives and tasks without operands have a name, and often no type.
    types = zip(columns["op_type"] or empty_column, names or empty_column, strict=True)
    columns["op_type"] = [name if op_type in ("", "0") else op_type for op_type, name in types]
    if states := read_text_column(table, ("OP State",)):
        columns["timing"] = ["graph" if state == "static" else "task" for state in states]
    elif not columns["timing"] and (models := read_text_column(table, ("Model Name",))):
        columns["timing"] = ["graph" if model else "task" for model in models]
    timings = zip(names or empty_column, columns["timing"] or empty_column, strict=True)
    columns["name"] = [name if timing == "graph" else "" for name, timing in timings]
    records = [
        KernelRecord(*cells)
        for cells in zip(*(column or empty_column for column in columns.values()), strict=True)
    ]
    measured = parse_durations(read_text_column(table, _DURATION_COLUMNS) or empty_column)
    return KernelTable(
        table, records, measured, read_text_column(table, ("source",)) or [path.name] * len(table)
    )


def _parse_mindspore_record(op_type: str, info: str, has_shifted_types: bool) -> KernelRecord:
    try:
        port_infos = json.loads(info)
        fields = []
        for side in ("input", "output"):
            ports = [port for name, port in port_infos.items() if name.startswith(side)]
            labels = [port["data_type"].removeprefix("NUMBER_TYPE_") for port in ports]
            dtypes = [_SHIFTED_TYPES.get(label, "bool") for label in labels] if has_shifted_types else labels
            fields += [[port["shape"] for port in ports], dtypes, [port["format"] for port in ports]]
        texts = [";".join(field) for field in fields]
    except ValueError, KeyError, TypeError, AttributeError:
        texts = [""] * 6
    return KernelRecord._make(("", op_type, *texts, "", "task", ""))


def _read_sibling_table(path: Path, pattern: str) -> pa.Table | None:
    paths = sorted(path.parent.glob(pattern))
    if len(paths) > 1:
        raise InvalidInputError(
            ErrorCode.BAD_KERNEL_TABLE,
            f"Both {paths[0]} and {paths[1]} match {path}. Put each pair in its own directory.",
        )
    return read_table(paths[0]) if paths else None


def _index_by_op_name(table: pa.Table | None, column: str) -> dict[str, str]:
    if table is None:
        return {}
    return dict(
        zip(
            read_text_column(table, ("full_op_name",)) or [],
            read_text_column(table, (column,)) or [],
            strict=False,
        )
    )


def _parse_mindspore_table(table: pa.Table, path: Path) -> KernelTable:
    """Join MindSpore's operand file and its file of times in milliseconds. `table` is either of them."""
    if "op_info" in table.column_names:
        operand_table, time_table = table, _read_sibling_table(path, "aicore_intermediate*detail*.csv*")
    else:
        operand_table, time_table = _read_sibling_table(path, "framework_raw*.csv*"), table
    types = _index_by_op_name(operand_table, "op_type")
    infos = _index_by_op_name(operand_table, "op_info")
    times = _index_by_op_name(time_table, "execution_time")
    if not infos:
        raise InvalidInputError(
            ErrorCode.BAD_KERNEL_TABLE,
            f"{path} has no operands. Put MindSpore's framework_raw file in the same directory.",
        )
    has_shifted_types = any('NUMBER_TYPE_FLOAT"' in info for info in infos.values()) and not any(
        "FLOAT32" in info for info in infos.values()
    )
    names = read_text_column(table, ("full_op_name",)) or []
    records = [
        _parse_mindspore_record(types.get(name, name), infos.get(name, ""), has_shifted_types)
        for name in names
    ]
    measured = parse_durations([times.get(name, "") for name in names], 1e3)
    return KernelTable(table, records, measured, [path.name] * len(table))


def read_kernel_table(path: Path) -> KernelTable:
    """`path` is a table, or a profiler directory that contains one."""
    path = find_export(path) if path.is_dir() else path
    table = read_table(path)
    if not len(table):
        raise InvalidInputError(ErrorCode.BAD_KERNEL_TABLE, f"{path} has no rows. Export the profile again.")
    return (_parse_mindspore_table if "full_op_name" in table.column_names else _parse_kernel_table)(
        table, path
    )
