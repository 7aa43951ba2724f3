"""The bus around a Matchmaker."""

import asyncio
import logging
import time

from nats.errors import Error as NatsError
from opentelemetry import trace

from mutoscope.bus.link import Link
from mutoscope.bus.load_reporter import LoadReporter
from mutoscope.bus.metrics import Batch, meter
from mutoscope.bus.rollout_board import RolloutBoard
from mutoscope.bus.service import Service
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import tracer, within
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Attempt,
    Hello,
    Load,
    Offer,
    Outcome,
    Receipt,
    Report,
    Vacancy,
)
from mutoscope.protocol.rollouts import Census, Rollout, Verdict
from mutoscope.protocol.status import ServiceStatus
from mutoscope.traffic.matchmaker import Action, Assign, Matchmaker, Refuse
from mutoscope.traffic.recalls import Recall
from mutoscope.traffic.rollouts import CENSUS_EVERY_S, Rollouts

log = logging.getLogger(__name__)

TICK_S = 0.05
DISCOVERY_S = 0.1
NO_BACKLOG_S = 0.25  # how long gateways are left alone once they have no background job
VACANCY_TIMEOUT_S = 5.0
OFFERS = Batch(
    meter.create_counter("mutoscope.offers", "", "Offers, by their result."), "region", "result"
)


