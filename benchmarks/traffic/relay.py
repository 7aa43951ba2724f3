"""Carries bytes between two sockets, with a delay, a tap and a switch."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Relay:
    """While `is_open` is clear, nothing arrives and nothing is reset, as in a real partition."""

    def __init__(self, connect: Callable[[], Awaitable[Streams]], delay_s: float = 0.0) -> None:
        self.tapped: list[bytearray] | None = None
        self.is_open = asyncio.Event()
        self.is_open.set()
        self._connect, self._delay_s = connect, delay_s

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await self._connect()
            await asyncio.gather(
                self._carry(reader, far_writer, 0), self._carry(far_reader, writer, 1)
            )
        writer.close()

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: int
    ) -> None:
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def take() -> None:
            with suppress(OSError):
                while data := await reader.read(1 << 20):
                    under_way.put_nowait((time.perf_counter() + self._delay_s, data))
            under_way.put_nowait((0.0, b""))

        taking = asyncio.create_task(take())
        while True:
            due_s, data = await under_way.get()
            await asyncio.sleep(due_s - time.perf_counter())
            await self.is_open.wait()
            if not data or writer.is_closing():
                break
            if self.tapped is not None:
                self.tapped[way] += data
            writer.write(data)
        taking.cancel()
        writer.close()
