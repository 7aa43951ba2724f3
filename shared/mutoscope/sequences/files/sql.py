"""DuckDB, set up to stay offline and within its memory."""

import glob
from pathlib import Path

import duckdb


def connect_duckdb(scratch: Path) -> duckdb.DuckDBPyConnection:
    settings = {
        "memory_limit": "512MB",
        "threads": "2",
        "temp_directory": str(scratch / "duckdb"),
        "autoinstall_known_extensions": "false",
        "enable_external_file_cache": "false",
    }
    connection = duckdb.connect(config={**settings})
    connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    return connection


def literal(path: Path) -> str:
    """DuckDB takes every path as a pattern, and a relative one perhaps as a URL."""
    return quoted(glob.escape(str(path.absolute())))


def quoted(text: str) -> str:
    """As an SQL string. A query with parameters would be run whole, and not streamed."""
    return "'" + text.replace("'", "''") + "'"
