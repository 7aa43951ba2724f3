"""Reads what a caller sent over HTTP: a job as JSON or as a form, and the headers that steer it."""

import asyncio
import base64
import io
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from yarl import URL

from mutoscope.bus.connection import OTHER_FIELDS_BYTES
from mutoscope.errors import JobError
from mutoscope.protocol import http, limits
from mutoscope.protocol.openai import NewVideo, Reference
from mutoscope.protocol.public import (
    AnimateRequest,
    JobId,
    check_values,
    naming_faults,
    parse_request,
    picture_from_text,
)
from mutoscope_gateway.web.responses import HttpError, transfer

UPLOAD_S = 120.0
MAX_FIELDS_BYTES = 8 * OTHER_FIELDS_BYTES  # room for escapes and indentation
MAX_BODY_BYTES = limits.MAX_PICTURE_BYTES * 4 // 3 + MAX_FIELDS_BYTES
STRUCT_BYTES = 100_000
PICTURE_PARAM, MAX_PARTS = "params.", 32
FIELDS = tuple(name for name in AnimateRequest.__struct_fields__ if name != "image_ref")

# Which fields a body has, with none of them decoded yet.
_Outline = msgspec.defstruct("_Outline", [(name, msgspec.Raw, msgspec.Raw()) for name in FIELDS])

T = TypeVar("T")
Step = Callable[[int], None]


async def read_job(request: web.Request) -> tuple[AnimateRequest, set[str]]:
    """The job, and the fields that were given. Any body but a form is taken for JSON."""
    body = await _upload(
        request, FIELDS, lambda name: name == "image" or name.startswith(PICTURE_PARAM)
    )
    job, given = _parse_json(body) if isinstance(body, bytes) else _parse_form(body)
    if job.image_ref:
        raise JobError("invalid", "Over HTTP, send the picture itself as `image`, or `image_url`.")
    return _with_idempotency_key(request, job), given


async def read_video_job(request: web.Request) -> tuple[AnimateRequest, set[str]]:
    """The same, in the words of `/v1/videos`."""
    references = ("input_reference", "input_reference[image_url]", "image_reference")
    body, image = await _upload(request, NewVideo.__struct_fields__, references.__contains__), None
    with naming_faults():
        if isinstance(body, bytes):
            check_values(body)
            new = msgspec.json.decode(body, type=NewVideo)
        else:
            parts = {name: part for name, part in body.items() if part or name == "prompt"}
            if not parts.get("input_reference", b"http").startswith((b"http", b"data:")):
                image = parts.pop("input_reference")
            if address := parts.pop("input_reference[image_url]", None):
                parts["input_reference"] = address
            values = {name: _form_value(name, part) for name, part in parts.items()}
            new = msgspec.convert(values, NewVideo, strict=False)
    fields = new.as_fields(image)
    return _with_idempotency_key(request, parse_request(fields)), set(fields)


async def read_struct(request: web.Request, kind: type[T]) -> T:
    body = await read_body(request, STRUCT_BYTES)
    with naming_faults():
        return msgspec.json.decode(body, type=kind)


def origin_of(request: web.Request) -> str:
    """Where the caller reached us. A caller who lies about that misleads only itself."""
    scheme = request.headers.get("X-Forwarded-Proto", request.scheme)
    with suppress(ValueError):
        if request.host.isascii() and (url := URL(f"http://{request.host}")).host:
            return f"{'https' if scheme.startswith('https') else 'http'}://{url.raw_authority}"
    raise JobError("invalid", "The Host header names no host.")


async def read_body(request: web.Request, most_bytes: int) -> bytes:
    async with transfer() as step:
        return await read_all(request.content.readany, "The body", most_bytes, step)


def read_query(request: web.Request, kind: type[T]) -> T:
    with naming_faults():
        query = msgspec.convert(dict(request.query), kind, strict=False)
        for name, text in request.query.items():
            if (value := getattr(query, name)) is None or len(request.query.getall(name)) > 1:
                raise JobError("invalid", f"Give `{name}` one value, or leave it out.")
            if isinstance(value, datetime):  # a number could be seconds or milliseconds
                msgspec.convert({name: text}, dict[str, datetime])
    return query


def wants_background(request: web.Request) -> bool:
    return "Prefer" in request.headers and "respond-async" in dict(
        _items(_header(request, "Prefer"))
    )


def negotiate(request: web.Request, offers: list[str]) -> str:
    """The offer that Accept likes most. Of equals, one that it names, and then the first."""
    return _most_liked(_header(request, "Accept"), *offers)


@lru_cache(64)
def _most_liked(accept: str, *offers: str) -> str:
    weights = dict(_items(accept)) or {"*/*": 1.0}

    def liking(offer: str) -> tuple[float, int]:
        ranges = (offer, f"{offer.partition('/')[0]}/*", "*/*")
        return next(((weights[r], -n) for n, r in enumerate(ranges) if r in weights), (0, 0))

    if liking(best := max(offers, key=liking))[0] <= 0:
        raise HttpError(406, f"Accept must allow one of: {', '.join(offers)}.")
    return best


