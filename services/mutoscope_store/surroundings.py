"""What the tables of one store share: the bus, the folder, and the last look at both."""

import asyncio
import time

from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.live.directory import Directory
from mutoscope.live.roster import MISSED_S, SILENCE_S, Roster
from mutoscope.live.streams import Extent, Streams
from mutoscope.protocol.sequences import Schema
from mutoscope.protocol.stream import Listing, Standing
from mutoscope.sequences.reading.folder import Folder


class Surroundings:
    def __init__(self, link: Link, settings: Settings, folder: Folder) -> None:
        self.link, self.settings, self.folder = link, settings, folder
        self.streams, self.directory, self.roster = Streams(link), Directory(link.nats), Roster()
        self.extents: dict[str, Extent] = {}
        self.listings: dict[str, Listing] = {}
        self.has_news = asyncio.Event()
        self._revision = -1
        self._started_s = time.monotonic()

    async def survey(self) -> None:
        self.extents, revision = await self.streams.survey()
        if revision != self._revision:
            self.listings, self._revision = await self.directory.all(), revision

    def replicas(self, table: str) -> list[tuple[str, Standing]]:
        """The most advanced first."""
        found = self.roster.replicas(
            self.link.address, self.settings.shard, table, time.monotonic()
        )
        return sorted(
            found, key=lambda r: (r[1].identity, r[1].version, r[1].applied), reverse=True
        )

    async def announce(self, schema: Schema) -> None:
        """Gives the table a stream, lists its columns, and drops its forerunners' streams."""
        if schema.identity not in self.extents:
            await self.streams.create(schema.table, schema.identity, schema.serial)
        known = self.listings.get(schema.table)
        if not known or (known.schema.identity, known.schema.version) < (
            schema.identity,
            schema.version,
        ):
            self.listings[schema.table] = await self.directory.announce(Listing(schema))
        for old in list(self.extents.values()):
            if old.table == schema.table and old.identity < schema.identity:
                await self.streams.delete(old.identity)

    async def purge(self, extent: Extent) -> None:
        """While the stream has room it waits for silent replicas, to spare them a copy."""
        now_s, has_room = time.monotonic(), extent.size_bytes < self.settings.backlog_bytes / 2
        if not has_room or now_s - self._started_s > SILENCE_S:
            within_s = MISSED_S if has_room else SILENCE_S
            held = self.roster.safe_to_purge(extent.table, extent.identity, now_s, within_s)
            await self.streams.purge(extent, held)
