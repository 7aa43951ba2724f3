"""Who a request is from, and what it may do. Keys are kept here, so no job waits on the ledger."""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import suppress

from aiohttp import web

from mutoscope.ledger import keys
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.ledger.keys import Key
from mutoscope.protocol.http import Caller
from mutoscope.protocol.jobs import OPERATOR
from mutoscope.protocol.public import PRIORITIES, AnimateRequest
from mutoscope.traffic.rate_limiter import RateLimiter
from mutoscope_gateway.web.responses import HttpError, as_json

READ_EVERY_S, SOONEST_S = 1.0, 0.05


class Callers:
    def __init__(self, operator_key: str | None, database: Database | None) -> None:
        operator = Key(OPERATOR, math.inf, "high")
        self._own = {keys.hashed(operator_key): operator} if operator_key else {}
        self._database = database
        self._stored: dict[str, Key] | None = None
        self._reading = asyncio.Lock()
        self._read_s = -math.inf
        self._limiters: defaultdict[str, RateLimiter] = defaultdict(RateLimiter)

    async def keep_reading(self) -> None:
        while self._database:
            await self._read(since_s=time.monotonic())
            await asyncio.sleep(READ_EVERY_S)

    async def identify(self, request: web.Request) -> Key:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise HttpError(401, "Send an API key, as the header `Authorization: Bearer KEY`.")
        sha256 = keys.hashed(secret.strip())
        if self._database and not self._find(sha256):  # it may be brand new
            await self._read(since_s=time.monotonic())
            if self._stored is None:
                raise LedgerDown("this gateway has yet to read its keys.")
        if key := self._find(sha256):
            return key
        raise HttpError(401, "The API key is unknown, or was revoked.")

    async def identify_operator(self, request: web.Request) -> None:
        if (await self.identify(request)).name != OPERATOR:
            raise HttpError(403, "Only the operator's key may see this.")

    async def describe(self, request: web.Request) -> web.Response:
        key = await self.identify(request)
        return as_json(Caller(key.name, key.rate_per_s, key.priority))  # JSON's infinity is null

    def count_job(self, key: Key) -> None:
        """A key may send a second's worth at once."""
        limiter, per_s = self._limiters[key.name], key.rate_per_s
        if per_s < math.inf and not limiter.take(1, per_s, max(per_s, 1), time.monotonic()):
            wait_s = max(round((1 - limiter.allowance) / per_s, 3), 0.001)
            raise HttpError(
                429, f"This key may send {per_s:g} jobs a second.", "overloaded", wait_s
            )

    def _find(self, sha256: str) -> Key | None:
        return self._own.get(sha256) or (self._stored or {}).get(sha256)

    async def _read(self, since_s: float) -> None:
        """Many callers share one read, so that wrong keys cannot flood the ledger."""
        assert self._database
        async with self._reading:
            if self._read_s < since_s:
                await asyncio.sleep(self._read_s + SOONEST_S - time.monotonic())
                began_s = time.monotonic()
                with suppress(LedgerDown):
                    self._stored = await keys.in_use(self._database)
                self._read_s = began_s


def hold_to_priority(request: AnimateRequest, key: Key, is_asked: bool) -> None:
    if PRIORITIES.index(request.priority) < PRIORITIES.index(key.priority):
        if is_asked:
            raise HttpError(403, f"This key's highest priority is {key.priority}.")
        request.priority = key.priority
