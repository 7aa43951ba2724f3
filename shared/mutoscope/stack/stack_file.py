"""`DIR/stack.json`: where a running stack listens, and which processes make it up."""

import tempfile
from pathlib import Path

import msgspec

from mutoscope.errors import MutoscopeError

NAME = "stack.json"
STORE = "store"  # the sequence store's folder, beside it


class ProcessEntry(msgspec.Struct):
    service: str
    region: str | None
    pid: int


class StackFile(msgspec.Struct, kw_only=True):
    format: int = 1
    nats_url: str
    reader_nats_url: str
    admin_nats_url: str
    http_url: str | None = None
    api_key: str | None = None
    processes: list[ProcessEntry]

    def write(self, folder: Path) -> None:
        # A temporary file is private from its creation, and the rename is atomic.
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".stack-", delete=False) as draft:
            draft.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        Path(draft.name).replace(folder / NAME)

    @classmethod
    def read(cls, folder: Path) -> "StackFile":
        try:
            return msgspec.json.decode((folder / NAME).read_bytes(), type=cls)
        except FileNotFoundError as error:
            raise MutoscopeError(
                f"No stack is ready in {folder}. Start one with `mutoscope up --data {folder}`, "
                "and wait until it says that it is ready."
            ) from error
        except msgspec.DecodeError as error:
            raise MutoscopeError(f"{folder / NAME} is damaged: {error}") from error
