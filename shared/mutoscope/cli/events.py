"""`mutoscope events load`, `create`, `scan` and `stats`."""

import re
from datetime import datetime
from typing import Annotated

import typer
from rich.filesize import decimal as in_bytes

from mutoscope.cli import erasure, maintenance, options, rollback
from mutoscope.cli.options import text
from mutoscope.cli.output import harmless, print_json, print_table, printable, progress_bar, warn
from mutoscope.cli.tables import Data, StoreFolder, TableName, Version, open_store, store_to_change
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Key

app = typer.Typer()

FILTER, STRICT_FILTER = r"(.*?)([<>]?=)(.*)", r"(.*?)([<>])(.*)"

UserColumn = Annotated[str | None, text("COL", "The users' column. Default: the table's.")]
TimeColumn = Annotated[str | None, text("COL", "The times' column. Default: the table's.")]
Static = Annotated[
    bool, typer.Option("--static", help="The table has no times, and one row for each key.")
]
Types = Annotated[
    list[str] | None,
    text("COL=TYPE", "integer, float, float32, boolean, time, text or 'list of [N]' one."),
]
KeyedBy = Annotated[
    Key | None,
    typer.Option(help="What the --user column stands for. Default: person, in a new table."),
]


@app.command()
def load(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="CSV, JSON Lines or Parquet: files, folders, globs, s3://."
        ),
    ],
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    user: UserColumn = None,
    time: TimeColumn = None,
    static: Static = False,
    partition: Annotated[
        str | None, text("NAME", "Replace the earlier load, or the folder, of this name.")
    ] = None,
    replace_from: Annotated[
        str | None, text("TIME", "Replace the stored events, live or loaded, from this time on.")
    ] = None,
    replace_until: Annotated[
        str | None, text("TIME", "Replace those up to this time, which is left out.")
    ] = None,
    allow_repeats: Annotated[
        bool, typer.Option("--allow-repeats", help="Load events that the table has already.")
    ] = False,
    keyed_by: KeyedBy = None,
    names: Annotated[str | None, text("A,B,C", "The columns of a file with no header.")] = None,
    delimiter: Annotated[str | None, text("D", "Default: one of , tab ; | :: and space.")] = None,
    time_format: Annotated[str | None, text("F", "s, ms, us, ns, excel, or as %d/%m/%Y.")] = None,
    decimal: Annotated[
        str | None, text("MARK", "The decimal mark, where 1,234 is in doubt.")
    ] = None,
    encoding: Annotated[str, text("NAME", "Of text files.")] = "utf-8",
    type: Types = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Count bad rows, and load the others.")
    ] = False,
    scheduler: Annotated[str | None, text("ADDRESS", "Build on this Dask cluster.")] = None,
    json: options.Json = False,
) -> None:
    """Add events as a new version of a table. A load is all or nothing."""
    from mutoscope.sequences import load_events

    with progress_bar() as show:
        loaded = load_events(
            files, store_to_change(store, data), table, user=user, time=time, partition=partition,
            progress=show, names=_listed(names), delimiter=delimiter, time_format=time_format,
            decimal=decimal, encoding=encoding, types=dict(_pairs(type, "--type")),
            skip_bad_rows=skip_bad_rows, scheduler=scheduler, keyed_by=keyed_by,
            replace_from=replace_from, replace_until=replace_until, allow_repeats=allow_repeats,
            static=static,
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
def create(
    table: TableName,
    user: UserColumn = None,
    time: TimeColumn = None,
    static: Static = False,
    store: StoreFolder = None,
    data: Data = None,
    type: Types = None,
    keyed_by: KeyedBy = None,
    json: options.Json = False,
) -> None:
    """Make a table with no events, for live ones. To a table that exists, add columns."""
    from mutoscope.sequences import create_table

    types = dict(_pairs(type, "--type"))
    made = create_table(
        store_to_change(store, data), table, user=user, time=time, static=static, types=types,
        keyed_by=keyed_by,
    )  # fmt: skip
    if json:
        print_json(made)
    else:
        print(f"Version {made.version} of {table} has: {_described(made.columns)}.")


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
    where: Annotated[
        list[str] | None, text("COL=VALUE", "Repeat it to allow several. For a range: < <= > >=.")
    ] = None,
    version: Version = None,
    token: Annotated[str | None, text("TOKEN", "What an earlier scan saw.")] = None,
    with_token: Annotated[bool, typer.Option("--with-token", help="Print this scan's.")] = False,
    json: options.Json = False,
) -> None:
    """Print each user's events, oldest first."""
    filters = _filters(where or [])
    with open_store(store, data) as opened:
        history = opened.table(table, version, token=token).scan(
            users, before=before, after=after, last=last, columns=_listed(columns), where=filters
        )
        found = list(zip(map(printable, users), history.events(), strict=True))
    if json:
        for user, events in found:
            print_json(
                {"user": user, "events": events} | ({"token": history.token} if with_token else {})
            )
        return
    rows = [[user, *map(_cell, event.values())] for user, events in found for event in events]
    if rows:
        print_table(["user", *history], rows)
    for user in (user for user, events in found if not events):
        print(f"{user} has no such events.")
    if with_token:
        print(f"Token: {history.token}")


@app.command()
def stats(
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    version: Version = None,
    json: options.Json = False,
) -> None:
    """Show a table's size, the spread of its sequences' lengths, and the bytes that it saves."""
    with open_store(store, data) as opened, progress_bar() as show:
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
            ["keeps", maintenance.kept(found.retention)],
            ["segments", found.segments],
            ["stored", in_bytes(found.stored_bytes)],
            [
                "inline",
                f"about {in_bytes(found.inline_bytes)}, if each event's row held its last 2,000",
            ],
            ["saved", f"about {in_bytes(found.saved_bytes)}"],
        ],
    )


for command in (
    rollback.drop, rollback.rollback, erasure.forget, maintenance.retain, erasure.compact,
    maintenance.backup, maintenance.restore, maintenance.export, maintenance.reshard,
):  # fmt: skip
    app.command()(command)


def _listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def _pairs(flags: list[str] | None, flag: str) -> list[tuple[str, str]]:
    for pair in flags or []:
        if "=" not in pair:
            raise MutoscopeError(f"{flag} takes a column, = and a value, and got {pair!r}.")
    return [pair.partition("=")[::2] for pair in flags or []]


def _filters(flags: list[str]) -> dict[str, list[str] | dict[str, str]]:
    found: dict[str, list[tuple[str, str]]] = {}
    for flag in flags:
        if not (parts := re.fullmatch(FILTER if "=" in flag else STRICT_FILTER, flag, re.S)):
            raise MutoscopeError(f"--where takes a column, = and a value, and got {flag!r}.")
        found.setdefault(parts[1].strip().casefold(), []).append((parts[2], parts[3]))
    filters: dict[str, list[str] | dict[str, str]] = {}
    for name, pairs in found.items():
        bounds = dict(pairs)
        if set(bounds) == {"="}:
            filters[name] = [value for _, value in pairs]
        elif "=" in bounds or len(bounds) < len(pairs):
            raise MutoscopeError(f"--where takes values or one range for {name}, and no more.")
        else:
            filters[name] = bounds
    return filters


def _described(columns: dict[str, str]) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in columns.items())


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, str):
        return harmless(value)
    return "" if value is None else value
