"""Small calls over NATS, for threads that block.

`Link.ask` makes a future and a timer, and its answer takes two more turns of the event loop to
reach another thread. Here a reply goes from the connection straight to the thread that waits for
it, and that thread keeps the time. Only a service may publish to a reader's inbox, so the subjects
can simply be counted.
"""

import asyncio
from itertools import count
from queue import SimpleQueue

import msgspec
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from mutoscope.bus.link import REST_HEADER, Link
from mutoscope.bus.nats_client import Inline
from mutoscope.errors import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Loan
from mutoscope.protocol.sequences import Call, Reply

Mailbox = SimpleQueue[Reply | NatsError]
_DECODER = msgspec.msgpack.Decoder(Reply)


class Inbox:
    """Made and opened on the event loop, and used from other threads."""

    def __init__(self, link: Link) -> None:
        self._link, self._loop = link, asyncio.get_running_loop()
        self._prefix, self._numbers = link.nats.new_inbox(), count()
        self._waiting: dict[str, Mailbox] = {}

    async def open(self) -> None:
        await self._link.nats.subscribe(f"{self._prefix}.*", cb=Inline(self._on_reply))

    def send(self, address: str, call: Call, mailbox: Mailbox) -> str:
        """Returns the subject of the reply, for the caller to `discard` once it waits no more."""
        self._waiting[reply := f"{self._prefix}.{next(self._numbers)}"] = mailbox
        sending = self._publish(subjects.CALL.subject(address), msgspec.msgpack.encode(call), reply)
        try:
            self._loop.call_soon_threadsafe(self._loop.create_task, sending)
        except RuntimeError:
            sending.close()
            raise MutoscopeError("The connection was closed.") from None
        return reply

    def discard(self, reply: str) -> None:
        del self._waiting[reply]

    async def _publish(self, subject: str, body: bytes, reply: str) -> None:
        try:
            await self._link.nats.publish(subject, body, reply)
        except NatsError as error:
            if mailbox := self._waiting.get(reply):
                mailbox.put(error)

    async def _on_reply(self, message: Msg) -> None:
        if not (mailbox := self._waiting.get(message.subject)):
            return
        if not message.data:
            mailbox.put(NoRespondersError())
        elif message.headers and REST_HEADER in message.headers:
            self._link.spawn(self._pull(message.headers[REST_HEADER], message.data, mailbox))
        else:
            mailbox.put(_DECODER.decode(message.data))

    async def _pull(self, rest: str, first: bytes, mailbox: Mailbox) -> None:
        """A few events can be large, if they hold lists."""
        address, key, size_bytes = rest.split()
        try:
            body = await self._link.pull(Loan(address, key, int(size_bytes)), first)
            mailbox.put(_DECODER.decode(body))
        except NatsError as error:
            mailbox.put(error)
