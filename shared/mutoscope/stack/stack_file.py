"""`DIR/stack.json`: where a running stack listens, and which processes make it up."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.urls import local_folder

NAME = "stack.json"
STORE = "store"  # the sequence store's folder, beside it
VIDEOS = "videos"
FORMAT = 1
POSTGRES_URL, OPERATOR_KEY = "MUTOSCOPE_POSTGRES_URL", "MUTOSCOPE_OPERATOR_KEY"

T = TypeVar("T")


class ProcessEntry(msgspec.Struct):
    service: str
    region: str | None
    pid: int


class StackFile(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    nats_url: str
    reader_nats_url: str
    admin_nats_url: str
    http_url: str
    api_key: str
    postgres_url: str | None
    processes: list[ProcessEntry]
    tls_cert: str | None = None
    tls_key: str | None = None

    def verifiable(self, http_url: str) -> str:
        """A gateway's URL for our own client, which then trusts the stack's certificate alone."""
        if not self.tls_cert:
            return http_url
        from mutoscope.bus.certificate import name_in  # slow to import

        return (
            f"{http_url}?{urlencode({'ca': self.tls_cert, 'name': name_in(Path(self.tls_cert))})}"
        )

    @classmethod
    def read(cls, folder: Path) -> "StackFile":
        try:
            return read_private(local_folder(folder, "a stack") / NAME, cls)
        except FileNotFoundError as error:
            raise MutoscopeError(
                f"No stack is ready in {folder}. Start one with `mutoscope up --data {folder}`, "
                "and wait until it says that it is ready."
            ) from error


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise MutoscopeError(f"A stack is already running in {folder}.") from error
        yield


class _Versioned(msgspec.Struct):
    format: int


def write_private(path: Path, value: msgspec.Struct) -> None:
    # A temporary file is private from its creation, and the rename is atomic.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft-", delete=False) as draft:
        draft.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    make_durable(Path(draft.name))
    Path(draft.name).replace(path)


def read_private(path: Path, kind: type[T]) -> T:
    try:
        if msgspec.json.decode(content := path.read_bytes(), type=_Versioned).format > FORMAT:
            raise MutoscopeError(f"{path} is from a later Mutoscope. Upgrade this one.")
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise MutoscopeError(f"{path} is damaged: {error}") from error
