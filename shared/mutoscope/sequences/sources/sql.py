"""DuckDB, set up to stay offline and within its memory."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from mutoscope.errors import MutoscopeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect_duckdb(scratch: Path) -> "DuckDBPyConnection":
    import duckdb  # stores, connectors and trainers seldom need it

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


@contextmanager
def querying(copy: Path, label: str) -> Iterator["DuckDBPyConnection"]:
    """For queries on the copy of a user's file. Their errors name that file, by its label."""
    import duckdb

    with connect_duckdb(copy.parent) as connection:
        try:
            yield connection
        except (duckdb.Error, OSError) as error:
            cause = str(error).splitlines()[0].replace(str(copy), label)
            raise MutoscopeError(f"{label}: {cause}") from error


def literal(path: Path) -> str:
    """DuckDB takes every path as a pattern, and a relative one perhaps as a URL."""
    return quoted(glob.escape(str(path.absolute())))


def quoted(text: str) -> str:
    """As an SQL string. A query with parameters would be run whole, and not streamed."""
    return "'" + text.replace("'", "''") + "'"
