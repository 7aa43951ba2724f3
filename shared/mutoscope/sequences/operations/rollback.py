"""Drops and rollbacks. `store` is a folder, or a running stack's `admin_nats_url`."""

from contextlib import closing
from dataclasses import dataclass
from numbers import Integral

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Retention, shown
from mutoscope.s3 import Address
from mutoscope.sequences.ingest.partitions import files_named
from mutoscope.sequences.manifest import Change, Manifest, Version, now_us
from mutoscope.sequences.names import find_name
from mutoscope.sequences.operations.people import hand_over_backups
from mutoscope.sequences.operations.targets import StoreLookup, changing, open_target
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.tombstones import FORGOTTEN_USERS
from mutoscope.sequences.transaction import Lookup, begin_empty

EXPIRY_MARGIN_S = 60.0  # each store lets a version go by its own clock


@dataclass(frozen=True)
class Dropped:
    """`version` is the new one, or None if the whole table went. `events` are a partition's."""

    table: str
    version: int | None
    events: int = 0


@dataclass(frozen=True)
class RolledBack:
    """`version` is the new one, which has what version `to` had."""

    table: str
    version: int
    to: int
    warnings: list[str]


def drop(
    store: Address,
    table: str,
    *,
    partition: str | None = None,
    column: str | None = None,
    progress: Progress = quietly,
) -> Dropped:
    """Drops a partition or a column, as a new version. With neither, drops the table for good."""
    if partition is not None and column is not None:
        raise MutoscopeError("Give --partition or --column, and not both.")
    is_whole = partition is None and column is None
    with (
        open_target(store, progress) as target,
        target.transaction(table, replaces=is_whole) as transaction,
    ):
        if not transaction.exists or table == FORGOTTEN_USERS:
            raise target.no_table(table)
        if is_whole:
            hand_over_backups(target, table)
            begin_empty(transaction, table, dropped=True)
            return Dropped(table, None)
        manifest, version = transaction.manifests[0], Version(now_us(), transaction.serial)
        if partition is not None:
            with closing(StoreLookup(store, transaction, table)) as lookup:
                change = _without_partition(manifest, version, partition, lookup)
        else:
            change = _without_column(manifest, version, str(column))
        transaction.commit(change)
        return Dropped(table, change.number, sum(each.displaced for each in transaction.manifests))


def rollback(store: Address, table: str, to: int, *, progress: Progress = quietly) -> RolledBack:
    """Makes a new version with the loads, partitions and columns of version `to`.

    It has all the live events: that version's, and those that have come since.
    """
    if not isinstance(to, Integral) or isinstance(to, bool):
        raise MutoscopeError(f"`to` is the number of a version, and got {to!r}.")
    with changing(store, table, progress) as transaction:
        manifest, to = transaction.manifests[0], int(to)
        margin_s = min((manifest.retention.tokens_s or 0) / 2, EXPIRY_MARGIN_S)
        oldest = max(
            each.oldest_at(now_us() + round(margin_s * 1e6)) for each in transaction.manifests
        )
        if not oldest <= to <= manifest.version:
            cause = ": its retention has dropped that one" if 0 < to < oldest else ""
            raise MutoscopeError(
                f"{table} has versions {oldest} to {manifest.version}, and no {to}{cause}."
            )
        version = Version(now_us(), transaction.serial, rollback_to=to)
        warnings = _retention_warnings(manifest, to)
        transaction.commit(change := manifest.change(version, manifest.columns_at(to)))
    return RolledBack(table, change.number, to, warnings)


def _without_partition(manifest: Manifest, version: Version, name: str, lookup: Lookup) -> Change:
    change, loads = manifest.change(version), manifest.named_loads(manifest.version)
    if name in loads and not manifest.versions[loads[name] - 1].origins:
        version.dropped_loads = [name]
    elif origins := files_named(name, lookup.origins):
        change.origins = origins
    else:
        raise MutoscopeError(
            f"{manifest.table} has no partition {name!r}. `mutoscope events stats` lists them."
        )
    return change


def _without_column(manifest: Manifest, version: Version, name: str) -> Change:
    columns = manifest.columns
    if folded(name) in (folded(manifest.user), folded(columns[0].name)):
        raise MutoscopeError(f"Every event needs its user and its time, so {name} must stay.")
    names = list(shown(columns))
    dropped = names[find_name(names, name, f"The table {manifest.table}")]
    return manifest.change(version, [column for column in columns if column.name != dropped])


def _retention_warnings(manifest: Manifest, to: int) -> list[str]:
    set_by_then = (each.retention for each in reversed(manifest.versions[:to]) if each.retention)
    if not manifest.retention.drops_events or manifest.retention == next(set_by_then, Retention()):
        return []
    return [
        f"The retention has changed since version {to}, and the next trim applies it to the events "
        "that came back. `mutoscope events retain` sets another."
    ]
