"""One seed's run: a storm of faults, a calm in which every job must end, and a flood of jobs."""

from collections import Counter
from collections.abc import Iterable
from random import Random
from typing import TypeVar

from msgspec import Struct

from mutoscope.tools.faults.caller import Caller
from mutoscope.tools.faults.checkers import Checkers, Violation
from mutoscope.tools.faults.gateway import Bucket, Gateway
from mutoscope.tools.faults.ledger import Row
from mutoscope.tools.faults.region import Aggregator, Router, Service
from mutoscope.tools.faults.scenario import LONGEST_JOB_S, Call, Fault, Scenario
from mutoscope.tools.faults.worker import Worker
from mutoscope.tools.faults.world import Cut, World

SERVICES = {
    kind.__name__.lower(): kind for kind in (Aggregator, Bucket, Caller, Gateway, Router, Worker)
}
PATROL_S = 0.5
FORGOTTEN_S = 7.0  # for the last of a storm to be forgotten: a shunned region, a dead worker
FLOOD_JOBS = 13  # for each worker: more than can wait for one, or none need spill
FLOODED_S = 1.0

Kind = TypeVar("Kind", bound=Service)


class Verdict(Struct):
    """Counts of the faults by kind, and of what callers got. `broken` is by seed."""

    runs: int
    faults: Counter[str]
    outcomes: Counter[str]
    broken: dict[int, list[Violation]]


def play_all(seeds: Iterable[int]) -> Verdict:
    total = Verdict(0, Counter(), Counter(), {})
    for seed in seeds:
        verdict = Run(seed).play()
        total.runs += 1
        total.faults += verdict.faults
        total.outcomes += verdict.outcomes
        total.broken |= verdict.broken
    return total


class Run:
    def __init__(self, seed: int, scenario: Scenario | None = None) -> None:
        rng = Random(f"faults {seed}")
        self._seed, self._scenario = seed, scenario or Scenario(rng)
        self._world = World(rng, self._scenario.calm_s)
        self.checkers = Checkers(self._world, self._scenario)
        self._ledger: list[Row] = []
        self._places: dict[str, Service] = {}

    def story(self) -> list[str]:
        scenario = self._scenario
        fleet = (
            f"Workers {scenario.workers}, --max-wait {scenario.max_wait_s}, clocks off by up to "
            f"{scenario.skew:.0%}"
        )
        told = self._world.story
        return [fleet, *(f"{at_s:8.3f}  {text.format(*values)}" for at_s, text, values in told)]

    def storm(self) -> None:
        """The scenario's jobs and faults, until every job has ended or should have."""
        world, scenario, checkers = self._world, self._scenario, self.checkers
        for place in scenario.places:
            self._start(place)
        for at_s, call in scenario.calls:
            world.at(at_s, self._send, call)
        for fault in scenario.faults:
            world.at(fault.at_s, self._inflict, fault)
        self._pass(max(at_s for at_s, _ in scenario.calls) + PATROL_S)
        while self._has_jobs() and world.now_s < scenario.answered_s:
            self._pass(PATROL_S)
        checkers.expect_answers()

    def play(self) -> Verdict:
        world, scenario, checkers = self._world, self._scenario, self.checkers
        self.storm()
        outcomes = checkers.outcomes.copy()
        self._pass(max(scenario.calm_s - world.now_s, 0) + FORGOTTEN_S + scenario.outage_s)
        self._look_for_leaks()
        self._flood()
        faults = Counter[str](fault.kind for fault in scenario.faults)
        broken = list(checkers.violations.values())
        return Verdict(1, faults, outcomes, {self._seed: broken} if broken else {})

    def _pass(self, span_s: float) -> None:
        for _ in range(round(span_s / PATROL_S)):
            self._world.run(self._world.now_s + PATROL_S)
            self.checkers.patrol()

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self._places.values() if isinstance(each, kind)]

    def _has_jobs(self) -> bool:
        return any(each.open_calls for each in self._all(Caller)) or any(
            each.jobs for each in self._all(Gateway)
        )

    def _start(self, place: str) -> None:
        region, service, _ = place.split("/")
        kind = SERVICES[service]
        self._places[place] = kind(
            self._world, place, region, self._scenario, self.checkers, self._ledger
        )

    def _send(self, call: Call) -> None:
        next(each for each in self._all(Caller) if each.region == call.region).send(call)

    def _inflict(self, fault: Fault) -> None:
        world = self._world
        world.note("{}", fault)
        if fault.kind == "noise":
            world.noises.append(fault.noise)
            world.at(fault.until_s, world.noises.remove, fault.noise)
        elif fault.kind == "cut":
            sides = frozenset(fault.places), frozenset(fault.others)
            for starts, ends in [sides] if fault.one_way else [sides, sides[::-1]]:
                world.cuts.append(cut := Cut(starts, ends, fault.until_s, fault.holds))
                world.at(fault.until_s, world.cuts.remove, cut)
        elif (process := self._places[fault.places[0]]).is_alive:
            if fault.kind == "freeze":
                process.freeze(fault.until_s)
            else:
                process.crash()
                world.at(fault.until_s, self._start, process.place)

    def _look_for_leaks(self) -> None:
        for router in self._all(Router):
            self.checkers.expect_idle(router, router.matchmaker.load())
        holders = [each.address for each in self._all(Worker) if each.claims.held]
        for address in holders + [each.address for each in self._all(Gateway) if each.jobs]:
            self.checkers.fail("claims", f"With no caller left, {address} holds a job.")

    def _flood(self) -> None:
        """All from one region, so that the table and the spill must work as well."""
        workers = self._scenario.workers
        home = self._world.rng.choice(list(workers))
        self._world.note("a flood of jobs from {}", home)
        for number in range(FLOOD_JOBS * sum(workers.values())):
            self._send(Call(f"flood {number}", home, LONGEST_JOB_S))
        self._pass(FLOODED_S)
        self.checkers.expect_full_use()
