"""`mutoscope events load`, `scan`, `stats` and `compact`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as in_bytes

from mutoscope.cli import options
from mutoscope.cli.options import text
from mutoscope.cli.output import harmless, print_json, print_table, printable, progress_bar, warn
from mutoscope.errors import MutoscopeError
from mutoscope.stack.stack_file import STORE, StackFile

if TYPE_CHECKING:
    from mutoscope.sequences import Store

app = typer.Typer(help="Load and read users' histories.", no_args_is_help=True)

StoreFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The store's folder.")]
Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A running stack's folder, in place of --store.")
]
TableName = Annotated[str, typer.Option(metavar="T", help="The table.")]
Version = Annotated[int | None, typer.Option(metavar="N", help="Default: the latest.")]


@app.command()
def load(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="CSV, JSON Lines or Parquet: files, folders, globs."
        ),
    ],
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    user: Annotated[str | None, text("COL", "The users' column. Default: the table's.")] = None,
    time: Annotated[str | None, text("COL", "The times' column. Default: the table's.")] = None,
    partition: Annotated[str | None, text("NAME", "Replace the earlier load of this name.")] = None,
    names: Annotated[str | None, text("A,B,C", "The columns of a file with no header.")] = None,
    delimiter: Annotated[str | None, text("D", "Default: one of , tab ; | :: and space.")] = None,
    time_format: Annotated[str | None, text("F", "s, ms, us, ns, excel, or as %d/%m/%Y.")] = None,
    decimal: Annotated[
        str | None, text("MARK", "The decimal mark, where 1,234 is in doubt.")
    ] = None,
    encoding: Annotated[str, text("NAME", "Of text files.")] = "utf-8",
    type: Annotated[
        list[str] | None, text("COL=TYPE", "integer, float, boolean, time, text or 'list of' one.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Count bad rows, and load the others.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Add events as a new version of a table. A load is all or nothing."""
    from mutoscope.sequences import load_events

    with progress_bar() as show:
        loaded = load_events(
            files, _folder(store, data), table, user=user, time=time, partition=partition,
            progress=show, names=_listed(names), delimiter=delimiter, time_format=time_format,
            decimal=decimal, encoding=encoding, types=dict(_pairs(type, "--type")),
            skip_bad_rows=skip_bad_rows,
        )  # fmt: skip
    for warning in loaded.warnings:
        warn(warning)
    if json:
        print_json(loaded)
        return
    replacing = f", in place of {loaded.replaced:,}" if loaded.replaced else ""
    print(f"Loaded {loaded.events:,} events{replacing}, as version {loaded.version} of {table}.")
    print(f"Columns: {_described(loaded.columns)}.")
    if loaded.skipped:
        print(f"Bad rows skipped: {loaded.skipped:,}. One is {loaded.first_skipped}")


@app.command()
def scan(
    users: Annotated[list[str], typer.Argument(metavar="USER...")],
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    after: Annotated[str | None, text("TIME", "From this time on.")] = None,
    before: Annotated[str | None, text("TIME", "Up to this time, which is left out.")] = None,
    last: Annotated[int | None, typer.Option(metavar="N", min=0, help="The latest N.")] = None,
    columns: Annotated[str | None, text("A,B", "Default: all.")] = None,
    where: Annotated[list[str] | None, text("COL=VALUE", "Repeat it to allow several.")] = None,
    version: Version = None,
    json: options.Json = False,
) -> None:
    """Print each user's events, oldest first."""
    filters: dict[str, list[str]] = {}
    for name, value in _pairs(where, "--where"):
        filters.setdefault(name.strip().casefold(), []).append(value)
    with _open(store, data) as opened:
        history = opened.table(table, version).scan(
            users, before=before, after=after, last=last, columns=_listed(columns), where=filters
        )
        found = list(zip(map(printable, users), history.events(), strict=True))
    if json:
        for user, events in found:
            print_json({"user": user, "events": events})
        return
    rows = [[user, *map(_cell, event.values())] for user, events in found for event in events]
    if rows:
        print_table(["user", *history], rows)
    for user in (user for user, events in found if not events):
        print(f"{user} has no such events.")


@app.command()
def stats(
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    version: Version = None,
    json: options.Json = False,
) -> None:
    """Show a table's size, the spread of its sequences' lengths, and the bytes that it saves."""
    with _open(store, data) as opened, progress_bar() as show:
        show("measure", None)
        found = opened.table(table, version).stats()
    if json:
        print_json(found)
        return
    shown = ", ".join(["..."] * (len(found.partitions) > 5) + found.partitions[-5:])
    print_table(
        [found.table, f"version {found.version}"],
        [
            ["events", f"{found.events:,}"],
            ["users", f"{found.users:,}"],
            ["lengths", ", ".join(f"{name} {value:,}" for name, value in found.lengths.items())],
            ["columns", _described(found.columns)],
            ["partitions", shown or "none"],
            ["segments", found.segments],
            ["stored", in_bytes(found.stored_bytes)],
            [
                "inline",
                f"about {in_bytes(found.inline_bytes)}, if each event's row held its last 2,000",
            ],
            ["saved", f"about {in_bytes(found.saved_bytes)}"],
        ],
    )


@app.command()
def compact(
    table: TableName, store: StoreFolder = None, data: Data = None, json: options.Json = False
) -> None:
    """Merge a table's segments into one. Every version stays readable, during and after."""
    from mutoscope import sequences

    with progress_bar() as show:
        before, after = sequences.compact(_folder(store, data), table, progress=show)
    if json:
        print_json({"table": table, "segments_before": before, "segments": after})
    else:
        print(f"Merged {before} segments into one." if before > 1 else "There is nothing to merge.")


def _folder(store: Path | None, data: Path | None) -> Path:
    """Writers work on the folder itself, so that no sorting happens in the serving process."""
    if store and not data:
        return store
    if data and not store:
        StackFile.read(data)
        return data / STORE
    raise MutoscopeError("Give either --store DIR or --data DIR.")


def _open(store: Path | None, data: Path | None) -> "Store":
    from mutoscope.sequences import Store

    if store:
        return Store.open(_folder(store, data))
    return Store.connect(StackFile.read(data).reader_nats_url if data else None, flight=False)


def _listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def _pairs(flags: list[str] | None, flag: str) -> list[tuple[str, str]]:
    for pair in flags or []:
        if "=" not in pair:
            raise MutoscopeError(f"{flag} takes a column, = and a value, and got {pair!r}.")
    return [pair.partition("=")[::2] for pair in flags or []]


def _described(columns: dict[str, str]) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in columns.items())


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, str):
        return harmless(value)
    return "" if value is None else value
