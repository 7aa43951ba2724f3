"""The sequence store as a service. It only reads: loads and compactions are other processes."""

from mutoscope.bus.link import Link
from mutoscope.bus.settings import Settings
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.sequences import Join, Read
from mutoscope.sequences.arrays import Arrays
from mutoscope.sequences.reading.folder import Folder
from mutoscope.sequences.remote.server import BulkService
from mutoscope.sequences.remote.wire import MAX_VALUES


class StoreService(BulkService):
    name = "store"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        if settings.store is None:
            raise MutoscopeError("The store needs its folder: pass --store DIR.")
        self._folder = Folder(settings.store, MAX_VALUES)

    def respond(self, request: Read | Join) -> Arrays:
        if isinstance(request, Join):
            raise MutoscopeError("A join goes to a connector.")
        return self._folder.answer(request)


serve = StoreService.run