def offered_types(job: AnimateRequest, given: set[str]) -> list[str]:
    """A job that names no format takes it from Accept."""
    videos = [http.MEDIA_TYPES[job.format]] if "format" in given else http.MEDIA_TYPES.values()
    return [http.JSON, http.EVENT_STREAM, *videos]


def _header(request: web.Request, name: str) -> str:
    return ",".join(request.headers.getall(name, []))


def _items(header: str) -> list[tuple[str, float]]:
    items = []
    for item in header.lower().replace(" ", "").split(","):
        name, *options = item.split(";")
        weight = 1.0
        with suppress(ValueError, StopIteration):
            weight = float(next(option[2:] for option in options if option.startswith("q=")))
        items += [(name, weight)] if name else []
    return items


def _idempotency_key(header: str) -> str:
    try:
        return msgspec.convert(header.encode().decode().strip('"'), JobId)
    except (msgspec.ValidationError, UnicodeError):
        raise JobError("invalid", "An Idempotency-Key has 1 to 128 characters of UTF-8.") from None


def _with_idempotency_key(request: web.Request, job: AnimateRequest) -> AnimateRequest:
    if (key := request.headers.get("Idempotency-Key")) is not None:
        key = _idempotency_key(key)
        if job.job_id not in (None, key):
            raise JobError("invalid", "The Idempotency-Key and `job_id` differ. Give one.")
        job.job_id = key
    return job


async def _upload(
    request: web.Request, fields: Collection[str], is_picture: Callable[[str], bool]
) -> bytes | dict[str, bytes]:
    """A form's parts, or else the whole body."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large("The body", MAX_BODY_BYTES)
    is_form = request.content_type == "multipart/form-data"
    if request.content.is_eof() and not is_form:  # it came with its headers, so it is small
        return request.content.read_nowait()
    try:
        async with asyncio.timeout(UPLOAD_S), transfer() as step:
            if is_form:
                return await _read_form(request, fields, is_picture, step)
            return await read_all(request.content.readany, "The body", MAX_BODY_BYTES, step)
    except TimeoutError:
        raise HttpError(408, f"The upload took over {UPLOAD_S:g} s.", "timeout") from None


async def _read_form(
    request: web.Request, fields: Collection[str], is_picture: Callable[[str], bool], step: Step
) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    try:
        async for part in await request.multipart():
            name = (part.name or "") if isinstance(part, BodyPartReader) else ""
            if not (is_picture(name) or name in fields) or name in parts or len(parts) >= MAX_PARTS:
                raise JobError("invalid", f"The form's field {name!r} is unknown, or repeated.")
            assert isinstance(part, BodyPartReader)
            left = MAX_BODY_BYTES - sum(map(len, parts.values()))
            most = left if is_picture(name) else MAX_FIELDS_BYTES
            parts[name] = await read_all(partial(part.read_chunk, 1 << 18), f"`{name}`", most, step)
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise JobError("invalid", f"The form is damaged: {error}"[:300]) from error
    return parts


def _parse_json(body: bytes) -> tuple[AnimateRequest, set[str]]:
    job = parse_request(body)
    with naming_faults():
        outline: Any = msgspec.json.decode(body, type=_Outline)
    return job, {name for name in FIELDS if getattr(outline, name)}


def _parse_form(parts: dict[str, bytes]) -> tuple[AnimateRequest, set[str]]:
    with naming_faults():
        # A browser sends an empty text for each field that was left blank.
        given = {name: part for name, part in parts.items() if part or name == "prompt"}
        fields = {name: _form_value(name, part) for name, part in given.items() if name in FIELDS}
        job = msgspec.convert(fields, AnimateRequest, strict=False)
        for name in given.keys() - FIELDS:
            picture = _picture(name, given[name])
            job.params[name.removeprefix(PICTURE_PARAM)] = base64.b64encode(picture).decode()
        job.check()
    return job, set(given)


def _form_value(name: str, part: bytes) -> object:
    if name == "image":
        return _picture(name, part)
    if name == "image_reference":
        return msgspec.json.decode(part, type=Reference)
    return msgspec.json.decode(part) if name == "params" else part.decode()


def _picture(name: str, part: bytes) -> bytes:
    """A file, or the data URL of one."""
    return picture_from_text(part.decode(), name) if part.startswith(b"data:") else part


async def read_all(
    read: Callable[[], Awaitable[bytes]],
    what: str,
    most_bytes: int,
    step: Step,
    stated_bytes: int | None = None,
) -> bytes:
    if (stated_bytes or 0) > most_bytes:
        raise _too_large(what, most_bytes)
    # One block, which goes back to the system when it is freed. Many small ones would not.
    with io.BytesIO() as body:
        while chunk := await read():
            if body.tell() + len(chunk) > most_bytes:
                raise _too_large(what, most_bytes)
            step(body.write(chunk))
        return body.getvalue()


def _too_large(what: str, most_bytes: int) -> JobError:
    return JobError("too_large", f"{what} has more than the limit of {most_bytes:,} bytes.")
