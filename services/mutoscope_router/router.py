"""The bus around a Matchmaker."""

import asyncio
import time

from nats.errors import Error as NatsError
from opentelemetry import trace

from mutoscope.bus.gauge import Gauge
from mutoscope.bus.link import Link
from mutoscope.bus.service import Service, Settings
from mutoscope.bus.tracing import tracer
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import (
    Assignment,
    Attempt,
    Hello,
    Load,
    Offer,
    Outcome,
    Receipt,
    Report,
)
from mutoscope.protocol.public import ServiceStatus
from mutoscope.traffic.matchmaker import Action, Assign, Matchmaker, Refuse

TICK_S = 0.05
ROLL_CALL_S = 0.1


class Router(Service):
    name = "router"

    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(link, settings)
        self._matchmaker = Matchmaker(settings.max_wait_s, settings.config)
        self._gauge = Gauge(link, self.region, settings.config.interval_s, self._measure)
        self._spans: dict[Attempt, trace.Span] = {}

    async def start(self) -> None:
        link = self.link
        await link.serve(subjects.REPORT, self.region, self._on_report)
        await link.serve(subjects.PROBE, link.address, self._on_probe)
        await link.serve(subjects.DROP, link.address, self._on_drop)
        await link.serve(subjects.DRAIN, link.address, self._on_drain)
        # Take no offers until the workers have claimed again, or the first would be refused.
        await link.tell(subjects.HELLO, self.region, Hello())
        await asyncio.sleep(ROLL_CALL_S / 2)
        await self._gauge.start()
        await asyncio.sleep(ROLL_CALL_S / 2)
        await link.serve(subjects.OFFER, self.region, self._on_offer, queue="routers")
        link.spawn(self._tick())

    def status(self) -> ServiceStatus:
        status = super().status()
        status.load = self._matchmaker.load()
        status.jobs = sum(model.waiting for model in status.load)
        if self._gauge.drain.on:
            is_empty = not any(model.busy or model.waiting for model in status.load)
            status.state = "drained" if is_empty else "draining"
        return status

    async def _on_report(self, report: Report) -> None:
        self._carry_out(self._matchmaker.report(report, time.monotonic()))

    async def _on_offer(self, offer: Offer) -> Receipt:
        facts = {"model": offer.model, "region": self.region}
        self._spans[offer.attempt] = tracer.start_span("match", attributes=facts)
        self._matchmaker.drained = self._gauge.drain.on
        match self._matchmaker.offer(offer, time.monotonic()):
            case [Refuse(refused, refusal)] if refused is offer:
                self._end_span(offer.attempt, "refused")
                return Receipt(self.link.address, refusal)
            case actions:
                self._carry_out(actions)
                return Receipt(self.link.address)

    async def _on_probe(self, attempt: Attempt) -> bool:
        return self._matchmaker.holds(attempt)

    async def _on_drop(self, attempt: Attempt) -> bool:
        self._matchmaker.withdraw(attempt)
        self._end_span(attempt, "withdrawn")
        return True

    async def _on_drain(self, on: bool) -> bool:
        await self._gauge.set_drain(on)
        return on

    def _measure(self, load: Load) -> None:
        load.routers = self._matchmaker.routers = 1 + self._gauge.other_routers
        load.supply = self._matchmaker.take_supply()

    async def _tick(self) -> None:
        matchmaker, workers = self._matchmaker, self._matchmaker.workers
        while True:
            await asyncio.sleep(TICK_S)
            now_s = time.monotonic()
            self._carry_out(matchmaker.forget_silent(now_s) + matchmaker.expire(now_s))
            if workers != (workers := matchmaker.workers):
                await self._gauge.report()

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            # An action belongs to its own job's trace, whichever message brought it about.
            with trace.use_span(self._spans.get(action.offer.attempt, trace.INVALID_SPAN)):
                self.link.spawn(
                    self._assign(action) if isinstance(action, Assign) else self._refuse(action)
                )

    async def _assign(self, assign: Assign) -> None:
        assignment = Assignment(assign.offer.attempt, assign.token, assign.offer.shape)
        try:
            taken, gone = await self.link.ask(subjects.ASSIGN, assign.worker, assignment), False
        except NatsError:
            taken, gone = False, True
        if taken:
            self._matchmaker.accepted(assign)
            self._end_span(assign.offer.attempt, "assigned")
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
