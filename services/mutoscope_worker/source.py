"""What a worker's SPEC and flags stand for at this moment, found without loading anything."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from mutoscope.errors import JobError
from mutoscope.models.version import files_at
from mutoscope.protocol.model_file import is_model_file, read_model_file
from mutoscope.protocol.setup import Setup

DIFFUSERS = "diffusers:"


class Source:
    def __init__(self, spec: str, flags: Setup) -> None:
        self.given, self.flags = spec, flags

    def read(self) -> tuple[str, Setup]:
        """The SPEC and the setup, which a model file may hold. Raises JobError."""
        if is_model_file(self.given):
            return read_model_file(Path(self.given).expanduser(), self.flags)
        return self.given, self.flags

    def stamp(self, more: Iterable[str] = ()) -> str:
        """Changes with the settings, with any of the files and with where a link leads."""
        try:
            spec, setup = self.read()
        except JobError as error:
            spec, setup = error.message, self.flags
        roots = [spec.removeprefix(DIFFUSERS), *(lora.path for lora in setup.loras), *more]
        stamps = []
        for root in roots:
            with suppress(OSError):
                for path in files_at(Path(root)):
                    found = path.stat()
                    stamps.append((bytes(path.resolve()), found.st_size, found.st_mtime_ns))
        return hashlib.sha256(msgspec.msgpack.encode([repr((spec, setup)), stamps])).hexdigest()
