"""Checks a request's pictures and parameters, and chooses its model and its video's shape."""

import asyncio
import base64
import hashlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
from nats.errors import Error as NatsError
from nats.js.errors import NotFoundError

from mutoscope.bus.object_store import ObjectStore
from mutoscope.bus.settings import Settings
from mutoscope.errors import JobError
from mutoscope.media.picture import check_header, check_pixels
from mutoscope.protocol.geometry import Sides, Size
from mutoscope.protocol.internal import USUAL, Shape
from mutoscope.protocol.jobs import BUS_CALLER
from mutoscope.protocol.params import REF
from mutoscope.protocol.public import (
    AnimateRequest,
    ModelState,
    check_picture_bytes,
    picture_from_text,
)
from mutoscope.traffic.steering import Steering
from mutoscope_gateway.catalogue import Catalogue
from mutoscope_gateway.outbound import Outbound
from mutoscope_gateway.screening import Screening

LEARNING_S = 2.5  # for a new gateway to hear of every model, from loading workers and the table
SMALL_BYTES = 16_000  # no header in so little can hold up the event loop for long
DECODER = ThreadPoolExecutor(1, "decoder")  # one, as a decoded picture can take 300 MB


class Admission:
    """Every check raises JobError."""

    def __init__(
        self, catalogue: Catalogue, steering: Steering, files: ObjectStore, settings: Settings
    ) -> None:
        self.outbound = Outbound(settings.allowed_hosts)
        self.screening = Screening(settings.guard) if settings.guard else None
        self._catalogue, self._steering, self._files = catalogue, steering, files
        self._learned_s = time.monotonic() + LEARNING_S

    @property
    def default_model(self) -> str | None:
        return self._catalogue.default(self._steering.routes(time.monotonic()))

    @property
    def states(self) -> dict[str, ModelState]:
        """Of every model that a job may name."""
        routed = self._steering.routes(now_s := time.monotonic())
        state = self._steering.cold_starts.state
        served = {model for model, route in routed.items() if not route.drained}
        return {m: state(m, m in served, now_s) for m in self._catalogue.all_names(routed)}

    async def inspect(self, request: AnimateRequest, caller: str) -> tuple[Sides, str]:
        """Puts fetched pictures into the request. Gives the photo's sides, and a fingerprint."""
        if request.webhook_url:
            raise JobError(
                "invalid",
                "`webhook_url` is for a background job: over HTTP, with `Prefer: respond-async`.",
            )
        if request.image_url:
            request.image = await self.outbound.fetch_picture(request.image_url)
            request.image_url = None
            request.check()
        if request.image_ref:
            request.image = await self._fetch(request, request.image_ref, "image_ref")
        if request.params and caller == BUS_CALLER:
            for name in self._catalogue.pictures(request.model or self.default_model or ""):
                if isinstance(value := request.params.get(name), str) and value.startswith(REF):
                    picture = await self._fetch(request, value.removeprefix(REF) or "-", name)
                    request.params[name] = base64.b64encode(picture).decode()
        if len(request.image or b"") <= SMALL_BYTES and not request.long_params:
            return _inspect(request)
        return await asyncio.to_thread(_inspect, request)

    async def plan(self, request: AnimateRequest, photo: Sides) -> tuple[str, Size, Shape]:
        name = request.model
        while name and time.monotonic() < self._learned_s and name not in self.states:
            await asyncio.sleep(0.05)
        catalogue, routed = self._catalogue, self._steering.routes(time.monotonic())
        model = catalogue.choose(name, request.params, routed)
        for name in catalogue.pictures(model) if request.params else ():
            if text := request.params.get(name):
                await asyncio.to_thread(_check_picture_param, name, text)
        info = catalogue.models.get(model)
        video = info.geometry.choose(photo, request.framing) if info else USUAL
        return model, video, Shape.of(request, video)

    async def screen(self, request: AnimateRequest, caller: str) -> None:
        if self.screening:
            await self.screening.check_request(request, caller)

    async def decode(self, request: AnimateRequest) -> None:
        """Finds damage that the header does not show."""
        await asyncio.wrap_future(DECODER.submit(check_pixels, request.image or b""))

    async def _fetch(self, request: AnimateRequest, ref: str, name: str) -> bytes:
        """A job's pictures share one limit, which is checked before each is fetched."""
        held = len(request.image or b"") + sum(map(len, request.long_params.values())) * 3 // 4
        try:
            return await self._files.get(ref, lambda size: check_picture_bytes(held + size))
        except NotFoundError as error:
            raise JobError("invalid", f"`{name}` names no file in the object store.") from error
        except NatsError as error:
            raise JobError(
                "failed",
                f"`{name}` needs JetStream, which is unavailable. Send a smaller picture.",
            ) from error


def choose_seed(request: AnimateRequest) -> int:
    return secrets.randbits(31) if request.seed is None else request.seed


def _inspect(request: AnimateRequest) -> tuple[Sides, str]:
    """The fingerprint covers what decides the video, and not a repeat's timeout or priority."""
    photo = check_header(image := request.image or b"")
    if request.job_id is None:
        return photo, ""
    digest = hashlib.sha256(msgspec.json.encode([*request.identity, request.user], order="sorted"))
    digest.update(image)
    return photo, digest.hexdigest()


def _check_picture_param(name: str, text: str) -> None:
    picture = picture_from_text(text, f"params.{name}")
    try:
        check_header(picture)
    except JobError as error:
        raise JobError(error.code, f"The parameter `{name}`: {error.message}") from error
