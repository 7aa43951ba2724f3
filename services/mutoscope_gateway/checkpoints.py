"""Keeps large checkpoints out of a gateway's memory, as it holds one for each running job."""

import asyncio
import mmap
import tempfile
from typing import cast

from mutoscope.protocol.internal import Checkpoint

LARGE_BYTES = 1_000_000


async def page_out(checkpoint: Checkpoint) -> None:
    """Its state becomes a view of a nameless file, which goes with the last reference to it."""
    if len(checkpoint.state) > LARGE_BYTES:
        checkpoint.state = await asyncio.to_thread(_mapped, checkpoint.state)


def _mapped(state: bytes) -> bytes:
    with tempfile.TemporaryFile() as file:
        file.write(state)
        file.flush()
        return cast(bytes, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
