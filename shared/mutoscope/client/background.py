"""Background jobs, over a gateway's HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote

import aiohttp
import msgspec

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import http
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest

PATIENCE_S, RETRY_S = 60.0, 1.0


class BackgroundJobs:
    """Every call is safe to repeat, so it outwaits a rate limit, or a restart of the stack.

    `locate` gives the gateway's URL and the key. It is asked at each try, as a restart may move
    the gateway.
    """

    def __init__(self, session: aiohttp.ClientSession, locate: Callable[[], tuple[str, str]]):
        self._session, self._locate = session, locate
        self._has_answered = False

    async def add(self, request: AnimateRequest) -> JobRecord:
        """Raises JobError if the job itself is at fault."""
        fields = msgspec.to_builtins(request) | {
            "timeout_s": request.timeout_s
        }  # also if it is usual
        body = await self._call("POST", "", msgspec.json.encode(fields))
        return msgspec.json.decode(body or b"", type=JobRecord)

    async def find(self, job_id: str) -> JobRecord | None:
        body = await self._call("GET", f"/{quote(job_id, safe='')}")
        return msgspec.json.decode(body, type=JobRecord) if body else None

    async def video(self, job_id: str) -> bytes | None:
        return await self._call("GET", f"/{quote(job_id, safe='')}/video")

    async def _call(self, method: str, path: str, body: bytes | None = None) -> bytes | None:
        until_s = time.monotonic() + (PATIENCE_S if self._has_answered else 0)
        while True:
            try:
                status, answer = await self._try(method, path, body)
            except MutoscopeError:
                if time.monotonic() >= until_s:
                    raise
                await asyncio.sleep(RETRY_S)
                continue
            self._has_answered = True
            if status < 300:
                return answer
            if status in (404, 410) and path:
                return None
            error = _failure(status, answer).error.error()
            if status in (400, 413):
                raise error
            if status == 429:
                until_s = time.monotonic() + PATIENCE_S
            elif status != 503 or time.monotonic() >= until_s:
                raise MutoscopeError(error.message)
            await asyncio.sleep(error.retry_after_s or RETRY_S)

    async def _try(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        url, key = self._locate()
        headers = {"Authorization": f"Bearer {key}", "Prefer": "respond-async"}
        try:
            async with self._session.request(
                method,
                f"{url.rstrip('/')}{http.ANIMATIONS}{path}",
                data=aiohttp.BytesPayload(body, content_type=http.JSON) if body else None,
                headers=headers,
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise MutoscopeError(f"No gateway answers at {url} ({type(error).__name__}).") from None


def _failure(status: int, answer: bytes) -> http.HttpFailure:
    try:
        return msgspec.json.decode(answer, type=http.HttpFailure)
    except msgspec.DecodeError:
        raise MutoscopeError(f"The server answered {status}, and not as a gateway does.") from None
