"""The promise about `job_id`: one outcome for each id, however often it is sent and to whom.

A record lives in the region's key-value bucket, and changes only by compare-and-set:

    key    = hex(sha256(caller, NUL, job_id))
    value  = MessagePack of Record, or nothing for an id that is free again
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from nats.errors import Error as NatsError
from nats.js.api import KeyValueConfig
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from mutoscope.bus.files import Files
from mutoscope.bus.link import Link
from mutoscope.errors import JobError
from mutoscope.protocol import subjects
from mutoscope.protocol.public import ID_IS_TAKEN, AnimateRequest, AnimateResult, Problem

log = logging.getLogger(__name__)

FORMAT = 1
KEEP_S = 15 * 60
TIMEOUT_S = 1.0
RETRY_S = 5.0
NO_REPEATS = "JetStream is unavailable, so a repeat of this job_id would run as a new job."

Ending = AnimateResult | Problem


class Record(msgspec.Struct):
    format: int
    fingerprint: str
    seed: int
    gateway: str
    job: str
    result: AnimateResult | None = None
    problem: Problem | None = None


def fingerprint(request: AnimateRequest, image: bytes) -> str:
    """Covers what decides the video. A repeat may have less time left, or another priority."""
    asked = [getattr(request, name) for name in ("prompt", "seed", "size", "frames", "format")]
    fields = msgspec.json.encode(
        [*asked, request.model, request.params, request.user], order="sorted"
    )
    return hashlib.sha256(fields + image).hexdigest()


class Records:
    def __init__(self, link: Link, region: str, files: Files) -> None:
        self._link = link
        self._region = region
        self._files = files
        self._bucket: KeyValue | None = None
        self._retry_at_s = 0.0
        self._has_warned = False

    async def open(self) -> KeyValue | None:
        """The bucket, or None while JetStream is away. After a failure it is left alone a while."""
        if self._bucket is None and time.monotonic() >= self._retry_at_s:
            self._retry_at_s = time.monotonic() + RETRY_S
            config = KeyValueConfig(subjects.jobs_bucket(self._region), ttl=KEEP_S)
            try:
                await self._files.create()
                jetstream = self._link.nats.jetstream(timeout=TIMEOUT_S)
                self._bucket = await jetstream.create_key_value(config)
            except NatsError as error:
                self._lose(error)
        return self._bucket

    async def keep_opening(self) -> None:
        """A large picture needs its bucket before its job arrives, so no job can prompt this."""
        while True:
            await asyncio.sleep(RETRY_S / 5)
            await self.open()

    async def run_once(
        self,
        caller: str,
        job_id: str,
        mine: Record,
        run: Callable[[int], Awaitable[Ending]],
        join: Callable[[Record], Awaitable[None]],
    ) -> Ending:
        """Calls `run(seed)`, unless the id has an ending already or another gateway is at it.

        `join` waits until a record's owner has finished or been lost.
        """
        key = _key(caller, job_id)
        ending, revision, lost = None, 0, None
        try:
            while bucket := await self.open():
                # A clash means that another gateway got there first, or that the record expired.
                with suppress(KeyWrongLastSequenceError):
                    if ending is None:
                        revision = await bucket.update(key, msgspec.msgpack.encode(mine), revision)
                        ending = await run(mine.seed)
                    await bucket.update(key, _closed(mine, ending), revision)
                    return ending
                while True:
                    revision, theirs = await _read(bucket, key)
                    if theirs is None:
                        break
                    if theirs.fingerprint != mine.fingerprint:
                        raise JobError("invalid", ID_IS_TAKEN)
                    if recorded := theirs.result or theirs.problem:
                        return recorded
                    mine.seed = theirs.seed
                    if lost == revision:
                        break
                    await join(theirs)
                    lost = revision
        except NatsError as error:
            self._lose(error)
        ending = ending or await run(mine.seed)
        if isinstance(ending, AnimateResult):
            ending.warnings.append(NO_REPEATS)
        return ending

    async def result(self, caller: str, job_id: str) -> AnimateResult | None:
        with suppress(NatsError):
            if bucket := await self.open():
                _, record = await _read(bucket, _key(caller, job_id))
                return record.result if record else None
        return None

    def _lose(self, error: NatsError) -> None:
        if self._bucket or not self._has_warned:
            log.warning("JetStream is unavailable (%r), so repeated job ids go unnoticed.", error)
        self._has_warned = True
        self._bucket, self._retry_at_s = None, time.monotonic() + RETRY_S


def _key(caller: str, job_id: str) -> str:
    return hashlib.sha256(f"{caller}\0{job_id}".encode()).hexdigest()


async def _read(bucket: KeyValue, key: str) -> tuple[int, Record | None]:
    try:
        entry = await bucket.get(key)
    except KeyNotFoundError:
        return 0, None
    record = msgspec.msgpack.decode(entry.value, type=Record) if entry.value else None
    return entry.revision or 0, record


def _closed(record: Record, ending: Ending) -> bytes:
    if isinstance(ending, AnimateResult):
        return msgspec.msgpack.encode(msgspec.structs.replace(record, result=ending))
    if ending.retry_after_s is not None:
        return b""  # it invites another try, so it must not stand as the outcome
    return msgspec.msgpack.encode(msgspec.structs.replace(record, problem=ending))
