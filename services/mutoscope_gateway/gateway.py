"""Puts the gateway together, and keeps its view of the fleet's models and routes fresh."""

import asyncio
import math
import time
from contextlib import suppress

from nats.errors import Error as NatsError

from mutoscope.bus.connection import close_connection, open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.load_reporter import LoadReporter
from mutoscope.bus.nats_client import NatsClient
from mutoscope.bus.rollout_board import RolloutBoard
from mutoscope.bus.service import Service
from mutoscope.bus.settings import Settings
from mutoscope.ledger.database import Database
from mutoscope.ledger.jobs import Recorder
from mutoscope.live.publisher import Publisher
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Hello,
    Load,
    ModelInfo,
    ModelTimes,
    Routes,
)
from mutoscope.protocol.status import ServiceStatus
from mutoscope.traffic.claims import REPORT_EVERY_S
from mutoscope.traffic.warm_ups import WarmUps
from mutoscope_gateway.backlog import BacklogReader
from mutoscope_gateway.bus_api import BusApi
from mutoscope_gateway.events_api import EventsApi
from mutoscope_gateway.history import JobHistory
from mutoscope_gateway.jobs import Jobs
from mutoscope_gateway.ledger import Ledger
from mutoscope_gateway.runs import RunCounter
from mutoscope_gateway.web.callers import Callers
from mutoscope_gateway.web.routes import add_routes

DISCOVERY_S = 0.1
SHORT_JOB_S = 1.0
ASK_AGAIN_S = 10.0


class Gateway(Service):
    name = "gateway"
    usual_port = 8080
    has_https = True

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._load_reporter = LoadReporter(
            link, self.region, settings.config.interval_s, self._measure
        )
        database = Database(settings.postgres_url) if settings.postgres_url else None
        recorder = Recorder(database) if database else None
        # A stream that hangs blocks each connection that touches it, so jobs have one apart.
        self._jetstream = jetstream = Link(NatsClient(), f"{link.address}-jetstream")
        self._publisher = publisher = Publisher(jetstream, settings.backlog_bytes)
        self._history = (
            JobHistory(link, settings.record, publisher, database) if settings.record else None
        )
        self._jobs = jobs = Jobs(link, jetstream, settings, recorder, self._history)
        self._ledger = Ledger(link, settings, recorder, jobs) if recorder else None
        self._cold_starts = starts = jobs.steering.cold_starts
        default = {settings.default_model: ModelTimes()} if settings.default_model else {}
        starts.own |= default | settings.declared
        jobs.catalogue.declare(starts.own)
        interval_s = settings.config.interval_s
        self._backlog = BacklogReader(database, starts, interval_s) if database else None
        self._rollouts, self._warm_ups = jobs.steering.rollouts, WarmUps()
        self._board = RolloutBoard(link, settings.nats_url, self._rollouts, self._warm_ups.follow)
        self._runs = RunCounter(link, self.region, self._rollouts)
        jobs.stats.on_ended = self._runs.ended
        self._ask_again_s: dict[str, float] = {}
        self._bus = BusApi(self, jobs)
        self._callers = Callers(settings.api_key, database)
        self._events_api = EventsApi(self, publisher, database, self._callers)
        add_routes(self, jobs, self._ledger, self._callers, self._events_api)

    async def start(self) -> None:
        link, jetstream = self.link, self._jetstream
        await open_connection(self.settings.nats_url, jetstream.address, self.inbox, jetstream.nats)
        await jetstream.open()
        await self._board.open()
        await self._board.share()
        await link.serve(subjects.MODELS, self.region, self._on_model)
        link.spawn(self._watch_warm_ups())
        await self._jobs.open()
        await link.serve(subjects.TABLE, self.region, self._on_routes)
        await link.serve(subjects.SCHEMA, self.region, self._on_schema, "gateways")
        if self._backlog:
            link.spawn(self._backlog.keep_reading())
        await self._load_reporter.start()
        await link.tell(subjects.HELLO, self.region, Hello())
        await asyncio.gather(self._jobs.ids.open(), asyncio.sleep(DISCOVERY_S))
        link.spawn(self._jobs.ids.keep_opening())
        if self._ledger:
            await self._ledger.open()
            link.spawn(self._runs.keep_reading(self._ledger.database))
        link.spawn(self._callers.keep_reading())
        await self._publisher.open()
        if self._history:
            self._history.start()
        await self._events_api.open()
        await self._bus.open()

    async def stop(self) -> None:
        if not self.ready:
            return
        await self._bus.close()
        await self._events_api.close()
        if self._ledger:
            await self._ledger.take_no_more()
        # An interactive job has a caller who waits here. A background job can be handed on unseen.
        jobs, grace_s = (
            self._jobs,
            math.inf if self.settings.grace_s is None else self.settings.grace_s,
        )
        await asyncio.gather(
            self.wait_for(lambda: all(job.record.background for job in jobs.held), grace_s),
            self.wait_for(lambda: not jobs.held, min(grace_s, SHORT_JOB_S)),
        )
        await jobs.hand_on()
        if self._history:
            await self._history.close()
        if self._ledger:
            await self._ledger.close()
        await close_connection(self._jetstream.nats)

    def status(self) -> ServiceStatus:
        status = super().status()
        status.models, status.jobs = self._jobs.catalogue.names, len(self._jobs.held)
        status.params, status.states = self._jobs.catalogue.schemas, self._jobs.admission.states
        status.rollouts, status.runs = self._board.all, self._runs.counts
        status.failures = self._warm_ups.failures(time.monotonic())
        status.recent = self._jobs.stats.recent()
        status.ledger = self._ledger.status() if self._ledger else None
        return status

    def _on_model(self, info: ModelInfo) -> None:
        now_s, rollout = time.monotonic(), self._rollouts.latest.get(info.name)
        self._jobs.catalogue.add(info, rollout.current if rollout else None, now_s)
        self._warm_ups.hear(info, now_s)
        info.leaving |= self._load_reporter.drain.on
        if not info.failure:
            self._cold_starts.hear(info, now_s)

    async def _watch_warm_ups(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY_S)
            for worker in self._warm_ups.silent(time.monotonic()):
                if await self.link.has_left(worker):
                    self._warm_ups.lose(worker)

    async def _on_routes(self, routes: Routes) -> None:
        self._jobs.steering.learn(routes, now_s := time.monotonic())
        catalogue = self._jobs.catalogue
        catalogue.declare(routes.declared)
        for model in routes.models.keys() - catalogue.names:
            if self._ask_again_s.get(model, 0) <= now_s:
                self._ask_again_s[model] = now_s + ASK_AGAIN_S * (model in catalogue.models)
                with suppress(NatsError):
                    region = next(iter(routes.models[model].shares))
                    if info := await self.link.ask(subjects.SCHEMA, region, model):
                        catalogue.models[model] = info

    def _on_schema(self, model: str) -> ModelInfo | None:
        """For a gateway that has no worker of this model in its own region."""
        catalogue = self._jobs.catalogue
        return catalogue.models[model] if model in catalogue.names else None

    def _measure(self, load: Load) -> None:
        load.demand = self._jobs.steering.take_demand(now_s := time.monotonic())
        load.times, load.wanted = self._cold_starts.report(now_s), self._jobs.steering.wanted
        if self._backlog:
            load.backlog = self._backlog.report(self._jobs.admission.default_model)
