"""The region's key-value bucket of job ids. A record changes only by compare-and-set.

key    = hex(sha256(caller, NUL, job_id))
value  = MessagePack of IdRecord, or nothing for an id that is free again
"""

import asyncio
import hashlib
import logging
import time

import msgspec
from nats.errors import Error as NatsError
from nats.js.api import KeyValueConfig
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from mutoscope.bus.link import Link
from mutoscope.bus.object_store import ObjectStore
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import IdRecord
from mutoscope.protocol.public import AnimateResult
from mutoscope.traffic.job import BUCKET_AWAY, Swap

log = logging.getLogger(__name__)

KEEP_S = 15 * 60
TIMEOUT_S = 1.0
RETRY_S = 5.0


class JobIds:
    """`read` and `swap` give what the job's actions of those names expect."""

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

    async def read(self, caller: str, job_id: str) -> tuple[int, IdRecord | None] | object:
        try:
            if bucket := await self.open():
                entry = await bucket.get(_key(caller, job_id))
                record = msgspec.msgpack.decode(entry.value, type=IdRecord) if entry.value else None
                return entry.revision or 0, record
        except KeyNotFoundError:
            return 0, None
        except NatsError as error:
            self._lose(error)
        return BUCKET_AWAY

    async def swap(self, caller: str, job_id: str, swap: Swap) -> int | object | None:
        value = msgspec.msgpack.encode(swap.record) if swap.record else b""
        try:
            if bucket := await self.open():
                return await bucket.update(_key(caller, job_id), value, swap.revision)
        except KeyWrongLastSequenceError:
            return None
        except NatsError as error:
            self._lose(error)
        return BUCKET_AWAY

    async def result(self, caller: str, job_id: str) -> AnimateResult | None:
        match await self.read(caller, job_id):
            case (_, IdRecord(result=result)):
                return result
        return None

    def _lose(self, error: NatsError) -> None:
        if self._bucket or not self._has_warned:
            log.warning("JetStream is unavailable (%r), so repeated job ids go unnoticed.", error)
        self._has_warned = True
        self._bucket, self._retry_at_s = None, time.monotonic() + RETRY_S


def _key(caller: str, job_id: str) -> str:
    return hashlib.sha256(f"{caller}\0{job_id}".encode()).hexdigest()
