"""The progress bars of a command, which only a terminal shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...data.process.progress import PROGRESS_LISTENER
from .formatting import error_console


@contextmanager
def show_progress(description: str, total_count: int | None = None) -> Iterator[Callable[..., None] | None]:
    """Yield a function that takes the finished and the total count, and optionally a new description.

    Each unit of `report_progress` gets a further bar.
    """
    if not error_console.is_terminal:
        yield None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (
        SpinnerColumn(),
        "{task.description:10}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=error_console, transient=True) as progress:
        bars = {"": progress.add_task(description, total=total_count)}

        def update_bar(
            unit: str, finished_count: int, total_count: int | None, label: str | None = None
        ) -> None:
            if unit not in bars:
                bars[unit] = progress.add_task(unit)
            progress.update(bars[unit], completed=finished_count, total=total_count, description=label)

        with PROGRESS_LISTENER.set(update_bar):
            yield lambda *arguments: update_bar("", *arguments)
