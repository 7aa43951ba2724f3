"""A small JSON file that is replaced whole: {"format": N, "checksum": XXH3, "content": ...}."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from mutoscope.errors import Damaged, MutoscopeError

FORMAT, OLDEST_FORMAT = 3, 2
Stamp = tuple[int, int, int] | None
T = TypeVar("T")


class _Envelope(msgspec.Struct):
    format: int
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw()


def seal(content: object) -> bytes:
    body = msgspec.json.encode(content)
    return msgspec.json.encode(_Envelope(FORMAT, xxh3_64_hexdigest(body), msgspec.Raw(body)))


def unseal(data: bytes, kind: type[T], label: object) -> T:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if not OLDEST_FORMAT <= envelope.format <= FORMAT:
            advice = "Upgrade Mutoscope." if envelope.format > FORMAT else "Load its events anew."
            raise MutoscopeError(
                f"{label} has format {envelope.format}, and this release reads formats "
                f"{OLDEST_FORMAT} to {FORMAT}. {advice}"
            )
        if xxh3_64_hexdigest(envelope.content) != envelope.checksum:
            raise damaged(label)
        return msgspec.json.decode(envelope.content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(label) from error


def read_sealed(path: Path, kind: type[T]) -> T | None:
    try:
        return unseal(path.read_bytes(), kind, path)
    except FileNotFoundError:
        return None


def write_sealed(path: Path, content: object) -> None:
    """The caller holds a lock, as there is one draft."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(seal(content))
    make_durable(draft, path.parent)
    draft.replace(path)
    make_durable(path.parent, path.parent.parent)


def make_durable(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def stamp_of(path: str) -> Stamp:
    """What changes when a file does. None if there is no such file."""
    try:
        found = os.stat(path)  # noqa: PTH116, as a Path would double the cost of each read's look
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def damaged(label: object, cause: object = "it fails its checksum") -> Damaged:
    return Damaged(f"{label} is damaged: {cause}.")
