"""`mutoscope events forget`, `retain`, `compact`, `backup`, `restore`, `export` and `reshard`."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal as in_bytes

from mutoscope.cli import options
from mutoscope.cli.ledger import in_ledger
from mutoscope.cli.options import text
from mutoscope.cli.output import print_json, progress_bar, warn
from mutoscope.cli.tables import Data, StoreFolder, TableName, Version, open_store, store_to_change
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.limits import MAX_SHARDS
from mutoscope.protocol.sequences import Retention
from mutoscope.stack.stack_file import POSTGRES_URL, StackFile

if TYPE_CHECKING:
    from mutoscope.ledger.database import Database

UNITS_S = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
Backup = Annotated[str, typer.Argument(metavar="PLACE", help="A folder, or an s3:// address.")]


def forget(
    users: Annotated[list[str], typer.Argument(metavar="USER...")],
    table: Annotated[str | None, text("T", "Default: every table.")] = None,
    store: StoreFolder = None,
    data: Data = None,
    json: options.Json = False,
) -> None:
    """Hide users at once and for good, in every version. `compact` then erases their bytes."""
    from mutoscope import sequences
    from mutoscope.ledger.forgetting import delete_users
    from mutoscope.protocol.ids import user_id

    for warning in sequences.forget(store_to_change(store, data), table, users):
        warn(warning)
    ids = set(map(user_id, users))
    if _has_ledger(store, data):
        in_ledger(data, lambda database: delete_users(database, ids))
    if json:
        print_json({"table": table, "forgotten": len(ids)})
    else:
        print(f"Users forgotten: {len(ids):,}. `mutoscope events compact` erases their bytes.")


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


def compact(
    table: TableName, store: StoreFolder = None, data: Data = None, json: options.Json = False
) -> None:
    """Fold live events, apply the retention, merge the segments and erase forgotten users."""
    from mutoscope.ledger.forgetting import delete_users, erase_deleted
    from mutoscope.sequences.operations import changes, forgetting

    with progress_bar() as show:
        before, after = changes.compact(where := store_to_change(store, data), table, progress=show)

    async def erase(database: "Database") -> None:
        await delete_users(database, ids)
        if not await erase_deleted(database):
            warn("PostgreSQL's log keeps the deleted rows for a while, as this role cannot end it.")

    if _has_ledger(store, data) and (ids := set(forgetting.forgotten(where, table).tolist())):
        in_ledger(data, erase)
    if json:
        print_json({"table": table, "segments_before": before, "segments": after})
    else:
        print(f"Compacted {table}. Segments: {before} before, and {after} now.")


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
    json: options.Json = False,
) -> None:
    """Make a table from a backup, checking every file. Forgotten users stay forgotten."""
    from mutoscope import sequences

    with progress_bar() as show:
        where = store_to_change(store, data)
        copied = sequences.restore(where, table, place, replace=replace, progress=show)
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

    if not file.startswith("s3://"):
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
    from mutoscope.sequences.operations.resharding import reshard as rebuild
    from mutoscope.stack.stores import resharding

    with progress_bar() as show:
        if data and shards and not (store or to):
            with resharding(data, shards) as (sources, targets):
                tables = rebuild(sources, targets, show)
        elif store and to and not (data or shards):
            tables = rebuild([[folder] for folder in store], targets := to, show)
        else:
            raise MutoscopeError("Give --data DIR and --shards N, or else --store and --to.")
    if json:
        print_json({"tables": tables, "shards": len(targets)})
    else:
        print(f"Rebuilt {', '.join(tables)}. Shards: {len(targets)}.")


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
    return f"{span_s / UNITS_S[unit]:g}{unit}"


def _span(given: str | None, flag: str) -> timedelta | None:
    if given is None:
        return None
    units = r"w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?"
    found = re.fullmatch(rf"(\d{{1,8}}(?:\.\d+)?) ?({units})", given.strip().lower(), re.ASCII)
    if not found and given != "0":
        raise MutoscopeError(
            f"{flag} takes a number and s, m, h, d or w, such as 90d. Got {given!r}."
        )
    return timedelta(seconds=float(found[1]) * UNITS_S[found[2][0]] if found else 0)


def _has_ledger(store: Path | None, data: Path | None) -> bool:
    if data:
        return bool(StackFile.read(data).postgres_url)
    return not store and bool(os.environ.get(POSTGRES_URL))
