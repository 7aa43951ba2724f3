"""Tells whether a load repeats stored events, judging by a sample of it.

A sampled event *matches* if its user has a stored one at its time with the same values. A cleaned
file has changed some columns, so those that mostly differ are left out of a second comparison.
Where times are coarse, events match by chance. So each is also tried as a neighbour's, and only the
matches beyond those count.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.columns import recast
from mutoscope.sequences.compaction.filters import Replaced, within
from mutoscope.sequences.events import Events, joined
from mutoscope.sequences.manifest import Change, Manifest
from mutoscope.sequences.sources.cells import Flags
from mutoscope.sequences.sources.source import Source
from mutoscope.sequences.transaction import Lookup
from mutoscope.sequences.values import (
    EARLIEST,
    LATEST,
    MISSING,
    NOTHING,
    Ints,
    counts_among,
    mixed,
    of_streams,
    one_for_each_event,
    streams,
)

SAMPLE_EVENTS, MOST_SAMPLE_EVENTS, EVENTS_A_FILE = 2000, 20_000, 32
MOST_COLUMNS = 16
# In a column that cleaning left alone, so many of the events at a stored one's time agree with it.
AGREEMENTS = (0.9, 0.5)
# The share of some stretch of time that must match, in every column or in the agreeing ones.
EXACT_SHARE, CLEANED_SHARE = 0.15, 0.4
SMALL_SHARE = 0.6  # of a whole sample that is too small for those
SAME_SHARE = 0.5  # of a partition from another folder, for it to be the stored one again
LEAST_MATCHES, LEAST_EXCESS = 3, 10
RARE_CHANCE = 0.02
SECOND_US = 10**6
ROUND_US = (86_400 * SECOND_US, 3600 * SECOND_US, 60 * SECOND_US, SECOND_US)
FILE = " file"


class Sample:
    """Of each file, the events whose user and time hash lowest, so that those which share both
    come together. `shared` are the table's columns, each with what the load makes of it."""

    def __init__(
        self,
        sources: Sequence[Source],
        shared: list[tuple[Column, Column]],
        span: tuple[int, int] | None,
    ) -> None:
        self.labels = [source.label for source in sources]
        self.shared, self.span = shared[: 1 + MOST_COLUMNS], span
        self.count, self.earliest, self.latest = 0, LATEST, EARLIEST
        total = sum(source.rows or 0 for source in sources) or 1
        least = min(max(MOST_SAMPLE_EVENTS // len(sources), 2), EVENTS_A_FILE)
        self._quotas = [max(SAMPLE_EVENTS * (s.rows or 0) // total, least) for s in sources]
        self._bars = [LATEST] * len(sources)  # no event that hashes higher is wanted
        self._kept: dict[int, Events] = {}

    def add(self, file: int, events: Events) -> None:
        if not len(times := events.times):
            return
        self.count += len(times)
        self.earliest = min(self.earliest, int(times.min()))
        self.latest = max(self.latest, int(times.max()))
        hashes, quota = mixed(events.keys, times), self._quotas[file]
        is_wanted = hashes <= self._bars[file]
        rows = np.flatnonzero(is_wanted & ~within(times, self.span) if self.span else is_wanted)
        if len(rows) > quota:
            rows = rows[hashes[rows].argpartition(quota)[: quota + 1]]
        some = Events(events.keys, {c.name: events.columns[c.name] for _, c in self.shared})
        some = some.take(rows)
        some.columns = {
            name: one_for_each_event(values, in_order=False)
            for name, values in some.columns.items()
        }
        some.columns[FILE] = np.full(len(rows), file)
        kept = joined([self._kept[file], some]) if file in self._kept else some
        if len(kept.keys) > quota:
            order = (hashes := mixed(kept.keys, kept.times)).argsort()
            self._bars[file] = bar = int(hashes[order[quota]]) - 1
            # Some of one user and time would not be as many as are stored, so they go together.
            kept = kept.take(order[: (hashes <= bar).sum() or quota])
        self._kept[file] = kept

    def events(self) -> Events | None:
        """In order of time."""
        if not any(len(kept.keys) for kept in self._kept.values()):
            return None
        events = joined(list(self._kept.values()))
        return events.take(np.lexsort((mixed(events.keys, events.times), events.times)))


class _Matches(NamedTuple):
    """For each sampled event: how many like it the sample has, the table, and its neighbour."""

    own: Ints
    stored: Ints
    by_chance: Ints


class _Comparison:
    """A sample's events, and the `chosen` stored ones at their moments, in the load's types.

    A moment is the index of a user and a time.
    """

    def __init__(
        self, sample: Sample, events: Events, lookup: Lookup, chosen: Callable[[Events], Flags]
    ) -> None:
        # A file may have dropped the fractions of a second that the live events had.
        self.width_us = next(u for u in (SECOND_US, 1000, 1) if not (events.times % u).any())
        (keys, times), slots = np.unique(_with_neighbours(events), axis=1, return_inverse=True)
        self._moments, self._neighbours = slots.reshape(2, -1)
        shared = sample.shared
        moments, columns = [NOTHING], {new.name: [NOTHING] for _, new in shared[1:]}
        for owners, found in lookup.events_at(keys, times, self.width_us, [c for c, _ in shared]):
            moments.append(owners[is_chosen := chosen(found)])
            for old, new in shared[1:]:
                *lengths, items = streams(found.columns[old.name])
                values = of_streams([*lengths, recast(items, old.kind, new.kind)])
                columns[new.name].append(one_for_each_event(values, in_order=False)[is_chosen])
        self._stored_moments = np.concatenate(moments)
        self._stored = {name: np.concatenate(parts) for name, parts in columns.items()}
        self._own = {name: streams(events.columns[name])[0] for name in columns}
        self.has_columns = bool(columns)
        self.names = [
            name
            for name in columns
            if (self._stored[name] != MISSING).any() and (self._own[name] != MISSING).any()
        ]

    def varies(self, name: str) -> bool:
        return bool(np.ptp(self._own[name]))

    def by(self, names: list[str]) -> _Matches:
        ours, theirs = np.zeros_like(self._moments), np.zeros_like(self._stored_moments)
        for name in names:
            ours, theirs = mixed(ours, self._own[name]), mixed(theirs, self._stored[name])
        own, stored = mixed(ours, self._moments), np.sort(mixed(theirs, self._stored_moments))
        by_chance = counts_among(mixed(ours, self._neighbours), stored)
        return _Matches(counts_among(own, np.sort(own)), counts_among(own, stored), by_chance)


def is_same_again(sample: Sample, lookup: Lookup, old: Replaced, span: tuple[int, int]) -> bool:
    """Whether the load's events in this span are mostly the `old` ones, cleaned or not."""
    events = sample.events()
    if events is None or not len((events := events.only(within(events.times, span))).keys):
        return False
    compared = _Comparison(sample, events, lookup, old.covers)
    exact = compared.by(compared.names)
    if (exact.stored == exact.own).all():
        return True
    singly = (compared.by([name]) for name in compared.names if compared.varies(name))
    return any(
        (stored > 0).mean() - (by_chance > 0).mean() >= SAME_SHARE
        for _, stored, by_chance in (exact, *singly)
    )


def refuse_duplicates(sample: Sample, lookup: Lookup, change: Change, manifest: Manifest) -> None:
    events = sample.events()
    if events is None or not lookup.may_have(sample.earliest, sample.latest + SECOND_US):
        return
    replaced, files = Replaced.by(change, manifest), streams(events.columns[FILE])[0]
    compared = _Comparison(sample, events, lookup, lambda stored: ~replaced.covers(stored))
    repeats = _repeats(compared, files)
    # Loads that the user keeps apart by name may well have a handful of events in common.
    is_kept_apart = change.version.partition and manifest.named_loads(manifest.version)
    if repeats.sum() >= (LEAST_EXCESS if is_kept_apart else LEAST_MATCHES):
        label = sample.labels[np.bincount(files[repeats]).argmax()]
        start, end = map(_spelt, _span_to_replace(sample, compared.width_us))
        raise MutoscopeError(
            f"Nothing was loaded, as {label} repeats events that {manifest.table} has already. To "
            f"replace every stored event in this load's span of time, pass --replace-from {start} "
            f"--replace-until {end} or, to replace one partition, load its folder or pass "
            "--partition. To keep both copies, pass --allow-repeats."
        )


def _with_neighbours(events: Events) -> Ints:
    """[2, 2 * events]: each one's user and time, and then the next other user at that time.

    If there is only one user, the next other time stands in.
    """
    keys, times = events.keys, events.times
    if np.ptp(keys):
        return np.stack([np.append(keys, _next_other(keys)), np.tile(times, 2)])
    near = _next_other(times) if np.ptp(times) else np.full_like(times, EARLIEST)
    return np.stack([np.tile(keys, 2), np.append(times, near)])


def _next_other(values: Ints) -> Ints:
    changes = np.flatnonzero(values != np.roll(values, 1))
    return values[changes.take(changes.searchsorted(range(len(values)), "right"), mode="wrap")]


def _repeats(compared: _Comparison, files: Ints) -> Flags:
    """The sampled events that match, if they are too many to be coincidences."""
    if not (coincides := compared.by([]).stored > 0).any():
        return coincides
    if (names := compared.names) or not compared.has_columns:
        own, stored, by_chance = compared.by(names)
        matches, chances = stored >= own, by_chance >= own
        crowding = (np.maximum(own, stored) > 1).mean()
        if _are_many(matches, chances, EXACT_SHARE + crowding / 2, may_be_few=True):
            return matches
        if chances.mean() < RARE_CHANCE or np.ptp(files) == 0:
            in_copied_file = np.bincount(files, stored != own)[files] == 0
            if in_copied_file.any():
                return in_copied_file
    agreements = {name: (compared.by([name]).stored[coincides] > 0).mean() for name in names}
    for least in AGREEMENTS:
        agreeing = [name for name in names if agreements[name] >= least]
        own, stored, by_chance = compared.by(agreeing)
        matches, chances = stored == own, by_chance == own
        says_much = any(map(compared.varies, agreeing))
        if _are_many(matches, chances, CLEANED_SHARE + (own > 1).mean() / 2, says_much):
            return matches
    return np.zeros_like(coincides)


def _are_many(matches: Flags, chances: Flags, share: float, may_be_few: bool) -> bool:
    """In some stretch of time or, if it `may_be_few`, in most of a sample however small."""
    excess = matches.astype(int) - chances
    gains = np.append(0, (excess - share - chances.mean()).cumsum())
    if (gains - np.minimum.accumulate(gains)).max() >= max(LEAST_EXCESS, len(matches) / 100):
        return True
    return bool(may_be_few and excess.mean() >= SMALL_SHARE)


def _span_to_replace(sample: Sample, width_us: int) -> tuple[int, int]:
    """The load's own, out to a round time if a few more of its events would have reached that."""
    first, end = sample.earliest, sample.latest + width_us
    slack_us = (end - first) * min(20 / sample.count, 0.02)
    starts = (first // unit * unit for unit in ROUND_US)
    ends = (-(-end // unit) * unit for unit in ROUND_US)
    return (
        next((each for each in starts if first - each <= slack_us), first),
        next((each for each in ends if each - end <= slack_us), end),
    )


def _spelt(time_us: int) -> str:
    return f"{np.datetime64(time_us, 'us')}".removesuffix(".000000") + "Z"