class Router(Service):
    name = "router"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._matchmaker = Matchmaker(settings.max_wait_s, settings.config)
        self._load_reporter = LoadReporter(
            link, self.region, settings.config.interval_s, self._measure
        )
        self._rollouts = Rollouts()
        self._board = RolloutBoard(link, settings.nats_url, self._rollouts, self._follow)
        self._spans: dict[Attempt, trace.Span] = {}
        self._filling: set[str] = set()
        self._had_backlog: dict[str, bool] = {}  # for each model, at the last asking

    async def start(self) -> None:
        link = self.link
        await self._board.open()
        await self._board.sync()
        await self._board.share()
        link.spawn(self._board.keep_synced())
        await link.serve(subjects.CENSUS, subjects.EVERYWHERE, self._on_census)
        await link.serve(subjects.VERDICT, subjects.EVERYWHERE, self._on_verdict)
        await link.serve(subjects.REPORT, self.region, self._on_report)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.DROP, link.address, self._on_drop)
        await link.serve(subjects.DRAIN, link.address, self._on_drain)
        # Take no offers until the workers have claimed again, or the first would be refused.
        await link.tell(subjects.HELLO, self.region, Hello())
        await asyncio.sleep(DISCOVERY_S / 2)
        await self._load_reporter.start()
        await asyncio.sleep(DISCOVERY_S / 2)
        await link.serve(subjects.OFFER, self.region, self._on_offer, queue="routers")
        await self._take_census()
        link.spawn(self._tick())
        link.spawn(self._keep_taking_census())

    def status(self) -> ServiceStatus:
        status = super().status()
        status.load, status.rollouts = self._matchmaker.load(), self._board.all
        status.jobs = sum(model.waiting for model in status.load)
        if self._load_reporter.drain.on:
            is_empty = not any(model.busy or model.waiting for model in status.load)
            status.state = "drained" if is_empty else "draining"
        return status

    def _on_report(self, report: Report) -> None:
        self._carry_out(self._matchmaker.report(report, time.monotonic()))
        if (model := report.model) not in self._filling and self._matchmaker.has_idle(model):
            self._filling.add(model)
            self.link.spawn(self._fill(model))

    async def _fill(self, model: str) -> None:
        """Asks gateways for background jobs for as long as the model has idle workers."""
        try:
            if not self._had_backlog.get(model, True):
                await asyncio.sleep(TICK_S)  # or the ledger's search would delay the job's reply
            while self._matchmaker.has_idle(model):
                self._matchmaker.drained, pause_s = self._load_reporter.drain.on, TICK_S / 5
                if vacancy := self._matchmaker.vacancy(model, time.monotonic()):
                    found = self._had_backlog[model] = bool(await self._ask_for_jobs(vacancy))
                    pause_s = 0 if found else NO_BACKLOG_S
                await asyncio.sleep(NO_BACKLOG_S if self._matchmaker.drained else pause_s)
        finally:
            self._filling.discard(model)

    async def _ask_for_jobs(self, vacancy: Vacancy) -> int:
        try:
            return await self.link.ask(subjects.VACANCY, self.region, vacancy, VACANCY_TIMEOUT_S)
        except NatsError:
            return 0

    def _on_offer(self, offer: Offer) -> Receipt:
        facts = {"model": offer.model, "region": self.region}
        self._spans[offer.attempt] = tracer.start_span("match", attributes=facts)
        self._matchmaker.drained = self._load_reporter.drain.on
        receipt, actions = self._matchmaker.receive(self.link.address, offer, time.monotonic())
        if receipt.refusal:
            self._end_span(offer.attempt, "refused")
        self._carry_out(actions)
        return receipt

    def _on_probe(self, attempt: Attempt) -> bool:
        return self._matchmaker.holds(attempt)

    def _on_drop(self, attempt: Attempt) -> bool:
        self._matchmaker.withdraw(attempt)
        self._end_span(attempt, "withdrawn")
        return True

    async def _on_drain(self, on: bool) -> bool:
        await self._load_reporter.set_drain(on)
        return on

    def _measure(self, load: Load) -> None:
        load.routers = self._matchmaker.routers = 1 + self._load_reporter.other_routers
        load.supply = self._matchmaker.take_supply()

    async def _tick(self) -> None:
        matchmaker, workers = self._matchmaker, self._matchmaker.workers
        while True:
            await asyncio.sleep(TICK_S)
            now_s = time.monotonic()
            if not self.link.nats.is_connected:
                matchmaker.cut_off(now_s)
            self._carry_out(matchmaker.forget_silent(now_s) + matchmaker.expire(now_s))
            if workers != (workers := matchmaker.workers):
                await self._take_census()
                await self._load_reporter.report()

    def _on_census(self, census: Census) -> None:
        self._rollouts.count(census, time.monotonic())

    async def _on_verdict(self, verdict: Verdict) -> None:
        if change := self._rollouts.judge(verdict, time.monotonic(), time.time()):
            if change.is_withdrawn:
                log.warning("Withdrew version %r of %r. %r", change.new, change.model, change.cause)
            await self._board.publish(change)

    async def _keep_taking_census(self) -> None:
        while True:
            await asyncio.sleep(CENSUS_EVERY_S)
            await self._take_census()

    async def _take_census(self) -> None:
        """A drained region's workers serve nobody."""
        versions = {} if self._load_reporter.drain.on else self._matchmaker.versions()
        self._rollouts.count(
            census := Census(self.link.address, self.region, versions), time.monotonic()
        )
        await self.link.tell(subjects.CENSUS, subjects.EVERYWHERE, census)
        for change in self._rollouts.review(time.monotonic(), time.time()):
            await self._board.publish(change)
        for rollout in self._board.all:
            self._follow(rollout)

    def _follow(self, rollout: Rollout) -> None:
        now_s = time.monotonic()
        elsewhere = self._rollouts.served(rollout.model, now_s, but_in=self.region)
        self._carry_out(self._matchmaker.follow(rollout, elsewhere, now_s))

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            # An action belongs to its own job's trace, whichever message brought it about.
            with within(self._spans.get(action.offer.attempt, trace.INVALID_SPAN)):
                match action:
                    case Assign():
                        self.link.spawn(self._assign(action))
                    case Refuse():
                        self.link.spawn(self._refuse(action))
                    case Recall():
                        self.link.spawn(self.link.tell(subjects.RECALL, action.worker, None))

    async def _assign(self, assign: Assign) -> None:
        assignment = assign.assignment(alone=self._matchmaker.routers == 1)
        try:
            taken, gone = await self.link.ask(subjects.ASSIGN, assign.worker, assignment), False
        except NatsError:
            taken, gone = False, True
        if taken:
            self._matchmaker.accepted(assign)
            self._end_span(assignment.attempt, "assigned")
        else:
            self._carry_out(self._matchmaker.declined(assign, time.monotonic(), gone=gone))

    async def _refuse(self, refuse: Refuse) -> None:
        attempt = refuse.offer.attempt
        self._end_span(attempt, "refused")
        outcome = Outcome(attempt, self.link.address, refusal=refuse.refusal)
        await self.link.ask(subjects.OUTCOME, attempt.gateway, outcome)

    def _end_span(self, attempt: Attempt, result: str) -> None:
        if span := self._spans.pop(attempt, None):
            span.set_attribute("result", result)
            span.end()
            OFFERS.add(1, self.region, result)
