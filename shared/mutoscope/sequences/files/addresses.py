"""Paths and `s3://` addresses alike, as one of Arrow's file systems and a path in it."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError

Address = str | os.PathLike[str]


def is_remote(address: Address) -> bool:
    return isinstance(address, str) and address.startswith("s3://")


def resolve(address: Address) -> tuple[fs.FileSystem, str]:
    if not is_remote(address):
        return fs.LocalFileSystem(), str(Path(address).absolute())
    try:
        system, path = fs.FileSystem.from_uri(address)
    except (pa.ArrowException, OSError) as error:
        cause = str(error).replace(str(address), "it")
        raise MutoscopeError(f"Cannot use {shown(address)}: {cause}") from None
    return system, path.rstrip("/")


def shown(address: Address) -> str:
    """Absolute, and without credentials, so that it can be printed and kept."""
    if not is_remote(address):
        return str(Path(address).absolute())
    parts = urlsplit(str(address))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
