"""The operator's routes: the fleet, and the sequence store."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import compress
from typing import TYPE_CHECKING, TypeVar

from aiohttp import web
from nats.errors import Error as NatsError

from mutoscope.bus.discovery import PATIENCE_S, discover
from mutoscope.bus.service import Service
from mutoscope.errors import Behind, JobError, MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.fleet import FleetStatus, Presence, TableList, Timeline, TimelineQuery
from mutoscope_gateway.roster import Roster
from mutoscope_gateway.web import requests, responses
from mutoscope_gateway.web.callers import Callers

if TYPE_CHECKING:
    from mutoscope.sequences import Store

T = TypeVar("T")

READERS = 4
NO_BUS = "NATS does not answer, so this gateway cannot see the fleet."
NO_STORES = "NATS does not answer, so this gateway cannot reach the store."


class FleetApi:
    def __init__(self, service: Service, callers: Callers) -> None:
        self._service, self._link, self._callers = service, service.link, callers
        self._threads = ThreadPoolExecutor(READERS, "sequences")
        self._roster = Roster()
        service.app.on_startup.append(self._watch)

    async def fleet(self, request: web.Request) -> web.Response:
        await self._callers.identify_operator(request)
        return responses.as_json(await self._call_roll())

    async def _watch(self, _: web.Application) -> None:
        async def on_presence(presence: Presence) -> None:
            self._roster.hear(presence, time.monotonic())

        async def meet_the_others() -> None:
            for process in await discover(self._link.nats):
                await on_presence(Presence.of(process))

        await self._link.serve(subjects.PRESENCE, subjects.EVERYWHERE, on_presence)
        self._link.spawn(meet_the_others())

    async def _call_roll(self) -> FleetStatus:
        link, roster, began_s = self._link, self._roster, time.monotonic()
        processes = []
        with suppress(NatsError, TimeoutError):
            async with asyncio.timeout(2 * PATIENCE_S):  # a frozen server takes no more in the end
                if link.nats.is_connected:
                    processes = await discover(link.nats, {link.address, *roster.expected})
        # Our own answer comes by way of the server too. Without it, no silence means anything.
        if all(process.id != link.address for process in processes):
            raise JobError("overloaded", NO_BUS, 2.0)
        absent = roster.answered(map(Presence.of, processes), began_s, time.monotonic())
        left = await asyncio.gather(*map(link.has_left, absent))
        roster.died(compress(absent, left))
        return FleetStatus.of(processes, roster.missing(time.monotonic()))

    async def tables(self, request: web.Request) -> web.Response:
        await self._callers.identify_operator(request)
        stats = await self._read(lambda store, names: [store.table(n).stats() for n in names])
        return responses.as_json(TableList(stats))

    async def timeline(self, request: web.Request) -> web.Response:
        await self._callers.identify_operator(request)
        name, wanted = (
            request.match_info["table"],
            requests.read_query(request, TimelineQuery),
        )

        def scan(store: "Store", names: list[str]) -> Timeline:
            if name not in names:
                raise responses.HttpError(404, f"There is no table {name!r}.")
            table = store.table(name)
            # An id may really end in a space, but one that was pasted more often does so by chance.
            for user in dict.fromkeys([wanted.user, wanted.user.strip()]):
                whole = table.scan([user], before=wanted.before, columns=[])
                if total := int(whole.offsets[-1]):
                    break
            history = table.scan([user], before=wanted.before, last=wanted.last, token=whole.token)
            return Timeline(user, table.columns, history.events()[0], history.token, total)

        return responses.as_json(await self._read(scan))

    async def _read(self, read: Callable[["Store", list[str]], T]) -> T:
        def connected() -> T:
            from mutoscope.sequences import Store  # heavy, and most gateways never need it
            from mutoscope.sequences.remote.client import Absent

            url = self._service.settings.nats_url
            with ExitStack() as opened:
                try:
                    store = opened.enter_context(Store.connect(url, flight=False, patience_s=2))
                except (MutoscopeError, NatsError) as error:
                    raise JobError("overloaded", NO_STORES, 2.0) from error
                try:
                    return read(store, store.tables())
                except (Absent, Behind) as error:
                    cause = str(error).partition(" `mutoscope")[0]  # the rest is for a terminal
                    raise JobError("overloaded", cause, 2.0) from error

        return await asyncio.wrap_future(self._threads.submit(connected))
