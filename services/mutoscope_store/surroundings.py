"""What the tables of one store share: the bus, the folder, and the last look at both."""

import asyncio

from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.live.commits import Commits
from mutoscope.live.directory import Directory
from mutoscope.live.streams import Streams
from mutoscope.protocol.stream import Extent, Listing
from mutoscope.replication.roster import Roster
from mutoscope.sequences.reading.folder import Folder


class Surroundings:
    def __init__(self, link: Link, settings: Settings, folder: Folder) -> None:
        self.link, self.settings, self.folder = link, settings, folder
        self.streams, self.directory, self.roster = Streams(link), Directory(link.nats), Roster()
        self.commits = Commits(link)
        self.extents: dict[str, Extent] = {}
        self.listings: dict[str, Listing] = {}
        self.has_news = asyncio.Event()
        self._revision = -1

    async def survey(self) -> None:
        self.extents, revision = await self.streams.survey()
        if revision != self._revision:
            self.listings, self._revision = await self.directory.all(), revision

    async def announce(self, listing: Listing) -> None:
        """Lists the table's columns, and drops its forerunners' streams."""
        schema = listing.schema
        known = self.listings.get(schema.table)
        if not known or (known.schema.identity, known.schema.version) < (
            schema.identity,
            schema.version,
        ):
            self.listings[schema.table] = await self.directory.announce(listing)
        for old in list(self.extents.values()):
            if old.table == schema.table and old.identity < schema.identity:
                await self.streams.delete(old)
