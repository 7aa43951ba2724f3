"""Simulated routers and aggregators. Each is a service's shell, without the bus."""

from mutoscope.protocol.internal import (
    Load,
    Offer,
    Outcome,
    Receipt,
    Report,
    Routes,
)
from mutoscope.tools.faults.checkers import Checkers
from mutoscope.tools.faults.ledger import Row
from mutoscope.tools.faults.scenario import MODEL, Scenario
from mutoscope.tools.faults.world import Process, World, spawn
from mutoscope.traffic.aggregation import Aggregation
from mutoscope.traffic.matchmaker import Action, Assign, Matchmaker, Refuse
from mutoscope.traffic.recalls import Recall

TICK_S = 0.25


class Service(Process):
    def __init__(
        self,
        world: World,
        place: str,
        region: str,
        scenario: Scenario,
        checkers: Checkers,
        ledger: list[Row],
    ) -> None:
        super().__init__(world, place, region, scenario.skew)
        self.scenario, self.checkers, self.ledger = scenario, checkers, ledger
        self.start()

    def start(self) -> None:
        raise NotImplementedError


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
            if self.ledger and (vacancy := self.matchmaker.vacancy(MODEL, now_s)):
                self.ask("vacancy", self.region, vacancy)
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
            elif isinstance(action, Recall):
                self.tell("recall", action.worker, None)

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
