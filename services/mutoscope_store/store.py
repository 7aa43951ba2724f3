"""One replica of one shard, towards its readers."""

from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.limits import MAX_SCAN_VALUES
from mutoscope.protocol.public import ServiceStatus
from mutoscope.protocol.sequences import Join, Read, Scan, Tables, shard_name
from mutoscope.sequences.arrays import Arrays
from mutoscope.sequences.layout.manifest import check_shard, names_with_tombstones, read_manifest
from mutoscope.sequences.reading.folder import Folder
from mutoscope.sequences.remote.server import BulkService
from mutoscope_store.keeper import Keeper


class StoreService(BulkService):
    name = "store"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        if settings.store is None:
            raise MutoscopeError("The store needs its folder: pass --store DIR.")
        self._folder = Folder(settings.store, MAX_SCAN_VALUES, settings.shard)
        self._keeper: Keeper | None = None
        self._warm: set[str] = set()

    @property
    def found_as(self) -> list[str]:
        return [shard_name(*self.settings.shard), self.name]

    async def start(self) -> None:
        (path := self._folder.path).mkdir(parents=True, exist_ok=True)
        for name in names_with_tombstones(path):
            try:
                manifest = read_manifest(path / name)
            except MutoscopeError:
                continue  # its readers will hear of that
            if manifest:
                check_shard(manifest, self.settings.shard)
        # A connection of its own: readers cannot answer on it, and files hold no read up.
        address = f"{self.link.address}-keeper"
        nats = await open_connection(self.settings.nats_url, address, subjects.SERVICE_INBOX)
        self._keeper = Keeper(Link(nats, address), self.settings, self._folder)
        await self._keeper.start()
        await super().start()

    async def stop(self) -> None:
        await super().stop()
        if self._keeper:
            await self._keeper.stop()

    def status(self) -> ServiceStatus:
        status = super().status()
        status.store = self._keeper.status() if self._keeper else None
        return status

    def is_quick(self, request: Read | Join) -> bool:
        return isinstance(request, Scan) and request.table in self._warm and request.is_small

    def respond(self, request: Read | Join) -> Arrays:
        if isinstance(request, Join):
            raise MutoscopeError("A join goes to a connector.")
        if self._keeper and not isinstance(request, Tables):
            self._keeper.check_fit(request.table)
        arrays = self._folder.answer(request)
        if isinstance(request, Scan) and arrays["offsets"][-1]:
            self._warm.add(request.table)  # its first scan opens files, and may compile kernels
        return arrays
