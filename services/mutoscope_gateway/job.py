"""One request, from its admission to its ending."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nats.errors import Error as NatsError
from nats.js.errors import NotFoundError

from mutoscope.bus.connection import fits_as_json
from mutoscope.bus.files import Files
from mutoscope.bus.link import Link
from mutoscope.errors import JobError
from mutoscope.media.picture import check_header, read_picture
from mutoscope.protocol import limits, subjects
from mutoscope.protocol.internal import Attempt, JobInput, Shape
from mutoscope.protocol.public import AnimateRequest, AnimateResult, Problem, check_picture_bytes
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.steering import Steering
from mutoscope_gateway.catalogue import Catalogue
from mutoscope_gateway.placement import Placement
from mutoscope_gateway.records import FORMAT, Ending, Record, Records, fingerprint

INSPECT_AFTER_S = 0.1
INSPECTOR = ThreadPoolExecutor(1, "inspector")  # one, as a decoded picture can take 300 MB


@dataclass(frozen=True)
class Desk:
    """What a gateway's jobs share."""

    link: Link
    steering: Steering
    catalogue: Catalogue
    records: Records
    files: Files


class Job:
    def __init__(
        self,
        desk: Desk,
        request: AnimateRequest,
        job_id: str,
        on_progress: Callable[[str, float], None],
    ) -> None:
        self.id = job_id
        self.name = secrets.token_hex(8)
        self.placement: Placement | None = None
        self._desk = desk
        self._request = request
        self._on_progress = on_progress
        self._image = b""
        self._arrived_s = time.monotonic()
        self._stopped: asyncio.Future[JobError] = asyncio.Future()

    async def see_through(self) -> Ending:
        request = self._request
        late = JobError.timed_out(request.timeout_s)
        deadline = asyncio.get_running_loop().call_later(request.timeout_s, self.stop, late)
        try:
            self._image = request.image if request.image is not None else await self._fetch()
            digest = await asyncio.to_thread(self._examine)
            seed = secrets.randbits(31) if request.seed is None else request.seed
            if request.job_id is None:
                return await self._run(seed)
            mine = Record(FORMAT, digest, seed, self._desk.link.address, self.name)
            return await self._desk.records.run_once(self.id, mine, self._run, self._join)
        except JobError as error:
            return Problem.of(error)
        finally:
            deadline.cancel()

    def stop(self, reason: JobError) -> None:
        if not self._stopped.done():
            self._stopped.set_result(reason)
        if self.placement:
            self.placement.end(reason)

    @property
    def met_sustained_overload(self) -> bool:
        return bool(self.placement and self.placement.refusal and self.placement.refusal.sustained)

    async def _fetch(self) -> bytes:
        try:
            return await self._desk.files.get(self._request.image_ref or "", check_picture_bytes)
        except NotFoundError as error:
            raise JobError("invalid", "`image_ref` names no file in the object store.") from error
        except NatsError as error:
            raise JobError(
                "failed",
                "`image_ref` needs JetStream, which is unavailable. Send a smaller picture.",
            ) from error

    def _examine(self) -> str:
        check_header(self._image)
        return fingerprint(self._request, self._image)

    async def _join(self, theirs: Record) -> None:
        """Waits for the gateway that runs this job already."""
        self._on_progress("join", 0.0)
        link = self._desk.link
        let_go = link.spawn(link.until_lost(subjects.OWNS, theirs.gateway, theirs.job))
        await asyncio.wait([let_go, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        # A cancellation reaches the owner too, and the owner says how the job ended.
        if not let_go.done() and (reason := self._stopped.result()).code != "cancelled":
            let_go.cancel()
            raise reason
        await let_go

    async def _run(self, seed: int) -> Ending:
        try:
            return await self._place(seed)
        except JobError as error:
            return Problem.of(error)

    async def _place(self, seed: int) -> AnimateResult:
        desk, request = self._desk, self._request
        if self._stopped.done():
            raise self._stopped.result()
        now_s, first = time.monotonic(), Attempt(desk.link.address, self.name, 0)
        model = desk.catalogue.choose(request.model, request.params, desk.steering.routes(now_s))
        itinerary = desk.steering.admit(model, request.priority, request.pin, now_s)
        attempts = Attempts(first, model, now_s, request.priority, Shape.of(request))
        job = JobInput.of(request, self.id, self._image, seed)
        self.placement = Placement(desk.link, itinerary, attempts, job, self._on_progress)
        inspecting = desk.link.spawn(self._inspect_if_waiting(self.placement))
        try:
            output = await self.placement.run()
        finally:
            inspecting.cancel()
        desk.steering.count_served(model, self.placement.region)
        inline = fits_as_json(desk.link.nats, len(output.video))
        video_ref = None if inline else await self._store(output.video)
        total_s = time.monotonic() - self._arrived_s
        timings = {"wait_s": self.placement.wait_s, **output.timings, "total_s": total_s}
        return AnimateResult(
            job_id=self.id,
            region=self.placement.region,
            worker=attempts.worker or "",
            video=output.video if inline else None,
            video_ref=video_ref,
            format=request.format,
            seed=seed,
            warnings=output.warnings,
            timings={name: round(seconds, 6) for name, seconds in timings.items()},
        )

    async def _inspect_if_waiting(self, placement: Placement) -> None:
        """A worker finds a damaged picture at once. If none is free, the caller should not wait."""
        await asyncio.sleep(INSPECT_AFTER_S)
        if placement.attempts.worker is None:
            try:
                await asyncio.wrap_future(
                    INSPECTOR.submit(read_picture, self._image, limits.MIN_SIZE)
                )
            except JobError as error:
                placement.end(error)

    async def _store(self, video: bytes) -> str:
        try:
            return await self._desk.files.put(video)
        except NatsError as error:
            raise JobError(
                "too_large",
                f"The video has {len(video):,} bytes, too many for one message, and JetStream is "
                "unavailable. Ask for a smaller `size` or fewer `frames`.",
            ) from error
