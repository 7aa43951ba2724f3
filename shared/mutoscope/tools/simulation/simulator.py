"""Runs the services' own decisions under a seeded clock, with events in place of messages.

A message between regions takes half their round trip, and one within a region no time. No
process fails here: that is the subject of `tools.faults`.
"""

import gc
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mutoscope.protocol.internal import (
    USUAL,
    Load,
    Offer,
    Outcome,
    Refusal,
    Report,
    Routes,
    Shape,
)
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import PRIORITIES, AnimateRequest
from mutoscope.tools.simulation.fleet import OFF_BY_CONFIG, Fleet, QuickTier
from mutoscope.tools.simulation.summary import SERVED, Fate
from mutoscope.tools.simulation.workload import Arrival
from mutoscope.traffic.aggregation import Aggregation, RoutingTable
from mutoscope.traffic.job import Job, Send, Wait
from mutoscope.traffic.matchmaker import Action, Assign, Matchmaker, Refuse
from mutoscope.traffic.steering import Steering

MODEL = "model"
TABLES_A_JOB = 5
NO_QUICK_TIER = QuickTier(1.0, 0.0)
REQUESTS = {
    (priority, is_any): AnimateRequest(
        prompt="", priority=priority, quality="any" if is_any else "best"
    )
    for priority in PRIORITIES
    for is_any in (False, True)
}
RECORD = JobRecord.of(AnimateRequest(prompt=""), "", "", "", "", "", datetime.fromtimestamp(0, UTC))


class _Flight(Struct):
    """A job under way, with what only the simulation knows of it."""

    arrival: Arrival
    job: Job
    round_trip_s: float = 0.0
    work_s: float = 0.0
    is_quick: bool = False


