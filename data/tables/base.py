"""Converts between typed rows and Parquet. A table's schema comes from its row class's annotations."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import ErrorCode, InvalidInputError
from .plan_kind import PlanKind, detect_plan_kind

Row = TypeVar("Row", bound=tuple[Any, ...])

NONE = -1
"""Means "no id". Nulls would turn id columns into floats in the tools that users edit tables with."""

_TABLE_NAMES: dict[type, str] = {}
_ARROW_SCALAR_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    bytes: pa.large_binary(),
}


def declare_table(name: str) -> Callable[[type[Row]], type[Row]]:
    """Declare a NamedTuple to be the row of the table `name`."""

    def register_row_type(row_type: type[Row]) -> type[Row]:
        _TABLE_NAMES[row_type] = name
        return row_type

    return register_row_type


def get_table_name(row_type: type) -> str:
    return _TABLE_NAMES[row_type]


def _to_arrow_type(annotation: Any) -> pa.DataType:
    if get_origin(annotation) is tuple:
        return pa.list_(_to_arrow_type(get_args(annotation)[0]))
    return pa.string() if get_origin(annotation) is Literal else _ARROW_SCALAR_TYPES[annotation]


@cache
def _get_column_types(row_type: type) -> dict[str, Any]:
    return get_type_hints(row_type)


@cache
def get_schema(row_type: type) -> pa.Schema:
    return pa.schema([(name, _to_arrow_type(hint)) for name, hint in _get_column_types(row_type).items()])


def to_arrow[Row: tuple[Any, ...]](row_type: type[Row], rows: Iterable[Row]) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(list(rows), pa.struct(get_schema(row_type))))


def _to_python_list(column: pa.Array) -> list[Any]:
    if column.null_count:
        raise ValueError("has empty cells")
    if pa.types.is_list(column.type):
        elements, offsets = tuple(_to_python_list(column.values)), column.offsets.to_numpy().tolist()
        if not elements:
            return [()] * len(column)
        return list(map(elements.__getitem__, map(slice, offsets, offsets[1:], strict=False)))
    return column.to_numpy(zero_copy_only=False).tolist()


ParsedRows = dict[Path | None, list[Any]]
"""The parsed rows of each table file."""


_join_path = lru_cache(maxsize=256)(Path.joinpath)  # a new Path is slow to build, hash and compare


def _list_file_names(directory: Path) -> list[str]:
    if not directory.is_dir():
        return []
    with os.scandir(directory) as entries:
        return [entry.name for entry in entries if entry.is_file()]


class Tables:
    """The tables in `directories`. If several directories contain a table, the last one takes precedence."""

    def __init__(self, directories: Sequence[Path], parsed: ParsedRows | None = None) -> None:
        """`parsed` has the rows that an earlier stage read or wrote, so that they are not parsed again."""
        self.directories, self.parsed = tuple(directories), dict(parsed or {})
        self._rows: dict[type, list[Any]] = {}

    @cached_property
    def plan_kind(self) -> PlanKind:
        return detect_plan_kind(self.find_file)

    @cached_property
    def _directories_by_file(self) -> dict[str, Path]:
        """The directories are listed once, on first use, so later changes to them are not seen."""
        return {name: directory for directory in self.directories for name in _list_file_names(directory)}

    def find_file(self, file_name: str) -> Path | None:
        directory = self._directories_by_file.get(file_name)
        return directory and _join_path(directory, file_name)

    def _find_table_file(self, row_type: type) -> Path | None:
        return self.find_file(f"{get_table_name(row_type)}.parquet")

    def has_table(self, row_type: type) -> bool:
        return self._find_table_file(row_type) is not None

    def read_arrow(self, row_type: type) -> pa.Table:
        name, schema = f"{get_table_name(row_type)}.parquet", get_schema(row_type)
        path = self.find_file(name)
        if path is None:
            raise InvalidInputError(
                ErrorCode.MISSING_TABLE,
                f"{self.directories[-1] / name} is missing. Restore it, or run again.",
            )
        try:
            arrow = read_parquet(path).select(schema.names)
            return arrow if arrow.schema.types == schema.types else arrow.cast(schema)
        except (pa.ArrowException, KeyError) as error:
            columns = ", ".join(f"{field.name} ({field.type})" for field in schema)
            raise InvalidInputError(
                ErrorCode.BAD_TABLE, f"{path}: {error}. It needs the columns {columns}."
            ) from error

    def read_rows(self, row_type: type[Row]) -> list[Row]:
        """Return the table's rows. Callers share the list, so copy it before changing it."""
        if row_type not in self._rows:
            path = self._find_table_file(row_type)
            if path not in self.parsed:
                arrow = self.read_arrow(row_type)
                columns = [
                    self._convert_column(row_type, arrow, *field)
                    for field in _get_column_types(row_type).items()
                ]
                self.parsed[path] = list(map(partial(tuple.__new__, row_type), zip(*columns, strict=True)))
            self._rows[row_type] = list(self.parsed[path])
        return self._rows[row_type]

    def read_column(self, row_type: type, name: str) -> list[Any]:
        if self._find_table_file(row_type) in self.parsed:
            return list(map(attrgetter(name), self.parsed[self._find_table_file(row_type)]))
        return self._convert_column(
            row_type, self.read_arrow(row_type), name, _get_column_types(row_type)[name]
        )

    def count_rows(self, row_type: type) -> int:
        rows = self.parsed.get(self._find_table_file(row_type))
        return self.read_arrow(row_type).num_rows if rows is None else len(rows)

    def collect_rows(self, row_type: type[Row]) -> list[Row]:
        """Return the rows from every directory that has this table, in directory order."""
        parts = [Tables([directory]) for directory in self.directories]
        return [row for part in parts if part.has_table(row_type) for row in part.read_rows(row_type)]

    def _convert_column(self, row_type: type, arrow: pa.Table, name: str, hint: Any) -> list[Any]:
        try:
            values = _to_python_list(arrow[name].combine_chunks())
            if get_origin(hint) is Literal and (unknown := set(values) - set(get_args(hint))):
                raise ValueError(f"contains {min(unknown)!r}, which is not one of {get_args(hint)}")
        except ValueError as error:
            path = self._find_table_file(row_type)
            raise InvalidInputError(
                ErrorCode.BAD_TABLE, f"{path}: column {name} {error}. Correct it, or run again."
            ) from error
        return values


def read_parquet(path: Path) -> pa.Table:
    content = pa.BufferReader(path.read_bytes())
    try:
        return pq.ParquetFile(content).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InvalidInputError(
            ErrorCode.BAD_TABLE, f"{path} is not readable Parquet ({error}). Run again to recreate it."
        ) from error


class TableWriter:
    """Writes a stage's tables to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.shared_rows: dict[str, list[Any]] = {}  # by file name

    def write_rows(self, row_type: type[Row], rows: Iterable[Row], *, share: bool = False) -> None:
        """With `share`, later stages in this process receive `rows` instead of parsing the file.

        Every cell must then have exactly the type of its column: no list, NumPy scalar, enum member, or int
        in a float column.
        """
        name = f"{get_table_name(row_type)}.parquet"
        if share:
            rows = self.shared_rows[name] = list(rows)
        table, path = to_arrow(row_type, rows), self.directory / name
        pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)
