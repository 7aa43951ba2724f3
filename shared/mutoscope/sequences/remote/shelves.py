"""Files that one process lends and another pulls, a piece at a time, over NATS."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import Borrow, Done, Piece, Shelf
from mutoscope.sequences.layout.sealed import make_durable
from mutoscope.sequences.writing.copying import Snapshot, copy_files, into

PIECE_TIMEOUT_S, IDLE_S = 10.0, 3600.0


class Shelves:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lent: dict[str, tuple[Snapshot, float]] = {}

    async def open(self) -> None:
        await self._link.serve(subjects.PIECE, self._link.address, self._on_piece)

    def lend(self, snapshot: Snapshot) -> Shelf:
        self._lent[name := secrets.token_hex(8)] = snapshot, time.monotonic()
        return Shelf(self._link.address, name, snapshot.files)

    def tidy(self) -> None:
        """A borrower that died never gives its shelf back."""
        self._lent = {k: v for k, v in self._lent.items() if time.monotonic() - v[1] < IDLE_S}

    async def _on_piece(self, piece: Piece) -> bytes:
        snapshot, _ = self._lent.pop(piece.shelf, (None, 0))
        if snapshot is None or piece.file is None:
            return b""
        self._lent[piece.shelf] = snapshot, time.monotonic()
        return await asyncio.to_thread(snapshot.piece, piece.file, piece.offset)


class Borrowed:
    """Made on the event loop, and read from another thread."""

    def __init__(self, link: Link, shelf: Shelf) -> None:
        self.files = shelf.files
        self._link, self._shelf, self._loop = link, shelf, asyncio.get_running_loop()

    @classmethod
    async def of(cls, link: Link, address: str, table: str, whole: bool) -> "Borrowed":
        done = await ask_store(link, subjects.BORROW, address, Borrow(table, whole))
        assert done.shelf
        return cls(link, done.shelf)

    def pieces(self, name: str) -> Iterator[bytes]:
        address, offset = self._shelf.address, 0
        while offset < self.files[name][0]:
            wanted = Piece(self._shelf.name, name, offset)
            asking = self._link.ask(subjects.PIECE, address, wanted, PIECE_TIMEOUT_S)
            try:
                piece = asyncio.run_coroutine_threadsafe(asking, self._loop).result(
                    2 * PIECE_TIMEOUT_S
                )
            except (NatsError, TimeoutError):
                piece = b""
            if not piece:
                raise MutoscopeError(f"{address} went away while its files were being copied.")
            offset += len(piece)
            yield piece

    def copy_to(self, folder: Path) -> None:
        """The folder appears only once it is whole."""
        draft = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(folder, ignore_errors=True)
        try:
            shutil.rmtree(draft, ignore_errors=True)
            copy_files(self, into(draft))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        make_durable(folder.parent)

    async def give_back(self) -> None:
        await self._link.tell(subjects.PIECE, self._shelf.address, Piece(self._shelf.name, None))


async def ask_store(
    link: Link, channel: subjects.Channel[subjects.Sent, Done], address: str, message: subjects.Sent
) -> Done:
    """Waits for as long as the store lives."""
    try:
        done = await link.ask_patiently(channel, address, message)
    except NatsError as error:
        raise MutoscopeError(f"The store {address} went away.") from error
    if done.error:
        raise MutoscopeError(f"{address}: {done.error}")
    return done
