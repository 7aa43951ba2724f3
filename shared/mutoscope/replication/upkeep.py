"""When a replica folds its tail, purges the stream, and publishes orders of its own."""

from mutoscope.protocol.stream import Extent, Standing
from mutoscope.replication.actions import Action, Fold, Purge, Reorder, Stored, Trim
from mutoscope.replication.roster import MISSED_S, SILENCE_S, Roster

FOLD_AFTER_S, RETRY_S, PURGE_EVERY_S, SOONEST_TRIM_S = 600.0, 2.0, 0.25, 60.0
MOST_TAIL_BYTES = 8 * 10**9


class Upkeep:
    """`failure` is what the last fold raised, until one succeeds."""

    def __init__(
        self, table: str, roster: Roster, fold_events: int, backlog_bytes: int, now_s: float
    ) -> None:
        self.is_folding = False
        self.failure: Exception | None = None
        self._table, self._roster = table, roster
        self._fold_events, self._backlog_bytes = fold_events, backlog_bytes
        self._started_s = self._folded_s = self._trimmed_s = now_s
        self._purged_s = self._reordered_s = now_s

    def fold(self, stored: Stored, now_s: float) -> list[Action]:
        if stored.cursor.serial == stored.folded:
            self._folded_s, self.failure = now_s, None
        is_due = (
            stored.ordered > stored.folded
            or stored.tail_events >= self._fold_events
            or stored.tail_bytes >= MOST_TAIL_BYTES
            or now_s - self._folded_s > FOLD_AFTER_S
        )
        if self.failure:
            is_due = now_s - self._folded_s > RETRY_S
        if self.is_folding or not is_due:
            return []
        self.is_folding = True
        return [Fold()]

    def folded(self, failure: Exception | None, now_s: float) -> None:
        self.is_folding, self.failure, self._folded_s = False, failure, now_s

    def purge(self, extent: Extent, now_s: float) -> list[Action]:
        """While the stream has room it waits for silent replicas, to spare them a copy."""
        has_room = extent.size_bytes < self._backlog_bytes / 2
        has_heard_all = now_s - self._started_s > SILENCE_S
        if now_s - self._purged_s < PURGE_EVERY_S or (has_room and not has_heard_all):
            return []
        self._purged_s, within_s = now_s, MISSED_S if has_room else SILENCE_S
        held = self._roster.safe_to_purge(self._table, extent.identity, now_s, within_s)
        before = min(held, extent.last)
        return [Purge(extent, before)] if before > extent.first else []

    def order(self, stored: Stored, ours: Standing, shard: int, now_s: float) -> list[Action]:
        """A trim waits until the shards are level, so none is ever two versions behind.

        One that is a version behind, and has read past its order, lost that order with the bus.
        """
        shards = self._roster.followers(self._table, ours.identity, now_s)
        others = [each for n, replicas in enumerate(shards) if n != shard for each in replicas]
        if not ours.is_settled:
            return []
        if now_s - self._reordered_s > RETRY_S and any(
            each.is_settled and each.version == ours.version - 1 and each.applied >= ours.ordered
            for each in others
        ):
            self._reordered_s = now_s
            return [Reorder()]
        is_level = all(shards) and all(e.is_settled and e.version == ours.version for e in others)
        is_due = stored.needs_trim and now_s - self._trimmed_s > SOONEST_TRIM_S
        if shard == 0 and is_level and is_due:
            self._trimmed_s = now_s
            return [Trim()]
        return []
