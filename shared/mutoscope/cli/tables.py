"""What the `events` commands share: which store and which table they are about."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.urls import local_folder
from mutoscope.stack.stack_file import StackFile

if TYPE_CHECKING:
    from mutoscope.sequences import Store

StoreFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The store's folder.")]
Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A running stack's folder, in place of --store.")
]
TableName = Annotated[str, typer.Option(metavar="T", help="The table.")]
Version = Annotated[int | None, typer.Option(metavar="N", help="Default: the latest.")]
EITHER = "Give either --store DIR or --data DIR, or set MUTOSCOPE_NATS_URL."


def store_to_change(store: Path | None, data: Path | None) -> Path | str:
    if store and not data:
        return local_folder(store, "a store")
    if data and not store:
        return StackFile.read(data).admin_nats_url
    if store or not (url := os.environ.get("MUTOSCOPE_NATS_URL")):
        raise MutoscopeError(EITHER)
    return url if "://" in url else f"nats://{url}"


def open_store(store: Path | None, data: Path | None, flight: bool = False) -> "Store":
    from mutoscope.sequences import Store

    if store and data:
        raise MutoscopeError(EITHER)
    if store:
        return Store.open(store)
    url = StackFile.read(data).reader_nats_url if data else None
    return Store.connect(url, flight=flight, patience_s=10)
