"""Answers over HTTP: JSON, an error, a video, or a stream of events."""

import json
import math
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from mutoscope.errors import ErrorCode, JobError, MutoscopeError
from mutoscope.protocol import http
from mutoscope.protocol.public import AnimateResult, Problem, VideoFormat

PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class HttpError(JobError):
    """An error whose status says more than its code does."""

    def __init__(
        self,
        status: int,
        message: str,
        code: ErrorCode = "invalid",
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(code, message, retry_after_s)
        self.status = status


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body),
        status=status,
        content_type=http.JSON,
        headers=PRIVATE | (headers or {}),
    )


def as_failure(job_id: str | None, problem: Problem, status: int | None = None) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if problem.retry_after_s:
        headers["Retry-After"] = str(math.ceil(problem.retry_after_s))
    problem.message = problem.message.encode(errors="replace").decode()  # it may quote a header
    return as_json(
        http.HttpFailure(job_id, problem), status or http.STATUSES[problem.code], headers
    )


def as_video(
    video: bytes, format: VideoFormat, result: AnimateResult | None = None
) -> web.Response:
    response = web.Response(body=video, content_type=http.MEDIA_TYPES[format], headers=PRIVATE)
    if result:
        facts = msgspec.to_builtins(msgspec.structs.replace(result, video=None))
        response.headers[http.RESULT_HEADER] = json.dumps(facts)  # ASCII, as a header must be
    return response


class EventStream(web.StreamResponse):
    def __init__(self) -> None:
        unbuffered = {"Content-Type": http.EVENT_STREAM, "X-Accel-Buffering": "no"}
        super().__init__(headers=PRIVATE | unbuffered)

    async def send(self, event: str, body: object) -> None:
        await self.write(b"event: %b\ndata: %b\n\n" % (event.encode(), msgspec.json.encode(body)))


@web.middleware
async def errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except JobError as error:
        status = error.status if isinstance(error, HttpError) else None
        return as_failure(error.job_id, Problem.of(error), status)
    except MutoscopeError as error:
        return as_failure(None, Problem("invalid", str(error), None))
    except web.HTTPClientError as error:
        message = f"{error.reason}. /openapi.json lists the routes."
        response = as_failure(None, Problem("invalid", message, None), error.status)
        if allowed := error.headers.get("Allow"):
            response.headers["Allow"] = allowed
        return response


def no_ledger() -> HttpError:
    return HttpError(501, "This needs the ledger, and the gateway runs without PostgreSQL.")
