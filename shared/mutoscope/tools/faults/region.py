"""Simulated workers, routers and aggregators. Each is a service's shell, without the bus."""

from dataclasses import dataclass, field

from mutoscope.protocol.internal import (
    Assignment,
    Attempt,
    JobOutput,
    Load,
    Offer,
    Outcome,
    Receipt,
    Report,
    Routes,
    Start,
)
from mutoscope.tools.faults.checkers import Checkers
from mutoscope.tools.faults.scenario import MODEL, Scenario
from mutoscope.tools.faults.world import Process, Signal, World, spawn
from mutoscope.traffic.aggregation import Aggregation
from mutoscope.traffic.claims import REPORT_EVERY_S, START_TIMEOUT_S, Claims, delivery_timeout_s
from mutoscope.traffic.liveness import PROBE_EVERY_S
from mutoscope.traffic.matchmaker import Action, Assign, Matchmaker, Refuse

TICK_S = 0.25
CANCEL_S = 0.1  # a model sees a cancellation between its steps


class Service(Process):
    def __init__(
        self, world: World, place: str, region: str, scenario: Scenario, checkers: Checkers
    ) -> None:
        super().__init__(world, place, region, scenario.skew)
        self.scenario, self.checkers = scenario, checkers
        self.start()

    def start(self) -> None:
        raise NotImplementedError


@dataclass
class Work:
    """`stopped` is whether the model finished, and `done` is set once the worker lets go."""

    stopped: Signal = field(default_factory=Signal)
    unwanted: Signal = field(default_factory=Signal)
    done: Signal = field(default_factory=Signal)


class Worker(Service):
    def start(self) -> None:
        self.claims = Claims[Work](self.address, MODEL, lambda: str(next(self.world.numbers)))
        self.serve("assign", self.address, self._on_assignment)
        self.serve("probe", self.address, self.claims.held.__contains__)
        self.serve("drop", self.address, self._on_drop)
        self.serve("hello", self.region, self._report)
        self.claims.claim()
        spawn(self._keep_reporting())

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await self.sleep(REPORT_EVERY_S)

    def _report(self, _: None = None) -> None:
        self.tell("report", self.region, self.claims.report(self.scenario.job_s, self.now_s))

    def _on_assignment(self, assignment: Assignment) -> bool:
        if not self.claims.accept(assignment, work := Work(), self.now_s):
            return False
        self._report()
        if self.claims.held[assignment.attempt] is work:
            spawn(self._work(assignment.attempt, work))
        return True

    def _on_drop(self, attempt: Attempt) -> Signal | bool:
        if work := self.claims.held.get(attempt):
            work.unwanted.set()
        return work.done if work else True

    async def _work(self, attempt: Attempt, work: Work) -> None:
        spawn(self.watch("probe", attempt.gateway, attempt, work.unwanted))
        spawn(self._cancel_if_unwanted(work))
        start = Start(attempt, self.address)
        seconds = await self.ask("start", attempt.gateway, start, START_TIMEOUT_S)
        if has_video := isinstance(seconds, float):
            self.checkers.device_starts(self, attempt)
            self.after(seconds, work.stopped.set, True)
            has_video = await work.stopped
            self.checkers.device_stops(self, attempt)
        self.claims.free(attempt, has_video, self.now_s)
        self._report()
        if has_video:
            await self.sleep(self.scenario.encode_s)
        if has_video and not work.unwanted.is_set:
            await self._deliver(Outcome(attempt, self.address, JobOutput(b"", [], {})), work)
        work.unwanted.set()
        if self.claims.held.pop(attempt, None) is not work:
            self.checkers.fail("claims", f"{self.address} lost track of {attempt}.")
        work.done.set(True)

    async def _cancel_if_unwanted(self, work: Work) -> None:
        await work.unwanted
        self.after(CANCEL_S, work.stopped.set, False)

    async def _deliver(self, outcome: Outcome, work: Work) -> None:
        gateway, timeout_s = outcome.attempt.gateway, delivery_timeout_s(0)
        while not isinstance(await self.ask("outcome", gateway, outcome, timeout_s), bool):
            await self.sleep(PROBE_EVERY_S)
            if work.unwanted.is_set:
                return


class Router(Service):
    def start(self) -> None:
        self.matchmaker = Matchmaker(self.scenario.max_wait_s, self.scenario.config)
        self.matchmaker.routers = self.scenario.routers
        self.serve("report", self.region, self._on_report)
        self.serve("probe", self.address, self.matchmaker.holds)
        self.serve("drop", self.address, self.matchmaker.withdraw)
        self.tell("hello", self.region, None)
        spawn(self._keep_time())
        spawn(self._keep_reporting())

    async def _keep_time(self) -> None:
        await self.sleep(TICK_S)
        self.serve("offer", self.region, self._on_offer)
        while True:
            now_s = self.now_s
            self._carry_out(self.matchmaker.forget_silent(now_s) + self.matchmaker.expire(now_s))
            await self.sleep(TICK_S)

    async def _keep_reporting(self) -> None:
        while True:
            supply = self.matchmaker.take_supply()
            self.tell(
                "load", "", Load(self.address, self.region, {}, supply, self.scenario.routers)
            )
            await self.sleep(self.scenario.config.interval_s)

    def _on_report(self, report: Report) -> None:
        self._carry_out(self.matchmaker.report(report, self.now_s))

    def _on_offer(self, offer: Offer) -> Receipt:
        self.checkers.router_takes(self, offer, self.matchmaker)
        receipt, actions = self.matchmaker.receive(self.address, offer, self.now_s)
        self._carry_out(actions)
        return receipt

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            attempt = action.offer.attempt
            if isinstance(action, Assign):
                spawn(self._assign(action))
            elif isinstance(action, Refuse):
                outcome = Outcome(attempt, self.address, refusal=action.refusal)
                self.ask("outcome", attempt.gateway, outcome)

    async def _assign(self, assign: Assign) -> None:
        assignment = assign.assignment()
        if (taken := await self.ask("assign", assign.worker, assignment)) is True:
            self.matchmaker.accepted(assign)
        else:
            self._carry_out(self.matchmaker.declined(assign, self.now_s, gone=taken is not False))


class Aggregator(Service):
    def start(self) -> None:
        self._aggregation = Aggregation(self.scenario.config)
        self.serve("load", "", lambda load: self._aggregation.hear(load, self.now_s))
        spawn(self._keep_publishing())

    async def _keep_publishing(self) -> None:
        while True:
            await self.sleep(self.scenario.config.interval_s)
            for home, routes in self._aggregation.table(self.now_s).items():
                self.tell("table", home, Routes(self.address, routes))
