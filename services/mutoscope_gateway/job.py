"""One request, from its admission to its ending."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from nats.errors import Error as NatsError
from nats.js.errors import NotFoundError

from mutoscope.bus.connection import fits_as_json
from mutoscope.bus.link import Link
from mutoscope.bus.object_store import ObjectStore
from mutoscope.bus.tasks import end_task
from mutoscope.errors import JobError
from mutoscope.media.picture import check_header, check_pixels
from mutoscope.protocol import subjects
from mutoscope.protocol.geometry import Sides, Size
from mutoscope.protocol.internal import Attempt, JobInput, Shape
from mutoscope.protocol.jobs import BUS_CALLER
from mutoscope.protocol.params import REF
from mutoscope.protocol.public import (
    AnimateRequest,
    AnimateResult,
    Problem,
    Progress,
    check_picture_bytes,
    picture_from_text,
)
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.repeats import Ending, Record, run_once
from mutoscope.traffic.steering import Steering
from mutoscope_gateway.catalogue import Catalogue
from mutoscope_gateway.entry import Entry
from mutoscope_gateway.placement import Placement
from mutoscope_gateway.records import FORMAT, Records, fingerprint

INSPECT_AFTER_S = 0.1
INSPECTOR = ThreadPoolExecutor(1, "inspector")  # one, as a decoded picture can take 300 MB

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Desk:
    """What a gateway's jobs share."""

    link: Link
    steering: Steering
    catalogue: Catalogue
    records: Records
    files: ObjectStore
    # A video counts against the memory for transfers only once it is here.
    fetching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))

    @property
    def default_model(self) -> str | None:
        return self.catalogue.default(self.steering.routes(time.monotonic()))

    async def plan(self, request: AnimateRequest, photo: Sides) -> tuple[str, Size]:
        """The job's model and its video's shape. Also checks the parameters, pictures too."""
        routed = self.steering.routes(time.monotonic())
        model = self.catalogue.choose(request.model, request.params, routed)
        for name in self.catalogue.pictures(model) if request.params else ():
            if text := request.params.get(name):
                await asyncio.to_thread(_check_picture_param, name, text)
        return model, self.catalogue.info(model).geometry.choose(photo, request.framing)

    async def video_of(self, result: AnimateResult) -> bytes:
        if result.video:
            return result.video
        try:
            async with self.fetching:
                return await self.files.get(result.video_ref or "")
        except NatsError as error:
            raise JobError("overloaded", "The video's object store is away.", 2.0) from error


def _check_picture_param(name: str, text: str) -> None:
    picture = picture_from_text(text, f"params.{name}")
    try:
        check_header(picture)
    except JobError as error:
        raise JobError(error.code, f"The parameter `{name}`: {error.message}") from error


def choose_seed(request: AnimateRequest) -> int:
    return secrets.randbits(31) if request.seed is None else request.seed


def examine(request: AnimateRequest, image: bytes) -> tuple[Sides, str]:
    return check_header(image), fingerprint(request, image)


