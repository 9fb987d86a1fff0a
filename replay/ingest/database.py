"""Sandboxed DuckDB connections, and SQL quoting."""

import duckdb

_DEFAULT_OPTIONS = {"memory_limit": "2GB", "temp_directory": ""}
"""By default, DuckDB would take 80% of the memory, and spill into the working directory."""


def connect_database(timezone: str = "UTC", **options: str) -> duckdb.DuckDBPyConnection:
    """Open an in-memory database that can read only registered tables: no files, and no extension downloads."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False, **_DEFAULT_OPTIONS, **options})
    _configure_session(database, timezone)
    database.execute("SET enable_external_access = false")
    return database


def create_cursor(database: duckdb.DuckDBPyConnection, timezone: str) -> duckdb.DuckDBPyConnection:
    """Open another connection to `database`, for another thread. It has its own registered tables."""
    cursor = database.cursor()
    _configure_session(cursor, timezone)
    return cursor


def _configure_session(database: duckdb.DuckDBPyConnection, timezone: str) -> None:
    database.execute(f"SET TimeZone = {quote_literal(timezone)}; SET enable_progress_bar = false")


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_literal(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"
