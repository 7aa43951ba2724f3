"""What callers send and receive, as JSON. Bytes travel as base64."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from mutoscope.errors import ErrorCode, JobError
from mutoscope.protocol import limits
from mutoscope.protocol.geometry import USUAL_FRAMES, USUAL_SIZE, Framing

VideoFormat = Literal["mp4", "webm", "webp", "gif"]
Quality = Literal["best", "quick"]
ModelState = Literal["warm", "loading", "cold"]
Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # the highest first
Name = Annotated[str, Meta(pattern=r"^[^\x00]*$")]  # PostgreSQL cannot look a NUL up
JobId = Annotated[Name, Meta(min_length=1, max_length=128)]
Ref = Annotated[
    str, Meta(min_length=1, max_length=256, description="An object's name in the region's files.")
]
Url = Annotated[Name, Meta(min_length=1, max_length=limits.MAX_URL_CHARACTERS)]

PROGRESS_HEADER = "Mutoscope-Progress-To"
HEARTBEAT_HEADER = "Mutoscope-Heartbeat-Only"
BACK_OFF_HEADER = "Mutoscope-Back-Off"
ID_IS_TAKEN = "This job_id already belongs to a different request."

_POSITIVE = r"(?:[1-9][0-9]{0,4}(?:\.[0-9]{1,4})?|0\.[0-9]{0,3}[1-9]0{0,3})"
ASPECT_RATIO = f"^{_POSITIVE}:{_POSITIVE}$"
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")


def _at_most(keyword: str, limit: float) -> Meta:
    # In the schema alone: `check` enforces these, as they are `too_large` and not `invalid`.
    return Meta(extra_json_schema={keyword: limit})


Side = Annotated[int, Meta(ge=limits.MIN_SIZE), _at_most("maximum", limits.MAX_SIZE)]
Frames = Annotated[int, Meta(ge=limits.MIN_FRAMES), _at_most("maximum", limits.MAX_FRAMES)]
Seconds = Annotated[float, Meta(gt=0), _at_most("maximum", limits.MAX_SECONDS)]
AspectRatio = Annotated[str, Meta(extra_json_schema={"pattern": ASPECT_RATIO})]


class AnimateRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A photo and a prompt. Give one of `image`, `image_url` and `image_ref`.

    What it does not name of `size`, `aspect_ratio`, and `frames` or `seconds` is the model's own.
    """

    prompt: Annotated[str, _at_most("maxLength", limits.MAX_PROMPT_CHARACTERS)]
    image: bytes | None = None
    image_url: Url | None = None
    image_ref: Ref | None = None
    seed: Annotated[int, Meta(ge=0, le=limits.MAX_SEED)] | None = None
    size: Side | None = None
    aspect_ratio: AspectRatio | None = None
    frames: Frames | None = None
    seconds: Seconds | None = None
    format: VideoFormat = "mp4"
    model: Annotated[Name, Meta(max_length=1024)] | None = None
    params: dict[str, Any] = {}
    priority: Priority = "normal"
    pin: Annotated[bool, Meta(description="Run it in the region that it is sent to alone.")] = False
    quality: Annotated[
        Literal["best", "any"],
        Meta(description="With any, a busy fleet may use the model's quick tier."),
    ] = "best"
    user: Annotated[str, Meta(max_length=256)] | int | None = None
    job_id: JobId | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT_S)] = limits.DEFAULT_TIMEOUT_S
    webhook_url: Annotated[
        Url | None, Meta(description="For a background job: where its record is sent at its end.")
    ] = None

    def check(self) -> None:
        """Raises JobError for what the types cannot say."""
        if [self.image, self.image_url, self.image_ref].count(None) != 2:
            raise JobError(
                "invalid", "Give exactly one of the fields `image`, `image_url` and `image_ref`."
            )
        check_picture_bytes(len(self.image or b""))
        if self.frames and self.seconds:
            raise JobError("invalid", "Give the length as `frames` or as `seconds`, and not both.")
        if self.aspect_ratio is not None and not re.fullmatch(ASPECT_RATIO, self.aspect_ratio):
            found = ascii(self.aspect_ratio[:40])
            raise JobError(
                "invalid", f"`aspect_ratio` is WIDTH:HEIGHT, such as 16:9, and not {found}."
            )
        try:
            msgspec.msgpack.encode([self.prompt, self.model, self.params, self.user, self.job_id])
        except (TypeError, OverflowError, UnicodeError) as error:
            raise JobError(
                "invalid", f"The request has a value that cannot be sent: {error}"
            ) from error
        for what, amount, limit in (
            ("`size`", self.size or 0, limits.MAX_SIZE),
            ("`frames`", self.frames or 0, limits.MAX_FRAMES),
            ("`seconds`", self.seconds or 0, limits.MAX_SECONDS),
            ("The length of `prompt`", len(self.prompt), limits.MAX_PROMPT_CHARACTERS),
            ("The nesting of `params`", _depth(self.params), limits.MAX_PARAMS_DEPTH),
        ):
            if amount > limit:
                raise JobError("too_large", f"{what} is {amount:,}, and the limit is {limit:,}.")
        # Only the model's schema can tell whether a long text is a picture.
        long = self.long_params
        check_params_bytes({k: v for k, v in self.params.items() if k not in long})
        check_picture_bytes(len(self.image or b"") + sum(map(len, long.values())) * 3 // 4)

    @property
    def framing(self) -> Framing:
        return Framing(self.size, self.frames, self.aspect_ratio, self.seconds)

    @property
    def identity(self) -> list[Any]:
        """What decides the video, beside the picture.

        Ledgers and folders' journals store its hash, so a request must keep the list that it has.
        """
        size, frames = self.size or USUAL_SIZE, self.frames or USUAL_FRAMES
        facts: list[Any] = [self.prompt, self.seed, size, frames, self.format, self.model]
        facts.append(self.params)
        more = (
            self.size == USUAL_SIZE,
            self.frames == USUAL_FRAMES,
            self.aspect_ratio,
            self.seconds,
        )
        facts = [*facts, more] if any(more) else facts
        return facts if self.quality == "best" else [*facts, self.quality]

    @property
    def long_params(self) -> dict[str, str]:
        most = limits.MAX_PROMPT_CHARACTERS
        return {k: v for k, v in self.params.items() if isinstance(v, str) and len(v) > most}


def check_params_bytes(params: dict[str, Any]) -> None:
    if (found := len(msgspec.json.encode(params))) > (limit := limits.MAX_PARAMS_BYTES):
        raise JobError(
            "too_large", f"`params`, in bytes, is {found:,}, and the limit is {limit:,}."
        )


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def check_picture_bytes(size_bytes: int) -> None:
    if size_bytes > limits.MAX_PICTURE_BYTES:
        raise JobError(
            "too_large",
            f"The picture has {size_bytes:,} bytes, and the limit is {limits.MAX_PICTURE_BYTES:,}.",
        )


def picture_from_text(text: str, field: str) -> bytes:
    """Base64 as tools write it: also in lines, unpadded, URL-safe, or as a browser's data URL."""
    prefix = DATA_URL.match(text)
    try:
        digits = text[prefix.end() if prefix else 0 :].encode().translate(URL_SAFE, b"= \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise JobError(
            "invalid",
            f"`{field}` is a picture's own bytes, in base64 or as a base64 data: URL, and not its "
            "name or address." + " An address goes in `image_url`." * (field == "image"),
        ) from None


def check_values(body: bytes) -> None:
    """Decoded, tiny values would take many times their size. A picture has one comma."""
    if body.count(b",") > 2 * limits.MAX_PARAMS_BYTES:
        raise JobError("too_large", "The body has far too many values beside its pictures.")


def parse_request(source: bytes | dict[str, Any]) -> AnimateRequest:
    """A checked request, from JSON or from its fields."""
    with naming_faults():
        if isinstance(source, dict):
            if isinstance(image := source.get("image"), str):
                source = source | {"image": picture_from_text(image, "image")}
            request = msgspec.convert(source, AnimateRequest)
        else:
            check_values(source)
            try:  # plain base64 is decoded where it lies, with no copy
                request = msgspec.json.decode(source, type=AnimateRequest)
            except msgspec.ValidationError as error:
                if not str(error).endswith("`$.image`"):
                    raise
                return parse_request(msgspec.json.decode(source, type=dict))
        request.check()
    return request


@contextmanager
def naming_faults() -> Iterator[None]:
    """Turns the faults of decoding a request into JobErrors."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise JobError("invalid", f"The request is not valid: {error}"[:500]) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise JobError("invalid", f"The request is not valid JSON: {error}") from error
    except RecursionError as error:
        raise JobError("too_large", "The request is nested too deeply.") from error


def job_id_in(source: bytes) -> str | None:
    """The id in a request that is otherwise invalid, so that its refusal can carry it."""
    try:
        return msgspec.json.decode(source, type=CancelRequest).job_id
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


class AnimateResult(Struct, kw_only=True, omit_defaults=True):
    """A finished job. It has either `video` or `video_ref`. Timings are in seconds.

    `width`, `height`, `frames` and `fps` are the video's own.
    """

    job_id: str
    region: str
    worker: str
    video: bytes | None = None
    video_ref: Ref | None = None
    format: VideoFormat
    seed: int
    warnings: list[str]
    timings: dict[str, float]
    model: str | None = None
    model_version: str | None = None
    quality: Quality | None = None
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    fps: float | None = None


class Problem(Struct):
    """Why a job has no video. `retry_after_s` is null unless trying again may work."""

    code: ErrorCode
    message: str
    retry_after_s: float | None

    @classmethod
    def of(cls, error: JobError) -> "Problem":
        return cls(error.code, error.message, error.retry_after_s)

    def error(self) -> JobError:
        return JobError(self.code, self.message, self.retry_after_s)


Ending = AnimateResult | Problem


class AnimateFailure(Struct):
    """A job that ended without a video."""

    job_id: str
    error: Problem


class Progress(Struct):
    """Where a job stands. Sent on each change, and at least once a second."""

    job_id: str
    stage: str
    fraction: Annotated[float, Meta(description="How much of this stage is done, from 0 to 1.")]
    remaining_s: Annotated[
        float | None, Meta(description="An estimate of the time left, once the job runs.")
    ] = None


class CancelRequest(Struct):
    """Ends a job. Its caller gets the error `cancelled`."""

    job_id: JobId


class CancelReply(Struct):
    """`cancelled` is false if no such job was waiting or running."""

    cancelled: bool
