"""Which stores hold each shard, how far each has come, and when enough of them have a record.

A record may be acknowledged once a store of each shard that it concerns has synced it.
"""

from collections.abc import Iterable, Iterator

from mutoscope.protocol.ids import SCRAMBLE, SHUFFLE, user_id
from mutoscope.protocol.stream import ReplicaStatus, StoreReport

REPORT_EVERY_S = 0.5
SILENCE_S = 3.0
MISSED_S = 600.0  # so long, a silent store keeps its place in a stream that has room
BITS = 2**64 - 1
Concerned = Iterable[int | str] | int | None
"""The shards of some users, the shard of one number, or all shards."""


class Membership:
    """What every store last said of itself, and what follows from that."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[StoreReport, float]] = {}

    def hear(self, report: StoreReport, now_s: float) -> None:
        self._heard = {k: v for k, v in self._heard.items() if now_s - v[1] < MISSED_S}
        self._heard[report.address] = report, now_s

    def by_shard(self, now_s: float, within_s: float = SILENCE_S) -> list[list[StoreReport]]:
        """For as many shards as the latest report tells of, the replicas of each."""
        recent = [pair for pair in self._heard.values() if now_s - pair[1] < within_s]
        count = max(recent, key=lambda pair: pair[1])[0].shards if recent else 0
        return [[r for r, _ in recent if (r.shard, r.shards) == (n, count)] for n in range(count)]

    def replicas(
        self, me: str, shard: tuple[int, int], table: str, now_s: float
    ) -> Iterator[tuple[str, ReplicaStatus]]:
        """The other stores of a shard that follow the table's stream."""
        for report, heard_s in self._heard.values():
            is_peer = (report.shard, report.shards) == shard and report.address != me
            theirs = report.tables.get(table) if is_peer and now_s - heard_s < SILENCE_S else None
            if theirs and theirs.joins is not None:
                yield report.address, theirs

    def followers(self, table: str, identity: str, now_s: float) -> list[list[ReplicaStatus]]:
        """For each shard, the replicas that follow this table's stream, and are not stuck."""
        shards = ([r.tables.get(table) for r in replicas] for replicas in self.by_shard(now_s))
        return [
            [s for s in each if s and s.identity == identity and s.is_following] for each in shards
        ]

    def safe_to_purge(self, table: str, identity: str, now_s: float, within_s: float) -> int:
        """The serial that every shard holds durably, in each of its replicas that is not stuck."""

        def held(status: ReplicaStatus | None) -> int:
            return status.durable if status and status.identity == identity else 0

        reached = []
        for replicas in self.by_shard(now_s, within_s):
            statuses = [report.tables.get(table) for report in replicas]
            healthy = [each for each in statuses if not (each and each.trouble)]
            reached.append(min(map(held, healthy), default=max(map(held, statuses), default=0)))
        return min(reached, default=0)


class Quorum:
    def __init__(self, concerned: Concerned) -> None:
        self.shards = 0
        self._concerned = concerned
        self._lacking: set[int] = set()

    @property
    def is_met(self) -> bool:
        return bool(self.shards) and not self._lacking

    @property
    def lacking(self) -> int | None:
        """A shard that has yet to answer, once any has told how many there are."""
        return min(self._lacking, default=None)

    def hear(self, shard: int, shards: int) -> None:
        if shards != self.shards:
            self.shards, self._lacking = shards, self._needed(shards)
        self._lacking.discard(shard)

    def _needed(self, shards: int) -> set[int]:
        if self._concerned is None:
            return set(range(shards))
        if isinstance(self._concerned, int):
            return {self._concerned}
        found: set[int] = set()
        for user in self._concerned:
            found.add(shard_of(user, shards))
            if len(found) == shards:
                break
        return found


def shard_of(user: int | str, shards: int) -> int:
    """As the store's `shards_of`, for one user and without numpy, which a gateway does not load."""
    key = user_id(user) * SCRAMBLE & BITS
    return (((key ^ key >> 31) * SHUFFLE & BITS) >> 32) * shards >> 32
