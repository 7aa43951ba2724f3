"""Forgets users: hides them at once, and keeps them out of later loads and live events."""

import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.protocol.sequences import Key
from mutoscope.protocol.stream import Tombstones
from mutoscope.s3 import Address
from mutoscope.sequences.arguments import users_by_id
from mutoscope.sequences.manifest import Manifest, check_shard
from mutoscope.sequences.operations.backups import tell_backups
from mutoscope.sequences.operations.people import (
    add_store_tombstones,
    covers,
    inherit_tombstones,
    keyed_by,
    store_tombstones,
)
from mutoscope.sequences.operations.targets import is_served, open_reader, open_target
from mutoscope.sequences.progress import quietly
from mutoscope.sequences.store import Store
from mutoscope.sequences.tombstones import listed
from mutoscope.sequences.transaction import Target
from mutoscope.sequences.values import Ints, ints_of

MAX_FORGOTTEN_AT_ONCE = 100_000
NOTICE_S = 0.05  # for so long, a dataset may rely on what it last heard of who is forgotten
PATIENCE_S = 5.0


@dataclass
class ForgetResult:
    """What one forget did. `keys` has every table that it looked at, and None where in doubt."""

    users: dict[int, int | str]  # by id, as the caller wrote them
    found: set[int] = field(default_factory=set)
    keys: dict[str, Key | None] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)  # those in which the users are now hidden
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def found_users(self) -> set[int | str]:
        return {user for id, user in self.users.items() if id in self.found}

    @property
    def not_found(self) -> list[int | str]:
        found = self.found_users
        return [user for user in dict.fromkeys(self.users.values()) if user not in found]

    def undone(self, flags: list[str]) -> list[str]:
        """What keeps the forget from being complete. `flags` name the store in a command."""
        in_doubt = (name for name, key in self.keys.items() if not key and name not in self.tables)
        return self.failures + [
            f"Nobody was forgotten in {name}. {how_to_record_key(name, flags)}" for name in in_doubt
        ]


def forget(store: Address, table: str | None, users: Iterable[int | str]) -> list[str]:
    """Hides the users for good, in one table or in every table of people, later ones included.

    `compact` then removes their bytes. Returns warnings: of users who were not found, and of
    backups that could not be told. If it cannot do every table, it does the others and then raises.
    """
    done = forget_in_tables(store, table, users)
    if undone := done.undone(["--data", "DIR"] if is_served(store) else ["--store", str(store)]):
        raise MutoscopeError("\n".join(undone))
    return done.warnings + [f"No events were found for {user}." for user in done.not_found]


def forget_in_tables(store: Address, table: str | None, users: Iterable[int | str]) -> ForgetResult:
    done = ForgetResult(users_by_id(users))
    if len(set(done.users.values())) > MAX_FORGOTTEN_AT_ONCE:
        raise MutoscopeError(f"Forget at most {MAX_FORGOTTEN_AT_ONCE:,} users at once.")
    ids = np.array(list(done.users), np.int64)
    with open_target(store, quietly) as target, open_reader(store, PATIENCE_S) as reader:
        _check_whole(store, target)
        if table is not None:
            _forget_in(target, reader, table, done, whatever_its_key=True)
        else:
            # First, so that a table which is committed after the listing inherits their tombstones.
            done.warnings += tell_backups(add_store_tombstones(target, Tombstones(ids.tobytes())))
            for name in listed(target.tables()):
                try:
                    _forget_in(target, reader, name, done, whatever_its_key=False)
                except (MutoscopeError, OSError) as error:
                    done.failures.append(f"Nobody was forgotten in {name}. {error}")
    time.sleep(NOTICE_S)
    return done


@dataclass
class Erasable:
    """Whose bytes a compaction of these tables erases. `in_doubt` may still hold such people."""

    tables: list[str]
    people: set[int]
    has_forgotten: bool = False
    in_doubt: list[str] = field(default_factory=list)


def prepare_to_erase(store: Address, table: str | None) -> Erasable:
    """Also completes a forget that met a table's first load, if that was killed as it ended."""
    with open_target(store, quietly) as target:
        _check_whole(store, target)
        everywhere = store_tombstones(target)
        tables = listed(target.tables()) if table is None else [table]
        found = Erasable(tables, set(ints_of(everywhere.forgotten).tolist()))
        for name in tables:
            with suppress(MutoscopeError):  # its compaction will say so
                if (key := keyed_by(target.manifests(name)[0])) == "person":
                    inherit_tombstones(target, name)
                tombstones = target.tombstones(name)
                found.has_forgotten |= bool(tombstones.forgotten)
                if key == "person":
                    found.people.update(ints_of(tombstones.forgotten).tolist())
                elif key is None and not covers(tombstones, everywhere):
                    found.in_doubt.append(name)
    found.has_forgotten |= bool(found.people)
    return found


def how_to_record_key(table: str, flags: list[str]) -> str:
    command = shlex.join(["mutoscope", "events", "create", *flags, "--table", table])
    return (
        f"The table {table} does not say whether its key is a person or an item. Record that with "
        f"`{command} --keyed-by person`, or `--keyed-by item`, and run `events forget` again."
    )


def _check_whole(store: Address, target: Target) -> None:
    """A mistyped folder has none of the users, and one shard's has only some."""
    if is_served(store):
        return
    if not Path(store).is_dir():
        raise MutoscopeError(f"There is no store at {store}.")
    for name in target.tables():
        with suppress(Damaged):
            check_shard(target.manifests(name)[0], (0, 1))


def _forget_in(
    target: Target, reader: Store, table: str, done: ForgetResult, whatever_its_key: bool
) -> None:
    shards, ids = target.manifests(table), np.array(list(done.users), np.int64)
    done.keys[table] = keyed_by(shards[0])
    if not (whatever_its_key or done.keys[table] == "person"):
        return
    target.tombstones(table)  # which waits until the stores have every acknowledged event
    try:
        done.found.update(_with_events(reader, table, shards, ids))
        ids = np.union1d(ids, reader.table(table)._own_ids(ids))  # as a scan takes a text's id
    except MutoscopeError as error:
        done.warnings.append(f"The users are hidden in {table}, but it was not searched. {error}")
    tombstones = target.add_tombstones(table, Tombstones(ids.tobytes()))
    done.tables.append(table)
    done.warnings += tell_backups(tombstones)


def _with_events(reader: Store, table: str, shards: list[Manifest], ids: Ints) -> list[int]:
    """In the latest version, or in the last one before a load or a trim dropped some events."""
    earlier = {meta.until - 1 for shard in shards for meta in shard.segments if meta.until}
    has_events = np.zeros(len(ids), bool)
    for version in (None, *earlier):
        if not has_events.all():
            history = reader.table(table, version).scan(ids, last=1, columns=[])
            has_events |= np.diff(history.offsets) > 0
    return ids[has_events].tolist()
