"""`mutoscope events retain`, `backup`, `restore`, `export` and `reshard`."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal as in_bytes

from mutoscope.cli import options
from mutoscope.cli.options import text
from mutoscope.cli.output import print_json, progress_bar, warn
from mutoscope.cli.tables import Data, StoreFolder, TableName, Version, open_store, store_to_change
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.limits import MAX_SHARDS
from mutoscope.protocol.sequences import Key, Retention
from mutoscope.protocol.urls import is_url, local_folder

UNITS_S = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
Backup = Annotated[str, typer.Argument(metavar="PLACE", help="A folder, or an s3:// address.")]


def retain(
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    age: Annotated[str | None, text("SPAN", "Drop events older than this, such as 90d.")] = None,
    length: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep each user's last N events.")
    ] = None,
    versions: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the last N versions.")
    ] = None,
    tokens: Annotated[
        str | None,
        text("SPAN", "Keep a version so long after the next. Default: 7d with --age or --length."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Set a table's whole retention, and apply it. With no limit, it keeps everything."""
    from mutoscope import sequences

    with progress_bar() as show:
        retention = sequences.retain(
            store_to_change(store, data), table, age=_span(age, "--age"), length=length,
            versions=versions, tokens=_span(tokens, "--tokens"), progress=show,
        )  # fmt: skip
    if json:
        print_json({"table": table, "retention": retention})
    else:
        print(f"{table} keeps {kept(retention)}.")


def backup(
    place: Backup,
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    json: options.Json = False,
) -> None:
    """Copy a table, with all its versions and live events, while it is in use."""
    from mutoscope import sequences

    with progress_bar() as show:
        copied = sequences.backup(store_to_change(store, data), table, place, progress=show)
    for warning in copied.warnings:
        warn(warning)
    if json:
        print_json(copied)
    else:
        print(f"Backed up {table} at version {copied.version}: {in_bytes(copied.size_bytes)}.")


def restore(
    place: Backup,
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Give up what the table holds now.")
    ] = False,
    keyed_by: Annotated[
        Key | None, typer.Option(help="What the table's key stands for. Default: as it was.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Make a table from a backup, checking every file. Forgotten users stay forgotten."""
    from mutoscope import sequences

    with progress_bar() as show:
        where = store_to_change(store, data)
        copied = sequences.restore(
            where, table, place, replace=replace, keyed_by=keyed_by, progress=show
        )
    if json:
        print_json(copied)
    else:
        print(f"Restored {table} at version {copied.version}. Every checksum matched.")


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A path, or an s3:// address.")],
    table: TableName,
    store: StoreFolder = None,
    data: Data = None,
    version: Version = None,
    json: options.Json = False,
) -> None:
    """Write a table's events as one Parquet file."""
    from mutoscope import sequences

    if not is_url(file):
        options.check_writable(Path(file))
    with open_store(store, data, flight=True) as opened, progress_bar() as show:
        events = sequences.export(opened.table(table, version), file, progress=show)
    if json:
        print_json({"table": table, "events": events})
    else:
        print(f"Exported {events:,} events, as Parquet.")


def reshard(
    data: Annotated[Path | None, text("DIR", "A stopped stack's folder.")] = None,
    shards: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_SHARDS, help="With --data: how many.")
    ] = None,
    store: Annotated[list[Path] | None, text("DIR", "Or a folder of each old shard.")] = None,
    to: Annotated[list[Path] | None, text("DIR", "With --store: one for each new shard.")] = None,
    json: options.Json = False,
) -> None:
    """Rebuild a stopped store as another number of shards. Versions and tokens are kept."""
    from mutoscope.sequences.operations.reshard import reshard as rebuild
    from mutoscope.sequences.tombstones import listed
    from mutoscope.stack.stores import resharding

    for folder in (*(store or ()), *(to or ())):
        local_folder(folder, "a store")
    with progress_bar() as show:
        if data and shards and not (store or to):
            with resharding(data, shards) as (sources, targets):
                tables = rebuild(sources, targets, show)
        elif store and to and not (data or shards):
            tables = rebuild([[folder] for folder in store], targets := to, show)
        else:
            raise MutoscopeError("Give --data DIR and --shards N, or else --store and --to.")
    if json:
        print_json({"tables": listed(tables), "shards": len(targets)})
    else:
        print(f"Rebuilt {', '.join(listed(tables)) or 'the store'}. Shards: {len(targets)}.")


def kept(retention: Retention) -> str:
    limits = {
        "events for {}": retention.age_s and _spelt(retention.age_s),
        "each user's last {:,} events": retention.length,
        "the last {:,} versions": retention.versions,
        "a version and its tokens for {} after the next": None
        if retention.tokens_s is None
        else _spelt(retention.tokens_s),
    }
    return ", ".join(k.format(v) for k, v in limits.items() if v is not None) or "everything"


def _spelt(span_s: float) -> str:
    unit = next((u for u in "dhm" if span_s and span_s % UNITS_S[u] == 0), "s")
    return f"{span_s / UNITS_S[unit]:g}{unit.replace('m', 'min')}"


def _span(given: str | None, flag: str) -> timedelta | None:
    if given is None:
        return None
    units = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
    found = re.fullmatch(rf"(\d{{1,8}}(?:\.\d+)?) ?({units})", given.strip().lower(), re.ASCII)
    if found and (given.strip().endswith("M") or (flag, found[2]) == ("--age", "m")):
        raise MutoscopeError(
            f"{flag} {given} could be minutes or months. Write {found[1]}min, or a number of days."
        )
    if not found and given != "0":
        raise MutoscopeError(
            f"{flag} takes a number and s, min, h, d or w, such as 90d. Got {given!r}."
        )
    return timedelta(seconds=float(found[1]) * UNITS_S[found[2][0]] if found else 0)
