"""Lets a writer read the table that it holds, in a folder or through the stores."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mutoscope.protocol import sequences as asks
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.arrays import Arrays, unwrap
from mutoscope.sequences.history import unpacked
from mutoscope.sequences.layout.columns import ARRIVAL, HIDDEN, ORIGIN
from mutoscope.sequences.layout.events import Events
from mutoscope.sequences.layout.origins import Origin, read_origin
from mutoscope.sequences.operations.targets import open_reader
from mutoscope.sequences.sources.addresses import Address
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.store import Store
from mutoscope.sequences.values import EARLIEST, LATEST, Ints, ints_of, users_of_keys
from mutoscope.sequences.writing.target import Turn

WORDS_A_CALL, EVENTS_A_CALL = 10_000, 10_000
MOST_EVENTS = 200_000


class StoreLookup:
    """The table as `turn` found it. It opens the store only if the manifests cannot tell."""

    def __init__(self, store: Address, turn: Turn, table: str) -> None:
        self._address, self._turn, self._table = store, turn, table
        self._store: Store | None = None

    def close(self) -> None:
        if self._store:
            self._store.close()

    @cached_property
    def origins(self) -> dict[int, Origin]:
        if not any(ORIGIN in manifest.places for manifest in self._turn.manifests):
            return {}
        numbers = self._answer(asks.Distinct(*self._pin(), ORIGIN))["values"]
        found: dict[int, Origin] = {}
        for some in np.split(numbers, range(WORDS_A_CALL, len(numbers), WORDS_A_CALL)):
            asked = asks.Words(*self._pin(), ORIGIN, some.tobytes())
            words = unwrap(self._answer(asked), list[str])
            found |= dict(zip(some.tolist(), map(read_origin, words), strict=True))
        return found

    def may_have(self, earliest: int, latest: int) -> bool:
        manifests = self._turn.manifests
        spans = (facts.times or (EARLIEST, LATEST) for each in manifests for facts in each.current)
        has_tail = any(manifest.folded < self._turn.serial for manifest in manifests)
        return has_tail or any(first <= latest and earliest <= last for first, last in spans)

    def events_at(
        self, keys: Ints, times: Ints, width_us: int, columns: list[Column]
    ) -> Iterator[tuple[Ints, Events]]:
        places, asked = self._turn.manifests[0].places, np.stack([keys, times, times + width_us])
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
        is_forgotten = np.isin(ids, ints_of(self._turn.notes.forgotten))
        if not self._turn.manifests:
            return is_forgotten
        return is_forgotten | self._opened().table(self._table)._has_names(ids)

    def _answer(self, request: asks.Read) -> Arrays:
        return self._opened()._source.answer(request)

    def _opened(self) -> Store:
        self._store = self._store or open_reader(self._address)
        return self._store

    def _pin(self, serial: int | None = None) -> tuple[str, str, int, int | None]:
        manifest = self._turn.manifests[0]
        return self._table, manifest.identity, manifest.version, serial

    def _scan(self, asked: Ints, columns: list[str], last: int) -> Arrays:
        keys, after, before = map(np.ascontiguousarray, asked)
        bounds = (users_of_keys(keys).tobytes(), after.tobytes(), before.tobytes())
        scan = asks.Scan(*self._pin(self._turn.serial), *bounds, None, last, columns, {})
        return self._answer(scan)
