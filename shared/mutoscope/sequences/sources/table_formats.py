"""Delta Lake, Iceberg and Hudi tables. Their folders keep files that the table has dropped or
never committed, and only their logs say which, so they are refused."""

import re
from collections.abc import Callable, Iterable
from functools import cache

from mutoscope.errors import MutoscopeError

DATA_FILE = re.compile(r"\.(parquet|orc|avro)$|/_delta_log/|/\.hoodie/|\.metadata\.json$")
ICEBERG_LOG = re.compile(r"\.metadata\.json(\.gz)?$")

Lister = Callable[[str], list[str]]
"""The names in a folder, or none if it cannot be listed."""


def refuse_table_formats(
    paths: Iterable[str], root: str, names_in: Lister, scheme: str = ""
) -> None:
    """`root` is what the user named. Above it, only a file of a kind that tables hold counts."""

    @cache
    def check(folder: str, top: str) -> None:
        _refuse(folder, names_in, scheme)
        if folder != top and (parent := folder.rpartition("/")[0]):
            check(parent, top)

    for path in paths:
        if DATA_FILE.search(path):
            check(path.rpartition("/")[0], "")
        elif path.startswith(f"{root}/"):
            check(path.rpartition("/")[0], root)


def _refuse(folder: str, names_in: Lister, scheme: str) -> None:
    shown = scheme + folder
    if names_in(f"{folder}/_delta_log"):
        kind, reading = "a Delta Lake", f"deltalake.DeltaTable({shown!r}).to_pyarrow_table()"
    elif names_in(f"{folder}/.hoodie"):
        kind, reading = "a Hudi", f"spark.read.format('hudi').load({shown!r}).toArrow()"
    elif any(map(ICEBERG_LOG.search, names_in(f"{folder}/metadata"))):
        kind, reading = "an Iceberg", "PyIceberg's catalog.load_table(NAME).scan().to_arrow()"
    else:
        return
    raise MutoscopeError(
        f"{shown} is {kind} table, whose files include rows that it has since changed or deleted. "
        f"Read it with {reading} and pass that to load_events, or write it to another folder as "
        "plain Parquet and load that."
    )
