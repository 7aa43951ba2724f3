"""How a whole table gets into a store's folder: from a writer, its listing or a replica."""

import asyncio
import shutil
from pathlib import Path

from mutoscope.protocol.stream import Listing, Note
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout import notes
from mutoscope.sequences.layout.manifest import Manifest, Version
from mutoscope.sequences.layout.sealed import unseal
from mutoscope.sequences.remote.shelves import Borrowed
from mutoscope.sequences.writing.change import adopt, changing
from mutoscope_store.surroundings import Surroundings

COPY = "copy"


async def from_writer(folder: Path, listing: Listing, around: Surroundings) -> bool:
    """False if this store was given nothing to make the listed table from."""
    schema = listing.schema
    for staged in folder.glob(f"staged-*-{schema.identity}"):
        await asyncio.to_thread(_adopt, folder, staged, "staged-*")
        return True
    extent = around.extents.get(schema.identity)
    if not listing.blank or (extent and extent.first > 1):
        return False
    manifest = Manifest(
        table=schema.table,
        identity=schema.identity,
        user=schema.user,
        shard=around.settings.shard,
        versions=[Version(int(schema.identity[:16], 16) // 1000, 0, columns=schema.columns)],
        places=manifests.place(schema.columns, {}),
    )

    def create() -> None:
        with changing(folder):
            manifests.write_manifest(folder, manifest)

    await asyncio.to_thread(create)
    return True


async def from_replica(address: str, folder: Path, around: Surroundings) -> None:
    shelf = await Borrowed.of(around.link, address, folder.name, whole=True)
    try:
        await asyncio.to_thread(shelf.copy_to, folder / COPY)
    finally:
        await shelf.give_back()
    await asyncio.to_thread(_adopt, folder, folder / COPY, COPY)


async def notes_from(address: str, folder: Path, around: Surroundings) -> None:
    shelf = await Borrowed.of(around.link, address, folder.name, whole=False)

    def add() -> None:
        notes.add_note(folder, unseal(b"".join(shelf.pieces(notes.NAME)), Note, address))

    await asyncio.to_thread(add)
    await shelf.give_back()


def _adopt(folder: Path, source: Path, leftovers: str) -> None:
    with changing(folder):
        adopt(folder, source)
        for path in folder.glob(leftovers):
            shutil.rmtree(path)
