"""Durable file operations, and the envelope of the small JSON files that are replaced whole.

The envelope is {"format": N, "checksum": XXH3 of the content, "content": ...}.
"""

import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from mutoscope.durability import make_durable, replacing
from mutoscope.errors import Damaged, MutoscopeError

FORMAT, OLDEST_FORMAT = 3, 2
Stamp = tuple[int, int, int] | None
T = TypeVar("T")
OWN_NAME = re.compile(r"(segment|live|tallies)-[0-9a-f]{16}")
FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class _Envelope(msgspec.Struct):
    format: int
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw()


def encode_envelope(content: object) -> bytes:
    body = msgspec.json.encode(content)
    return msgspec.json.encode(_Envelope(FORMAT, xxh3_64_hexdigest(body), msgspec.Raw(body)))


def decode_envelope(data: bytes, kind: type[T], label: object) -> T:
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


def format_of(envelope: bytes) -> int:
    return msgspec.json.decode(envelope, type=_Envelope).format


def read_envelope(path: Path, kind: type[T]) -> T | None:
    try:
        return decode_envelope(path.read_bytes(), kind, path)
    except FileNotFoundError:
        return None


def write_envelope(path: Path, content: object) -> None:
    """The caller holds a lock, as there is one draft."""
    with replacing(path) as file:
        file.write(encode_envelope(content))
    make_durable(path.parent.parent)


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


def new_name(kind: Literal["segment", "live", "tallies"]) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def scratch_folder(table: Path) -> Path:
    """On the table's own disk, which has room for its data, as /tmp may not."""
    return Path(tempfile.mkdtemp(prefix="scratch-", dir=table))


def link_folder(source: Path, target: Path) -> None:
    """The source stays whole, so a writer that is killed before its commit can begin again."""
    shutil.copytree(source, target, copy_function=os.link)
    make_durable(target, *(path for path in target.rglob("*") if path.is_dir()))
