"""Makes files, and the names in folders, survive a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def make_durable(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears only once it is whole, and an earlier one stays until then.

    A path has one draft, so it takes one writer at a time.
    """
    draft = path.with_name(f"{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        make_durable(draft, path.parent)  # the folder too, for the files that this one names
        draft.replace(path)
        make_durable(path.parent)
    finally:
        draft.unlink(missing_ok=True)
