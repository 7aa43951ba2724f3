"""How a whole table gets into a store's folder: from a writer, its listing or a replica."""

import asyncio
import shutil
from pathlib import Path

from mutoscope.errors import Behind
from mutoscope.protocol.stream import Listing, Note
from mutoscope.replication.actions import Stored
from mutoscope.sequences.layout import manifest as manifests
from mutoscope.sequences.layout import notes
from mutoscope.sequences.layout.barred import BARRED
from mutoscope.sequences.layout.manifest import Manifest, Version
from mutoscope.sequences.layout.sealed import unseal
from mutoscope.sequences.remote.shelves import Borrowed
from mutoscope.sequences.writing.change import adopt, changing
from mutoscope_store.folder import TableFolder
from mutoscope_store.surroundings import Surroundings

COPY = "copy"


async def from_writer(folder: Path, listing: Listing, around: Surroundings) -> None:
    """Raises Behind if this store was given nothing to make the listed table from."""
    schema = listing.schema
    for staged in folder.glob(f"staged-*-{schema.identity}"):
        await asyncio.to_thread(_adopt, folder, staged, "staged-*")
        return
    extent = around.extents.get(schema.identity)
    if not listing.blank or (extent and extent.first > extent.base + 1):
        raise Behind(
            f"The bus lists a table {schema.table} that this store lacks. If no replica has it, "
            "load it anew, or run `mutoscope events restore --replace`."
        )
    manifest = Manifest(
        table=schema.table,
        identity=schema.identity,
        user=schema.user,
        shard=around.settings.shard,
        versions=[Version(_made_us(schema.identity), 0, columns=schema.columns, keyed_by="person")],
        places=manifests.place(schema.columns, {}),
    )

    def create() -> None:
        with changing(folder):
            # Before, so that it is never without them, and after, for a forget in between.
            notes.add_note(folder, notes.read_notes(folder.parent / BARRED))
            manifests.write_manifest(folder, manifest)
            notes.add_note(folder, notes.read_notes(folder.parent / BARRED))

    await asyncio.to_thread(create)


def is_blank(manifest: Manifest) -> bool:
    """Whether it was made from its listing, and a store that lacks it can make it so too."""
    return [version.made_us for version in manifest.versions] == [_made_us(manifest.identity)]


async def from_replica(address: str, folder: Path, around: Surroundings) -> Stored:
    shelf = await Borrowed.of(around.link, address, folder.name, whole=True)
    try:
        await asyncio.to_thread(shelf.copy_to, folder / COPY)
    finally:
        await shelf.give_back()
    copy = await asyncio.to_thread(TableFolder(folder / COPY, around.settings.shard).inspect)
    assert copy
    return copy


async def adopt_copy(folder: Path) -> None:
    await asyncio.to_thread(_adopt, folder, folder / COPY, COPY)


async def notes_from(address: str, folder: Path, around: Surroundings) -> None:
    shelf = await Borrowed.of(around.link, address, folder.name, whole=False)

    def add() -> None:
        notes.add_note(folder, unseal(b"".join(shelf.pieces(notes.NAME)), Note, address))

    await asyncio.to_thread(add)
    await shelf.give_back()


def _made_us(identity: str) -> int:
    return int(identity[:16], 16) // 1000


def _adopt(folder: Path, source: Path, leftovers: str) -> None:
    with changing(folder):
        adopt(folder, source)
        for path in folder.glob(leftovers):
            shutil.rmtree(path)
