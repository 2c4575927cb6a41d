"""Unedited copies of a run directory's tables, as the compiler wrote them."""

from collections.abc import Mapping
from pathlib import Path

from .run_directory import TABLES

PROGRAM_TABLES = (
    "tasks", "contexts", "args", "relocations", "buffers", "bindings", "arena", "kernels", "tiling_resources",
    "collective_tasks",
)  # fmt: skip
DESCRIPTION_COPIES = "compiled/description"
"""`verify` and `simulate` read the descriptive tables from here, so an edit to one changes no run."""

PROGRAM_COPIES = "compiled/program"
"""Contains the program tables whose content the graph does not determine, for comparison."""

_COMPARED_TABLES = ("kernels", "bindings", "buffers")
_UNREAD_TABLES = (
    "findings",
    "skipped",
    "timeline",
    "outputs",
    "launches",
    "host_copies",
    "allocations",
    "rank_timeline",
    "transfers",
)


def plan_copies(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return the copies to write for `files`. Both are keyed by their paths in the run directory."""
    copies = {}
    for name, path in files.items():
        directory, _, file_name = name.rpartition("/")
        table, _, suffix = file_name.partition(".")
        if (directory, suffix) != (TABLES, "parquet"):
            continue
        if table in _COMPARED_TABLES:
            copies[f"{PROGRAM_COPIES}/{file_name}"] = path
        elif table not in PROGRAM_TABLES + _UNREAD_TABLES:
            copies[f"{DESCRIPTION_COPIES}/{file_name}"] = path
    return copies
