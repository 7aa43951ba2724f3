"""A folder, or a bus, by what the caller names."""

from contextlib import AbstractContextManager, closing
from pathlib import Path

from mutoscope.sequences.files.addresses import Address
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.target import FolderTarget, Target

BUS_SCHEMES = ("nats://", "tls://")


def open_target(store: Address, progress: Progress) -> AbstractContextManager[Target]:
    if isinstance(store, str) and store.startswith(BUS_SCHEMES):
        from mutoscope.sequences.remote.target import BusTarget

        return closing(BusTarget(store, progress))
    return closing(FolderTarget(Path(store), progress))
