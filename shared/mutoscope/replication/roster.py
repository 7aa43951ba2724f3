"""What every store last said of itself, and what follows from that. It does no I/O."""

from collections.abc import Iterator

from mutoscope.protocol.stream import Standing, StoreReport

REPORT_EVERY_S = 0.5
SILENCE_S = 3.0
MISSED_S = 600.0  # so long, a silent store keeps its place in a stream that has room


class Roster:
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
    ) -> Iterator[tuple[str, Standing]]:
        """The other stores of a shard that follow the table's stream."""
        for report, heard_s in self._heard.values():
            is_twin = (report.shard, report.shards) == shard and report.address != me
            theirs = report.tables.get(table) if is_twin and now_s - heard_s < SILENCE_S else None
            if theirs and theirs.joins is not None:
                yield report.address, theirs

    def followers(self, table: str, identity: str, now_s: float) -> list[list[Standing]]:
        """For each shard, the replicas that follow this table's stream, and are not stuck."""
        shards = ([r.tables.get(table) for r in replicas] for replicas in self.by_shard(now_s))
        return [
            [s for s in each if s and s.identity == identity and s.is_following] for each in shards
        ]

    def safe_to_purge(self, table: str, identity: str, now_s: float, within_s: float) -> int:
        """The serial that every shard holds durably, in each of its replicas that is not stuck."""

        def held(standing: Standing | None) -> int:
            return standing.durable if standing and standing.identity == identity else 0

        reached = []
        for replicas in self.by_shard(now_s, within_s):
            standings = [report.tables.get(table) for report in replicas]
            sound = [each for each in standings if not (each and each.trouble)]
            reached.append(min(map(held, sound), default=max(map(held, standings), default=0)))
        return min(reached, default=0)
