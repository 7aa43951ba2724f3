"""Who a request is from, and what it may do. Keys are kept here, so no job waits on the ledger."""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import suppress

from aiohttp import web

from mutoscope.ledger import keys
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.protocol.jobs import OPERATOR
from mutoscope.protocol.keys import Caller, Key
from mutoscope.protocol.public import PRIORITIES, AnimateRequest
from mutoscope.traffic.rate_limiter import RateLimiter
from mutoscope_gateway.web.responses import HttpError

READ_EVERY_S, SOONEST_S = 1.0, 0.05
LAG_S = 3.0  # for a job's time to reach the ledger, and to be read from it
DAY_S = 86_400


class Callers:
    def __init__(self, operator_key: str | None, database: Database | None) -> None:
        operator = Caller(name=OPERATOR, rate_per_s=None, priority="high", scopes=["events:*"])
        self._own = {keys.hashed(operator_key): operator} if operator_key else {}
        self._database = database
        self._stored: dict[str, Caller] | None = None
        self._reading = asyncio.Lock()
        self._read_s = self._read_at_s = -math.inf  # the last try, and the last that worked
        self._limiters: defaultdict[str, RateLimiter] = defaultdict(RateLimiter)
        self._spent: dict[
            str, tuple[float, float]
        ] = {}  # the least that a key has used, and until when
        self._reserved_s: defaultdict[str, list[float]] = defaultdict(list)

    async def keep_reading(self) -> None:
        while self._database:
            await self._read(since_s=time.monotonic())
            await asyncio.sleep(READ_EVERY_S)

    async def identify(self, request: web.Request) -> Caller:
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

    async def refresh(self) -> None:
        if self._database:
            await self._read(since_s=time.monotonic())

    def count_request(self, key: Key) -> None:
        """A key may send a second's worth at once."""
        limiter, per_s = self._limiters[key.name], key.rate_per_s
        if per_s and not limiter.take(1, per_s, max(per_s, 1), time.monotonic()):
            wait_s = max(round((1 - limiter.allowance) / per_s, 3), 0.001)
            raise HttpError(
                429, f"This key may send {per_s:g} jobs a second.", "overloaded", wait_s
            )

    def count_job(self, key: Key) -> None:
        if key.quota_s is not None and self.used_s(key) >= key.quota_s:
            raise HttpError(
                429,
                f"This key has used its quota of {key.quota_s:g} worker seconds a day. It begins "
                "anew at midnight, UTC.",
                "overloaded",
                math.ceil(DAY_S - time.time() % DAY_S),
            )
        self.count_request(key)

    def reserve(self, key: Key, job_s: float) -> None:
        """For a key with a quota. Its job counts as a usual one of the model, until `release`."""
        reserved_s = self._reserved_s[key.name]
        if self.used_s(key) + sum(reserved_s) >= (key.quota_s or 0):
            message = "This key's running jobs are likely to use the rest of its quota for today."
            raise HttpError(429, message, "overloaded", job_s)
        reserved_s.append(job_s)

    def release(self, key: Key, job_s: float) -> None:
        self._reserved_s[key.name].remove(job_s)

    def spend(self, key: Key, gpu_s: float) -> None:
        """Counts a job at once, which the ledger does a moment later."""
        if key.quota_s is not None:
            self._spent[key.name] = self.used_s(key) + gpu_s, time.monotonic() + LAG_S

    def used_s(self, key: Key) -> float:
        least_s, until_s = self._spent.get(key.name, (0.0, 0.0))
        return max(key.used_s, least_s if self._read_at_s < until_s else 0.0)

    def _find(self, sha256: str) -> Caller | None:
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
                    self._read_at_s = began_s
                self._read_s = began_s


def hold_to_priority(request: AnimateRequest, key: Key, is_asked: bool) -> None:
    if PRIORITIES.index(request.priority) < PRIORITIES.index(key.priority):
        if is_asked:
            raise HttpError(403, f"This key's highest priority is {key.priority}.")
        request.priority = key.priority


def whose(key: Key, asked: str | None) -> str | None:
    """The caller whose jobs a key gets to see, or None for everyone's."""
    if key.name == OPERATOR:
        return asked
    if asked not in (None, key.name):
        raise HttpError(403, "Only the operator's key may see other callers' jobs.")
    return key.name
