"""DuckDB, set up to stay offline and within its memory."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mutoscope.errors import MutoscopeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SESSION = "SET enable_progress_bar = false; SET TimeZone = 'UTC'"
SMALL_BYTES = 8_000_000  # a larger file has its own DuckDB, which keeps its buffers until it ends


def connect_duckdb(scratch: Path) -> "DuckDBPyConnection":
    import duckdb  # stores, connectors and trainers seldom need it

    settings = {
        "memory_limit": "512MB",
        "threads": "2",
        "temp_directory": str(scratch / "duckdb"),
        "autoinstall_known_extensions": "false",
        "enable_external_file_cache": "false",
    }
    return duckdb.connect(config={**settings}).execute(SESSION)


class Database:
    """One DuckDB for many files, as it takes longer to start than to read a small one.

    It starts with the first query, and ends with whatever holds it last.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    @cached_property
    def _connection(self) -> "DuckDBPyConnection":
        return connect_duckdb(self._scratch)

    def cursor(self) -> "DuckDBPyConnection":
        """Each has its own table of rejected rows."""
        return self._connection.cursor().execute(SESSION)


class Copy(NamedTuple):
    """Where a user's file is made plain: unzipped, UTF-8, with one kind of newline."""

    path: Path
    label: str
    database: Database

    @contextmanager
    def querying(self) -> Iterator["DuckDBPyConnection"]:
        """Errors name the user's file, by its label."""
        import duckdb

        is_small = self.path.stat().st_size <= SMALL_BYTES
        with self.database.cursor() if is_small else connect_duckdb(self.path.parent) as cursor:
            try:
                yield cursor
            except (duckdb.Error, OSError) as error:
                cause = str(error).splitlines()[0].replace(str(self.path), self.label)
                raise MutoscopeError(f"{self.label}: {cause}") from error


def literal(path: Path) -> str:
    """DuckDB takes every path as a pattern, and a relative one perhaps as a URL."""
    return quoted(glob.escape(str(path.absolute())))


def quoted(text: str) -> str:
    """As an SQL string. A query with parameters would be run whole, and not streamed."""
    return "'" + text.replace("'", "''") + "'"