class Simulator:
    def __init__(self, fleet: Fleet, seed: int = 0) -> None:
        self.on_table: Callable[[float, RoutingTable], None] = lambda *_: None
        self.refused = 0
        config = fleet.config
        for name in sorted(fleet.without & OFF_BY_CONFIG.keys()):
            config = replace(config, **OFF_BY_CONFIG[name])
        # Tables far more often than jobs end would only slow the simulation. A lone region's
        # table routes nothing.
        tables_a_job = TABLES_A_JOB if len(fleet.workers) > 1 else 1
        slower = max(fleet.job_s / (tables_a_job * config.interval_s), 1)
        config = replace(
            config, interval_s=config.interval_s * slower, stale_s=config.stale_s * slower
        )
        max_wait_s, rng = (
            0 if "wait" in fleet.without else fleet.max_wait_s,
            Random(f"fleet {seed}"),
        )
        self._fleet, self._config = fleet, config
        self._quick = fleet.quick if fleet.quick and "quick" not in fleet.without else NO_QUICK_TIER
        self._round_trips_s = {
            (home, region): config.distance_ms(home, region) / 1000
            for home in fleet.workers
            for region in fleet.workers
        }
        self._draw_quality = Random(f"quality {seed}").random
        self._routers = {region: Matchmaker(max_wait_s, config) for region in fleet.workers}
        self._gateways = {region: Steering(region, config, rng, 0.0) for region in fleet.workers}
        self._aggregation = Aggregation(config)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = count()
        self._now_s = self._arrived_s = 0.0
        self._jobs: dict[str, _Flight] = {}
        self._fates: list[Fate] = []

    def run(self, arrivals: Iterable[Arrival], *, foreseeable: bool = False) -> list[Fate]:
        """`foreseeable` says that a job's parameters give its length away, as `sleep:` jobs' do."""
        # Jobs leave no cycles behind, and looking for some takes a seventh of a large fleet's run.
        gc.disable()
        try:
            return self._run(arrivals, foreseeable)
        finally:
            gc.enable()

    def _run(self, arrivals: Iterable[Arrival], foreseeable: bool) -> list[Fate]:
        for region, workers in self._fleet.workers.items():
            for number in range(workers):
                self._claim(region, str(number), None, None)
        self._publish()
        events, has_shapes = self._events, foreseeable and "cost" not in self._fleet.without
        for arrival in arrivals:
            self._arrived_s = arrival.at_s
            while events[0][0] <= arrival.at_s:
                self._now_s, _, handle, arguments = heappop(events)
                handle(*arguments)
            self._now_s = arrival.at_s
            shape = Shape(512, 48, (("seconds", arrival.seconds),)) if has_shapes else None
            self._admit(arrival, shape)
        while self._jobs:
            self._now_s, _, handle, arguments = heappop(events)
            handle(*arguments)
        return self._fates

    def _after(self, delay_s: float, handle: Callable[..., None], *arguments: Any) -> None:
        heappush(self._events, (self._now_s + delay_s, next(self._numbers), handle, arguments))

    def _publish(self) -> None:
        now_s, interval_s = self._now_s, self._config.interval_s
        for region, gateway in self._gateways.items():
            supply = self._routers[region].take_supply()
            self._aggregation.hear(
                Load(region, region, gateway.take_demand(now_s), supply, 1), now_s
            )
        table = self._aggregation.table(now_s)
        for region, routes in table.items():
            self._gateways[region].learn(Routes("aggregator", routes), now_s)
        self.on_table(now_s, table)
        # Skipping to just before the next job makes a night without any cost nothing.
        quiet_s = 0 if self._jobs else self._arrived_s - now_s - interval_s / 2
        self._after(max(interval_s, quiet_s), self._publish)

    def _admit(self, arrival: Arrival, shape: Shape | None) -> None:
        now_s, name = self._now_s, str(next(self._numbers))
        priority = "normal" if "priority" in self._fleet.without else arrival.priority
        steering = self._gateways[arrival.region]
        is_any = self._draw_quality() < self._quick.accepted
        job = Job(REQUESTS[priority, is_any], replace(RECORD), steering, name, 0, now_s)
        job.advance(job.action, (USUAL[:2], ""), now_s)
        job.advance(job.action, (MODEL, USUAL, shape), now_s)
        flight = self._jobs[name] = _Flight(arrival, job)
        self._send(flight)

    def _send(self, flight: _Flight) -> None:
        job, delay_s = flight.job, 0.0
        if isinstance(job.action, Wait):
            delay_s = job.action.step.delay_s
            job.advance(job.action, None, self._now_s + delay_s)
        if not isinstance(send := job.action, Send):
            self.refused += 1
            return self._end(flight, "overloaded", self._now_s)
        flight.round_trip_s = self._round_trips_s[flight.arrival.region, send.region]
        if delay_s := delay_s + flight.round_trip_s / 2:
            self._after(delay_s, self._offer, send.region, send.offer)
        else:
            self._offer(send.region, send.offer)

    def _offer(self, region: str, offer: Offer) -> None:
        router = self._routers[region]
        if actions := router.offer(offer, self._now_s):
            self._carry_out(router, actions)
        if (due_s := router.due_s(offer)) is not None:
            heappush(self._events, (due_s, next(self._numbers), self._expire, (router, offer)))

    def _expire(self, router: Matchmaker, offer: Offer) -> None:
        if router.due_s(offer) is not None:
            self._carry_out(router, router.expire(self._now_s))

    def _carry_out(self, router: Matchmaker, actions: list[Action]) -> None:
        for action in actions:
            flight = self._jobs[action.offer.attempt.job]
            if isinstance(action, Assign):
                router.accepted(action)
                flight.is_quick = action.quick
                flight.work_s = flight.arrival.seconds * (self._quick.cost if action.quick else 1)
                # The worker is held while it asks the gateway for the input.
                self._after(flight.round_trip_s + flight.work_s, self._finish, flight, action)
            elif isinstance(action, Refuse):
                self._after(flight.round_trip_s / 2, self._refused, flight, action.refusal)

    def _refused(self, flight: _Flight, refusal: Refusal) -> None:
        flight.job.on_outcome(Outcome(flight.job.attempt, "router", refusal=refusal), self._now_s)
        self._send(flight)

    def _finish(self, flight: _Flight, assign: Assign) -> None:
        region, round_trip_s = flight.job.region, flight.round_trip_s
        self._gateways[flight.arrival.region].count_served(MODEL, region)
        self._end(flight, SERVED, self._now_s + round_trip_s / 2, region)
        self._claim(region, assign.worker, round_trip_s + flight.work_s, assign.shape)

    def _end(self, flight: _Flight, outcome: str, at_s: float, region: str = "") -> None:
        del self._jobs[flight.job.name]
        arrival, offers = flight.arrival, flight.job.attempt.number
        latency_s = at_s - arrival.at_s
        fate = Fate(arrival, outcome, latency_s, region, flight.work_s, offers, flight.is_quick)
        self._fates.append(fate)

    def _claim(self, region: str, worker: str, took_s: float | None, shape: Shape | None) -> None:
        claim_id, router = str(next(self._numbers)), self._routers[region]
        report = Report(worker, MODEL, claim_id, self._fleet.job_s, 0.0, took_s, shape)
        report.has_quick_tier = self._quick is not NO_QUICK_TIER
        if actions := router.report(report, self._now_s):
            self._carry_out(router, actions)
