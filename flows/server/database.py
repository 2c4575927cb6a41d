"""Prepares the server's SQLite file. Prefect upgrades the schema when it starts."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

DATABASE_NAME = "prefect.db"
SCHEMA_FILE = Path(__file__).with_name("schema.sql")
"""A dump of an empty database. Prefect's migrations would take longer than all the rest of a first run."""
# Release 0.1.0 kept one server in NPUFLOW_HOME/server. These files distinguish it from a user's directory.
_LEGACY_FILES = (DATABASE_NAME, "life.lock", "control.lock")


def prepare_database(state_directory: Path, home_directory: Path) -> Callable[[], None]:
    """Return a function that marks the database as initialized. Call it once Prefect has started.

    A database without that mark has served no request and may be partly migrated, so it is replaced.
    """
    database_file, marker_file = state_directory / DATABASE_NAME, state_directory / "initializing"
    if marker_file.exists() or not database_file.exists():
        marker_file.touch()
        # The pattern includes the write-ahead log, which SQLite would replay into the new database.
        for file in state_directory.glob(f"{DATABASE_NAME}*"):
            file.unlink()
        legacy_directory = home_directory / "server"
        with closing(sqlite3.connect(database_file)) as database:
            if all((legacy_directory / name).is_file() for name in _LEGACY_FILES):
                _copy_legacy_database(legacy_directory / DATABASE_NAME, database)
            else:
                database.executescript(SCHEMA_FILE.read_text("utf-8"))
    return lambda: marker_file.unlink(missing_ok=True)


def _copy_legacy_database(legacy_file: Path, database: sqlite3.Connection) -> None:
    print(f"Copying the run history from {legacy_file}. Move that file away to skip it.", flush=True)
    with closing(sqlite3.connect(f"{legacy_file.as_uri()}?mode=ro", uri=True)) as source:
        source.backup(database)
