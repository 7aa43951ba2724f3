"""A folder, or a bus, by what the caller names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from mutoscope.errors import naming_shortages
from mutoscope.protocol.urls import local_folder
from mutoscope.sequences.sources.addresses import Address
from mutoscope.sequences.store import Store
from mutoscope.sequences.writing.build import Progress
from mutoscope.sequences.writing.target import FolderTarget, Target

BUS_SCHEMES = ("nats://", "tls://")


def is_served(store: Address) -> bool:
    return isinstance(store, str) and store.startswith(BUS_SCHEMES)


@contextmanager
def open_target(store: Address, progress: Progress) -> Iterator[Target]:
    with naming_shortages(), closing(_target(store, progress)) as target:
        yield target


def open_reader(store: Address, patience_s: float = 30.0) -> Store:
    if is_served(store):
        return Store.connect(str(store), flight=False, patience_s=patience_s)
    return Store.open(store)


def _target(store: Address, progress: Progress) -> Target:
    if is_served(store):
        from mutoscope.sequences.remote.target import BusTarget

        return BusTarget(str(store), progress)
    return FolderTarget(local_folder(store, "a store"), progress)
