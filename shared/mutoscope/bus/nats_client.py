"""nats-py's client, without the two queues that it passes every message through.

Each has a task of its own, and together they cost more than a small message's own handling. This
is the only file that uses nats-py's private names.
"""

import asyncio
from functools import partial
from typing import Any

from nats.aio.client import Client
from nats.aio.transport import TcpTransport

MOST_UNSENT_BYTES = 65_536


class Inline(partial[Any]):
    """A subscription's callback that is called as each message is read, so it must not wait."""


class NatsClient(Client):
    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        subscription = self._subs.get(sid)
        if not (subscription and isinstance(callback := subscription._cb, Inline)):
            return await super()._process_msg(sid, subject, reply, data, headers)
        self.stats["in_msgs"] += 1
        self.stats["in_bytes"] += len(data)
        parsed = await self._process_headers(headers) if headers else None
        await callback(self._build_message(sid, subject, reply, data, parsed))

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        """While the socket keeps up, there is nothing for the flusher's task to wait for.

        The write comes a turn later, so that a reply shares it with what its handler has begun.
        """
        if not force_flush and self.is_connected and isinstance(self._transport, TcpTransport):
            socket = self._transport._io_writer.transport  # type: ignore[union-attr]
            if not socket.is_closing() and socket.get_write_buffer_size() < MOST_UNSENT_BYTES:
                asyncio.get_running_loop().call_soon(self._write, socket)
                return None
        return await super()._flush_pending(force_flush)

    def _write(self, socket: asyncio.WriteTransport) -> None:
        if self._pending and not socket.is_closing():
            pending, self._pending, self._pending_data_size = self._pending, [], 0
            socket.write(b"".join(pending))
