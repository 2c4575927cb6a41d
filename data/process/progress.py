"""Lets a long computation report its progress to whoever displays it."""

from collections.abc import Callable
from contextvars import ContextVar

PROGRESS_LISTENER: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("progress", default=None)


def report_progress(unit: str, finished_count: int, total_count: int) -> None:
    if total_count > 1 and (listener := PROGRESS_LISTENER.get()):
        listener(unit, finished_count, total_count)
