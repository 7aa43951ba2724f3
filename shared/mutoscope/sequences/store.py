"""A store of tables, embedded or served."""

import os
from pathlib import Path
from typing import Self

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Tables
from mutoscope.protocol.urls import local_folder
from mutoscope.sequences.history import Source, unwrap
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table


class Store:
    """Reads only. Any number of threads and processes may read while another loads."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        if not local_folder(path, "a store").is_dir():
            raise MutoscopeError(f"There is no store at {path}. `mutoscope events load` makes one.")
        return cls(FolderReader(Path(path).absolute()))

    @classmethod
    def connect(
        cls, nats_url: str | None = None, *, flight: bool = True, patience_s: float = 30.0
    ) -> Self:
        """Bulk data takes Arrow Flight when the service offers it and `flight` is true.

        A read waits `patience_s` for a store that has gone away, or for a replica of it.
        """
        from mutoscope.sequences.remote.client import Remote

        return cls(Remote(nats_url, flight, patience_s))

    def tables(self) -> list[str]:
        return unwrap(self._source.answer(Tables()), list[str])

    def table(self, name: str, version: int | None = None, *, token: str | None = None) -> Table:
        """The latest version with its live events as they come, or else one that never changes."""
        return Table(self._source, name, version, token)

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
