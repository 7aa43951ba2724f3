"""Where the records of `traffic.repeats` are kept.

A record lives in the region's key-value bucket, and changes only by compare-and-set:

    key    = hex(sha256(caller, NUL, job_id))
    value  = MessagePack of Record, or nothing for an id that is free again
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from nats.errors import Error as NatsError
from nats.js.api import KeyValueConfig
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from mutoscope.bus.link import Link
from mutoscope.bus.object_store import ObjectStore
from mutoscope.protocol import subjects
from mutoscope.protocol.public import AnimateRequest, AnimateResult
from mutoscope.traffic.repeats import BucketAway, Record

log = logging.getLogger(__name__)

FORMAT = 1
KEEP_S = 15 * 60
TIMEOUT_S = 1.0
RETRY_S = 5.0


def fingerprint(request: AnimateRequest, image: bytes) -> str:
    """Covers what decides the video. A repeat may have less time left, or another priority."""
    digest = hashlib.sha256(msgspec.json.encode([*request.identity, request.user], order="sorted"))
    digest.update(image)
    return digest.hexdigest()


@dataclass(frozen=True)
class BucketSlot:
    bucket: KeyValue | None
    key: str
    on_fault: Callable[[NatsError], None]

    async def read(self) -> tuple[int, Record | None]:
        try:
            entry = await self._opened().get(self.key)
        except KeyNotFoundError:
            return 0, None
        except NatsError as error:
            self.on_fault(error)
            raise BucketAway from error
        record = msgspec.msgpack.decode(entry.value, type=Record) if entry.value else None
        return entry.revision or 0, record

    async def write(self, record: Record | None, revision: int) -> int | None:
        value = msgspec.msgpack.encode(record) if record else b""
        try:
            return await self._opened().update(self.key, value, revision)
        except KeyWrongLastSequenceError:
            return None
        except NatsError as error:
            self.on_fault(error)
            raise BucketAway from error

    def _opened(self) -> KeyValue:
        if self.bucket is None:
            raise BucketAway
        return self.bucket


class Records:
    def __init__(self, link: Link, region: str, files: ObjectStore) -> None:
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

    async def slot(self, caller: str, job_id: str) -> BucketSlot:
        key = hashlib.sha256(f"{caller}\0{job_id}".encode()).hexdigest()
        return BucketSlot(await self.open(), key, self._lose)

    async def result(self, caller: str, job_id: str) -> AnimateResult | None:
        with suppress(BucketAway):
            _, record = await (await self.slot(caller, job_id)).read()
            return record.result if record else None
        return None

    def _lose(self, error: NatsError) -> None:
        if self._bucket or not self._has_warned:
            log.warning("JetStream is unavailable (%r), so repeated job ids go unnoticed.", error)
        self._has_warned = True
        self._bucket, self._retry_at_s = None, time.monotonic() + RETRY_S
