import asyncio
import signal

import pytest
from nats.errors import NoRespondersError
from nats.errors import TimeoutError as NatsTimeout

from fleet import until
from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.tracing import continue_trace, trace_id
from mutoscope.protocol.subjects import SERVICE_INBOX, Channel

ECHO = Channel("echo", "process", bytes, bytes, "")


@pytest.fixture
async def link(fleet):
    link = Link(await open_connection(fleet.url, "me", SERVICE_INBOX), "me")
    await link.open()
    yield link
    await link.close()


async def test_a_handler_that_fails_or_waits_holds_up_no_other_message(link):
    def handle(body):
        return asyncio.sleep(60) if body == b"wait" else body * (1 // len(body))

    await link.serve(ECHO, "me", handle)
    bodies = (b"wait", b"", b"!")
    asked = [link.ask(ECHO, "me", body, 30 if body == b"!" else 0.05) for body in bodies]
    waits, fails, works = await asyncio.gather(*asked, return_exceptions=True)
    assert isinstance(waits, NatsTimeout) and isinstance(fails, NatsTimeout) and works == b"!"
    with pytest.raises(NoRespondersError):
        await link.ask(ECHO, "nobody", b"", 30)


async def test_a_message_is_not_in_the_trace_of_the_one_before(link):
    async def traced():
        continue_trace({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        return await link.ask(ECHO, "me", b"", 30)

    await link.serve(ECHO, "me", lambda _: trace_id().encode())
    assert await asyncio.create_task(traced()) == b"a" * 32
    assert await link.ask(ECHO, "me", b"", 30) == b"0" * 32


async def test_messages_keep_their_order_when_the_socket_backs_up(fleet, link):
    heard, sent = [], [bytes([n]) * (400_000 if n % 2 else 1) for n in range(60)]
    await link.serve(ECHO, "me", heard.append)
    fleet.nats.send_signal(signal.SIGSTOP)
    asyncio.get_running_loop().call_later(0.2, fleet.nats.send_signal, signal.SIGCONT)
    for body in sent:
        await link.tell(ECHO, "me", body)
        await asyncio.sleep(0)
    await until(lambda: len(heard) == len(sent))
    assert heard == sent
