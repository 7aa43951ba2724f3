"""Opens the folder or the bus that the caller names, to change a table and to look into it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property

import numpy as np

from mutoscope.errors import naming_shortages
from mutoscope.protocol import sequences as asks
from mutoscope.protocol.sequences import Column
from mutoscope.protocol.urls import local_folder
from mutoscope.s3 import Address
from mutoscope.sequences.columns import ARRIVAL, HIDDEN, ORIGIN
from mutoscope.sequences.events import Events
from mutoscope.sequences.history import Arrays, unpacked, unwrap
from mutoscope.sequences.origins import Origin, read_origin
from mutoscope.sequences.progress import Progress
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.store import Store
from mutoscope.sequences.transaction import FolderTarget, Target, Transaction
from mutoscope.sequences.values import EARLIEST, LATEST, Ints, ints_of, users_of_keys

BUS_SCHEMES = ("nats://", "tls://")
WORDS_A_CALL, EVENTS_A_CALL = 10_000, 10_000
MOST_EVENTS = 200_000


def is_served(store: Address) -> bool:
    return isinstance(store, str) and store.startswith(BUS_SCHEMES)


@contextmanager
def open_target(store: Address, progress: Progress) -> Iterator[Target]:
    with naming_shortages(), closing(_target(store, progress)) as target:
        yield target


@contextmanager
def changing(store: Address, table: str, progress: Progress) -> Iterator[Transaction]:
    """Holds a table that must exist."""
    with open_target(store, progress) as target, target.transaction(table) as transaction:
        if not transaction.manifests:
            raise target.no_table(table)
        yield transaction


def open_reader(store: Address, patience_s: float = 30.0) -> Store:
    if is_served(store):
        return Store.connect(str(store), flight=False, patience_s=patience_s)
    return Store.open(store)


def _target(store: Address, progress: Progress) -> Target:
    if is_served(store):
        from mutoscope.sequences.remote.transaction import BusTarget

        return BusTarget(str(store), progress)
    return FolderTarget(local_folder(store, "a store"), progress)


class StoreLookup:
    """The table as `transaction` found it. It opens the store only if the manifests cannot tell."""

    def __init__(self, store: Address, transaction: Transaction, table: str) -> None:
        self._address, self._transaction, self._table = store, transaction, table
        self._store: Store | None = None

    def close(self) -> None:
        if self._store:
            self._store.close()

    @cached_property
    def origins(self) -> dict[int, Origin]:
        if not any(ORIGIN in manifest.places for manifest in self._transaction.manifests):
            return {}
        numbers = self._answer(asks.Distinct(*self._pin(), ORIGIN))["values"]
        found: dict[int, Origin] = {}
        for some in np.split(numbers, range(WORDS_A_CALL, len(numbers), WORDS_A_CALL)):
            asked = asks.Words(*self._pin(), ORIGIN, some.tobytes())
            words = unwrap(self._answer(asked), list[str])
            found |= dict(zip(some.tolist(), map(read_origin, words), strict=True))
        return found

    def may_have(self, earliest: int, latest: int) -> bool:
        manifests = self._transaction.manifests
        spans = (meta.times or (EARLIEST, LATEST) for each in manifests for meta in each.current)
        has_log = any(manifest.flushed < self._transaction.serial for manifest in manifests)
        return has_log or any(first <= latest and earliest <= last for first, last in spans)

    def events_at(
        self, keys: Ints, times: Ints, width_us: int, columns: list[Column]
    ) -> Iterator[tuple[Ints, Events]]:
        places = self._transaction.manifests[0].places
        asked = np.stack([keys, times, times + width_us])
        columns = columns + [HIDDEN[key] for key in (ARRIVAL, ORIGIN) if key in places]
        names = [column.name for column in columns]
        counts = np.diff(self._scan(asked, [], MOST_EVENTS)["offsets"])
        last = MOST_EVENTS
        while (total := np.minimum(counts, last).sum()) > MOST_EVENTS and last > 1:
            last = max(last * MOST_EVENTS // total, 1)
        ends = np.minimum(counts, last)[pairs := np.flatnonzero(counts)].cumsum() // EVENTS_A_CALL
        for some in filter(len, np.split(pairs, np.flatnonzero(np.diff(ends)) + 1)):
            _, values, offsets = unpacked(self._scan(asked[:, some], names, int(last)), columns)
            owners = some.repeat(np.diff(offsets))
            yield owners, Events(keys[owners], dict(zip(names, values, strict=True)))

    def held(self, ids: Ints) -> Flags:
        """Which of these names' ids the table has, or has forgotten."""
        is_forgotten = np.isin(ids, ints_of(self._transaction.tombstones.forgotten))
        if not self._transaction.manifests:
            return is_forgotten
        return is_forgotten | self._opened().table(self._table)._has_names(ids)

    def _answer(self, request: asks.Read) -> Arrays:
        return self._opened()._source.answer(request)

    def _opened(self) -> Store:
        self._store = self._store or open_reader(self._address)
        return self._store

    def _pin(self, serial: int | None = None) -> tuple[str, str, int, int | None]:
        manifest = self._transaction.manifests[0]
        return self._table, manifest.identity, manifest.version, serial

    def _scan(self, asked: Ints, columns: list[str], last: int) -> Arrays:
        keys, after, before = map(np.ascontiguousarray, asked)
        bounds = (users_of_keys(keys).tobytes(), after.tobytes(), before.tobytes())
        scan = asks.Scan(*self._pin(self._transaction.serial), *bounds, None, last, columns, {})
        return self._answer(scan)
