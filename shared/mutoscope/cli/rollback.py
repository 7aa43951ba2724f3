"""`mutoscope events drop` and `rollback`."""

from typing import Annotated

import typer

from mutoscope.cli import options
from mutoscope.cli.options import text
from mutoscope.cli.output import print_json, printable, progress_bar, warn
from mutoscope.cli.tables import Data, StoreFolder, TableName, store_to_change


def drop(
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    partition: Annotated[str | None, text("NAME", "Only this partition.")] = None,
    column: Annotated[str | None, text("COL", "Only this column.")] = None,
    json: options.Json = False,
) -> None:
    """Drop a partition or a column, as a new version, or else the whole table for good."""
    from mutoscope import sequences

    with progress_bar() as show:
        where = store_to_change(store, data)
        dropped = sequences.drop(where, table, partition=partition, column=column, progress=show)
    if json:
        print_json(dropped)
    elif dropped.version is None:
        print(f"Dropped the table {table}.")
    else:
        what = f"the column {printable(column)}" if column else f"{dropped.events:,} events"
        print(f"Dropped {what}, as version {dropped.version} of {table}.")


def rollback(
    table: TableName,
    to: Annotated[int, typer.Option(metavar="VERSION", help="The version to go back to.")],
    store: StoreFolder = None,
    data: Data = None,
    json: options.Json = False,
) -> None:
    """Make a new version with an earlier one's loads and columns. Live events are kept."""
    from mutoscope import sequences

    with progress_bar() as show:
        done = sequences.rollback(store_to_change(store, data), table, to, progress=show)
    for warning in done.warnings:
        warn(warning)
    if json:
        print_json(done)
    else:
        print(f"Rolled {table} back to version {to}, as version {done.version}.")
