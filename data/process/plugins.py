"""The installed packages that declare custom ops."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points

ENTRY_POINT_GROUP = "npuflow.ops"


@cache
def find_op_entry_points() -> EntryPoints:
    """The result is cached, because the search reads a file of every installed package."""
    return entry_points(group=ENTRY_POINT_GROUP)
