"""Pictures and videos too big for one message, kept a while in a region's object store."""

import io
import secrets
from collections.abc import Callable

from nats.aio.client import Client as Nats
from nats.js.api import ObjectStoreConfig

from mutoscope.protocol.subjects import files_bucket

KEEP_S = 20 * 60  # outlasts the job records that name these files


class ObjectStore:
    """Every method raises a NatsError when JetStream is away."""

    def __init__(self, nats: Nats, region: str) -> None:
        self._jetstream = nats.jetstream(timeout=5)
        self._bucket = files_bucket(region)

    async def create(self) -> None:
        """Gateways do this, since JetStream places a bucket in the cluster of its creator."""
        await self._jetstream.create_object_store(self._bucket, ObjectStoreConfig(ttl=KEEP_S))

    async def put(self, data: bytes) -> str:
        name = secrets.token_hex(16)
        await (await self._jetstream.object_store(self._bucket)).put(name, data)
        return name

    async def get(self, name: str, check_size: Callable[[int], None] | None = None) -> bytes:
        store = await self._jetstream.object_store(self._bucket)
        if check_size:
            check_size((await store.get_info(name)).size or 0)
        # Left to itself, nats-py copies all that it has so far for each chunk that arrives.
        await store.get(name, writeinto=(file := io.BytesIO()))
        return file.getvalue()
