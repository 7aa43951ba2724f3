"""Copies a checkpoint's files from one process to another over NATS, a piece at a time.

No library does this. Arrow Flight needs a route between the two, and a writer may reach only the
bus. JetStream's object store would leave a copy of the events on the server's disk, where a forget
cannot erase it.
"""

import asyncio
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from nats.errors import Error as NatsError

from mutoscope.bus.link import Link
from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.stream import CheckpointRequest, Done, FileSet, Piece
from mutoscope.sequences.checkpoint import Checkpoint, copy_files, into
from mutoscope.sequences.files import decode_envelope

T = TypeVar("T")
PIECE_TIMEOUT_S, IDLE_S = 10.0, 3600.0


class FileServer:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._shared: dict[str, tuple[Checkpoint, float]] = {}

    async def open(self) -> None:
        await self._link.serve(subjects.PIECE, self._link.address, self._on_piece)

    def share(self, checkpoint: Checkpoint) -> FileSet:
        self._shared[name := secrets.token_hex(8)] = checkpoint, time.monotonic()
        return FileSet(self._link.address, name, checkpoint.files)

    def tidy(self) -> None:
        """A reader that died never releases its files."""
        self._shared = {k: v for k, v in self._shared.items() if time.monotonic() - v[1] < IDLE_S}

    async def _on_piece(self, piece: Piece) -> bytes:
        checkpoint, _ = self._shared.pop(piece.file_set, (None, 0))
        if checkpoint is None or piece.file is None:
            return b""
        self._shared[piece.file_set] = checkpoint, time.monotonic()
        return await asyncio.to_thread(checkpoint.piece, piece.file, piece.offset)


class RemoteFiles:
    """Made on the event loop, and read from another thread."""

    def __init__(self, link: Link, file_set: FileSet) -> None:
        self.files = file_set.files
        self._link, self._file_set, self._loop = link, file_set, asyncio.get_running_loop()

    @classmethod
    async def of(cls, link: Link, address: str, table: str, whole: bool) -> "RemoteFiles":
        done = await ask_store(link, subjects.CHECKPOINT, address, CheckpointRequest(table, whole))
        assert done.file_set
        return cls(link, done.file_set)

    def pieces(self, name: str) -> Iterator[bytes]:
        address, offset = self._file_set.address, 0
        while offset < self.files[name][0]:
            wanted = Piece(self._file_set.name, name, offset)
            pending = self._link.ask(subjects.PIECE, address, wanted, PIECE_TIMEOUT_S)
            try:
                piece = asyncio.run_coroutine_threadsafe(pending, self._loop).result(
                    2 * PIECE_TIMEOUT_S
                )
            except (NatsError, TimeoutError):
                piece = b""
            if not piece:
                raise MutoscopeError(f"{address} went away while its files were being copied.")
            offset += len(piece)
            yield piece

    def decode(self, name: str, kind: type[T]) -> T:
        """A small file in an envelope, such as the manifest."""
        return decode_envelope(b"".join(self.pieces(name)), kind, self._file_set.address)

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

    async def release(self) -> None:
        await self._link.tell(
            subjects.PIECE, self._file_set.address, Piece(self._file_set.name, None)
        )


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
