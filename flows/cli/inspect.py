"""`npuflow inspect`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.columns import Columns

from ...data.errors import ErrorCode, InvalidInputError
from ...data.results import Result
from ...data.storage.store import Store
from ...tasks.analysis.table_views import count_table_rows, export_table, query_table
from ...tasks.execution.stored_clusters import StoredCluster
from ...tasks.execution.stored_runs import RunOverview
from ...tasks.execution.vendor_runs import VendorRun
from ...tasks.report.text import format_count
from .app import Json
from .formatting import console, print_line, print_rows, print_summary, render_result, to_plain_text
from .stored_plan import PlanPath, SocVersion, open_plan

_DEFAULT_ROW_LIMIT = 40


class TableResult(Result):
    table: str
    row_count: int
    output: str = ""
    rows: list[dict[str, Any]] = []  # noqa: RUF012


def _print_overview(overview: RunOverview) -> None:
    print_summary(overview)
    if overview.edited:
        print_line("Edited", f"{', '.join(overview.edited)}; the findings above are from before the edit")
    console.print("\nTables and their row counts:", style="bold")
    labels = [to_plain_text(f"{name} {count:,}") for name, count in overview.tables.items()]
    console.print(Columns(labels, padding=(0, 3), equal=True))


def _print_table(result: TableResult) -> None:
    print_rows(result.rows)
    hint = " See more with --limit or --json." if len(result.rows) < result.row_count else ""
    console.print(f"{len(result.rows):,} of {result.row_count:,} rows.{hint}")


def handle_command(
    path: PlanPath,
    table: str | None = None,
    /,
    *,
    rank: int = 0,
    where: Annotated[tuple[str, ...], Parameter(consume_multiple=False, json_list=False)] = (),
    sort: str | None = None,
    columns: str | None = None,
    limit: int | None = None,
    output: Path | None = None,
    overwrite: bool = False,
    soc_version: SocVersion = None,
    json: Json = False,
) -> int:
    """Show a run directory or a vendor file, or one of its tables.

    Parameters
    ----------
    table
        A table's name. Without it, the tables are listed.
    rank
        For a cluster: the rank whose tables to show.
    where
        A row filter: op=Conv, 'size>4096', or name~stem for a substring. Can be repeated.
    sort
        A column, or column:desc.
    columns
        The columns to show, separated by commas.
    limit
        The number of rows to show. Default: 40, or all with --json or --output.
    output
        Write the rows to this .csv, .json or .parquet file.
    overwrite
        Replace that file if it exists.
    """
    run = open_plan(path, soc_version=soc_version)
    ranks = run.ranks if isinstance(run, StoredCluster) else [run]
    if not 0 <= rank < len(ranks):
        raise InvalidInputError(ErrorCode.BAD_FLAG, f"--rank is {rank}. Valid values: 0 to {len(ranks) - 1}.")
    if table is None and (where or sort or columns or output):
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, f"Name a table to filter or export, as in `npuflow inspect {path} nodes`."
        )
    # The tables of a vendor file are in the cache.
    with Store().acquire_lease() if isinstance(run, VendorRun) else nullcontext():
        if table is None:
            return render_result(
                run.get_overview().replace(tables=count_table_rows(ranks[rank].tables)), json, _print_overview
            )
        limit = _DEFAULT_ROW_LIMIT if limit is None and not (json or output) else limit
        view = query_table(ranks[rank].tables, table, where, sort, columns, limit)
    if output:
        export_table(view, output, overwrite)
        result = TableResult(table=table, row_count=view.matching_row_count, output=str(output))
        return render_result(
            result, json, lambda _: print(f"Wrote {format_count(len(view.rows), 'row')} to {output}.")
        )
    result = TableResult(table=table, row_count=view.matching_row_count, rows=view.to_json_rows())
    return render_result(result, json, _print_table)