class Job:
    """`name` is for this run alone: a background job may come by one gateway several times."""

    def __init__(
        self, desk: Desk, request: AnimateRequest, entry: Entry, on_progress: OnProgress | None
    ) -> None:
        self.id = entry.record.job_id
        self.name = secrets.token_hex(8)
        self.entry = entry
        self.progress = Progress(self.id, "wait", 0.0)
        self.placement: Placement | None = None
        self._desk = desk
        self._request = request
        self._tell = on_progress
        self._image, self._photo = b"", (1, 1)
        self._stopped: asyncio.Future[JobError] = asyncio.Future()

    def is_named(self, caller: str, job_id: str) -> bool:
        return self.id == job_id and self.entry.record.caller == caller

    async def see_through(self) -> Ending:
        """A repeat that gets an earlier job's ending leaves no record of its own."""
        request, left_s = self._request, self._request.timeout_s - self.entry.age_s
        late = JobError.timed_out(request.timeout_s)
        deadline = asyncio.get_running_loop().call_later(max(left_s, 0), self.stop, late)
        try:
            await self._fetch_pictures()
            if request.job_id is None:
                self._photo = await asyncio.to_thread(check_header, self._image)
                return await self._run(choose_seed(request))
            self._photo, digest = await asyncio.to_thread(examine, request, self._image)
            mine = Record(FORMAT, digest, choose_seed(request), self._desk.link.address, self.name)
            slot = await self._desk.records.slot(self.entry.record.caller, self.id)
            return await run_once(slot, mine, self._run, self._join)
        except JobError as error:
            self.entry.close(problem := Problem.of(error))
            return problem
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

    async def _fetch(self, ref: str, name: str) -> bytes:
        """A job's pictures share one limit, which is checked before each is fetched."""
        inline = sum(map(len, self._request.long_params.values())) * 3 // 4
        try:
            return await self._desk.files.get(
                ref, lambda size_bytes: check_picture_bytes(len(self._image) + inline + size_bytes)
            )
        except NotFoundError as error:
            raise JobError("invalid", f"`{name}` names no file in the object store.") from error
        except NatsError as error:
            raise JobError(
                "failed",
                f"`{name}` needs JetStream, which is unavailable. Send a smaller picture.",
            ) from error

    async def _fetch_pictures(self) -> None:
        request = self._request
        self._image = request.image or b""
        if request.image_ref:
            self._image = await self._fetch(request.image_ref, "image_ref")
        if request.params and self.entry.record.caller == BUS_CALLER:
            desk = self._desk
            for name in desk.catalogue.pictures(request.model or desk.default_model or ""):
                if isinstance(value := request.params.get(name), str) and value.startswith(REF):
                    picture = await self._fetch(value.removeprefix(REF) or "-", name)
                    request.params[name] = base64.b64encode(picture).decode()

    def _on_progress(self, stage: str, fraction: float) -> None:
        self.progress = Progress(self.id, stage, fraction)
        if self._tell:
            self._tell(self.progress)

    async def _join(self, theirs: Record) -> None:
        """Waits for the gateway that runs this job already."""
        self._on_progress("join", 0.0)
        link = self._desk.link
        let_go = link.spawn(link.until_lost(subjects.OWNS, theirs.gateway, theirs.job))
        await asyncio.wait([let_go, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        # A cancellation reaches the owner too, and the owner says how the job ended.
        if not let_go.done():
            reason = self._stopped.result()
            if reason.code != "cancelled" or reason.retry_after_s is not None:
                end_task(let_go)
                raise reason
        await let_go

    async def _run(self, seed: int) -> Ending:
        self.entry.admit(seed)
        try:
            ending: Ending = await self._place(seed)
        except JobError as error:
            ending = Problem.of(error)
        self.entry.close(ending)
        return ending

    async def _place(self, seed: int) -> AnimateResult:
        desk, request, entry, record = self._desk, self._request, self.entry, self.entry.record
        model, video = await desk.plan(request, self._photo)
        record.model = model
        if self._stopped.done():
            raise self._stopped.result()
        now_s, first = time.monotonic(), Attempt(desk.link.address, self.name, 0)
        if record.background:
            itinerary = desk.steering.fill_vacancy(model)
        else:
            itinerary = desk.steering.admit(model, request.priority, request.pin)
        shape, runs = Shape.of(request, video), entry.workers_lost
        attempts = Attempts(first, model, now_s, request.priority, shape, record.background, runs)
        job = JobInput.of(request, self.id, self._image, seed, video)
        job.watched = self._tell is not None
        self.placement = Placement(desk.link, itinerary, attempts, job, entry, self._on_progress)
        inspecting = desk.link.spawn(self._inspect_if_waiting(self.placement))
        try:
            output = await self.placement.run()
        finally:
            inspecting.cancel()
        desk.steering.count_served(model, self.placement.region)
        is_for_the_bus = record.caller == BUS_CALLER or request.job_id is not None  # or its bucket
        inline = not is_for_the_bus or fits_as_json(desk.link.nats, len(output.video))
        video_ref = None if inline else await self._store(output.video)
        wait_s = entry.age_s + self.placement.wait_s
        timings = {"wait_s": wait_s, **output.timings, "total_s": entry.elapsed_s}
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
            model=model,
            width=output.width,
            height=output.height,
            frames=output.frames,
            fps=output.fps,
        )

    async def _inspect_if_waiting(self, placement: Placement) -> None:
        """A worker finds a damaged picture at once. If none is free, the caller should not wait."""
        await asyncio.sleep(INSPECT_AFTER_S)
        if placement.attempts.worker is None:
            try:
                await asyncio.wrap_future(INSPECTOR.submit(check_pixels, self._image))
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
