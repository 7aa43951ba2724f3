"""The routes for jobs that were sent before. A key reaches only its own."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from aiohttp import web
from nats.errors import Error as NatsError

from mutoscope.errors import JobError
from mutoscope.ledger import jobs as table
from mutoscope.ledger.database import LedgerDown
from mutoscope.protocol import http, subjects
from mutoscope.protocol.internal import Stop
from mutoscope.protocol.jobs import OPERATOR, JobFilter, JobList, JobRecord
from mutoscope.protocol.public import AnimateResult, CancelReply, JobId, Problem, Progress
from mutoscope_gateway.jobs import Jobs
from mutoscope_gateway.ledger import Ledger
from mutoscope_gateway.web import requests, responses
from mutoscope_gateway.web.callers import Callers
from mutoscope_gateway.web.responses import HttpError

RUNNING_POLL_S, WAITING_POLL_S = 0.25, 1.0
NO_SUCH_JOB = "This key has no job with this id."


class JobsApi:
    def __init__(self, jobs: Jobs, ledger: Ledger | None, callers: Callers) -> None:
        self._jobs, self._ledger, self._callers = jobs, ledger, callers
        self._link = jobs.link

    async def search(self, request: web.Request) -> web.Response:
        key = await self._callers.identify(request)
        wanted = requests.read_query(request, JobFilter)
        if key.name != OPERATOR:
            if wanted.caller not in (None, key.name):
                raise HttpError(403, "Only the operator's key may see other callers' jobs.")
            wanted.caller = key.name
        ledger = await self._flushed()
        return responses.as_json(JobList(await table.search(ledger.database, wanted)))

    async def get(self, request: web.Request) -> web.StreamResponse:
        name = await self._name(request)
        record = await self._find(name)
        if requests.negotiate(request, [http.JSON, http.EVENT_STREAM]) == http.JSON:
            return responses.as_json(record)
        await (stream := responses.EventStream()).prepare(request)
        with suppress(ConnectionError):
            while record.is_open:
                await stream.send("progress", await self._progress(record))
                is_running = record.status == "running"
                await asyncio.sleep(RUNNING_POLL_S if is_running else WAITING_POLL_S)
                with suppress(LedgerDown):
                    record = await self._find(name) if self._ledger else record
            await stream.send("record", record)
        return stream

    async def video(self, request: web.Request) -> web.Response:
        name = await self._name(request)
        record = await self._find(name) if self._ledger else None
        if record and record.status != "succeeded":
            raise HttpError(409, f"The job has no video, as its status is {record.status}.")
        if record and record.background and self._ledger:
            if video := await self._ledger.background.table.video(record.entry):
                return responses.as_video(video, _result_of(record))
        elif result := await self._jobs.ids.result(name.caller, name.job_id):
            return responses.as_video(await self._jobs.video_of(result), result)
        if record is None:
            raise HttpError(404, NO_SUCH_JOB)
        raise HttpError(410, "The video is no longer kept.")

    async def cancel(self, request: web.Request) -> web.Response:
        name = await self._name(request)
        try:
            record = await self._find(name)
        except JobError:
            # Another gateway may hold a job that the ledger has yet to hear of.
            if not await self._stop(name):
                raise
            return responses.as_json(CancelReply(True))
        return responses.as_json(CancelReply(record.is_open and await self._cancel(name, record)))

    async def _cancel(self, name: Stop, record: JobRecord) -> bool:
        if not (record.background and self._ledger):
            return await self._stop(name)
        was_running = record.status == "running"
        record.close(Problem.of(JobError.cancelled()), datetime.now(UTC))
        if (is_first := await self._ledger.background.table.finish(record, None)) and was_running:
            await self._stop(name)
        return is_first

    async def _stop(self, name: Stop) -> bool:
        try:
            return await self._link.ask(subjects.STOP, subjects.EVERYWHERE, name)
        except NatsError:
            return await self._jobs.cancel(name)

    async def _name(self, request: web.Request) -> Stop:
        key = await self._callers.identify(request)
        try:
            return Stop(key.name, msgspec.convert(request.match_info["job_id"], JobId))
        except msgspec.ValidationError:
            raise HttpError(404, NO_SUCH_JOB) from None

    async def _find(self, name: Stop) -> JobRecord:
        for job in self._jobs.named(name):
            if (held := job.record).seed is not None and not held.background:
                return held
        if self._ledger is None:
            raise HttpError(404, "No such job runs here, and there is no ledger of past ones.")
        ledger = await self._flushed()
        if record := await table.find(ledger.database, name.caller, name.job_id):
            return record
        raise HttpError(404, NO_SUCH_JOB)

    async def _flushed(self) -> Ledger:
        """So that a caller finds the job that this gateway has just answered."""
        if self._ledger is None:
            raise responses.no_ledger()
        await self._ledger.recorder.flush()
        return self._ledger

    async def _progress(self, record: JobRecord) -> Progress:
        with suppress(NatsError):
            if record.status == "running" and (
                progress := await self._link.ask(subjects.PEEK, record.gateway, record.entry)
            ):
                return progress
        return Progress(record.job_id, "wait", 0.0)


def _result_of(record: JobRecord) -> AnimateResult:
    """A finished job's record has every field of its reply but the video."""
    return msgspec.convert(record, AnimateResult, from_attributes=True)
