"""How a whole table gets into a store's folder: from a writer, its listing or a replica."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from mutoscope.bus.link import Link
from mutoscope.errors import Behind, Damaged, MutoscopeError
from mutoscope.protocol.ids import are_related
from mutoscope.protocol.stream import Extent, Listing, Tombstones
from mutoscope.sequences.checkpoint import adopt
from mutoscope.sequences.columns import place
from mutoscope.sequences.manifest import (
    NO_BASELINE,
    Manifest,
    Version,
    made_us_of,
    read_manifest,
    write_manifest,
)
from mutoscope.sequences.remote.transfer import RemoteFiles
from mutoscope.sequences.tombstones import (
    FORGOTTEN_USERS,
    TOMBSTONES,
    add_tombstones,
    read_tombstones,
)
from mutoscope.sequences.write_lock import write_lock

COPY = "copy"


async def from_writer(
    folder: Path, listing: Listing, extent: Extent | None, shard: tuple[int, int]
) -> None:
    """Raises Behind if this store was given nothing to make the listed table from."""
    schema = listing.schema
    for staged in folder.glob(f"staged-*-{schema.identity}"):
        await asyncio.to_thread(_adopt, folder, staged, "staged-*")
        return
    _check_related(folder, schema.identity)
    if not listing.blank or (extent and extent.first > extent.base + 1):
        raise Behind(
            f"The bus lists a table {schema.table} that this store lacks. If no replica has it, "
            "load it anew, or run `mutoscope events restore --replace`."
        )
    manifest = Manifest(
        table=schema.table,
        identity=schema.identity,
        user=schema.user,
        shard=shard,
        versions=[
            Version(made_us_of(schema.identity), 0, columns=schema.columns, keyed_by="person")
        ],
        places=place(schema.columns, {}),
        baseline=NO_BASELINE,
    )

    def create() -> None:
        with write_lock(folder):
            # Before, so that it is never without them, and after, for a forget in between.
            add_tombstones(folder, read_tombstones(folder.parent / FORGOTTEN_USERS))
            write_manifest(folder, manifest)
            add_tombstones(folder, read_tombstones(folder.parent / FORGOTTEN_USERS))

    await asyncio.to_thread(create)


async def from_replica(link: Link, address: str, folder: Path) -> Path:
    """Returns the copy, which lies beside the table's own files until it is adopted."""
    file_set = await RemoteFiles.of(link, address, folder.name, whole=True)
    try:
        await asyncio.to_thread(file_set.copy_to, folder / COPY)
    finally:
        await file_set.release()
    return folder / COPY


async def adopt_copy(folder: Path) -> None:
    await asyncio.to_thread(_adopt, folder, folder / COPY, COPY)


async def tombstones_from(link: Link, address: str, folder: Path) -> None:
    file_set = await RemoteFiles.of(link, address, folder.name, whole=False)
    await asyncio.to_thread(lambda: add_tombstones(folder, file_set.decode(TOMBSTONES, Tombstones)))
    await file_set.release()


def _check_related(folder: Path, identity: str) -> None:
    """A table gives way only to one that was made to replace it, or its events would be lost."""
    ours = None
    with suppress(Damaged):
        ours = read_manifest(folder)
    if ours and not (ours.dropped or are_related(ours.identity, identity)):
        raise MutoscopeError(
            f"The bus lists a newer table {ours.table} that was made apart from this store's. If "
            "the stores belong to different stacks, give each its own bus. To have the newer one "
            "here, remove the table's folder from this store."
        )


def _adopt(folder: Path, source: Path, leftovers: str) -> None:
    with write_lock(folder):
        adopt(folder, source)
        for path in folder.glob(leftovers):
            shutil.rmtree(path)
