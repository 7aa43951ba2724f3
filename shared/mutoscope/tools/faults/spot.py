"""Minute-long jobs on spot machines, and what a fleet makes of them."""

from collections import Counter
from random import Random
from typing import NamedTuple

from mutoscope.tools.faults.checkers import Violation
from mutoscope.tools.faults.run import Run
from mutoscope.tools.faults.scenario import Call, Fault, Scenario
from mutoscope.traffic.liveness import OUTAGE_S

JOB_S, STEP_S, KILL_EVERY_S = 60.0, 1.0, 30.0
WORKER_AWAY_S, GATEWAY_AWAY_S, BUS_AWAY_S = 5.0, 3.0, 7.0
DAY_S = 86_400.0


class SpotFleet(Scenario):
    """Two workers and two gateways, with a backlog of background jobs and no fault yet."""

    def __init__(self, rng: Random, jobs: int, span_s: float, checkpoints: bool) -> None:
        super().__init__(rng)
        self.skew, self.encode_s, self.max_wait_s, self.outage_s = 0.0, 0.0, None, OUTAGE_S
        self.job_s, self.step_s, self.checkpoints = JOB_S, STEP_S, checkpoints
        self.calm_s, self.answered_s = span_s, span_s + jobs * JOB_S
        self.lay_out({"r0": 2}, routers=1, gateways=2)
        self.faults = []
        self.calls = [
            (1.0, Call(f"job {n}", "r0", JOB_S, DAY_S, background=True)) for n in range(jobs)
        ]

    def of_service(self, service: str) -> list[str]:
        return [place for place in self.places if f"/{service}/" in place]


class Preempted(NamedTuple):
    """`useful` is the share of the workers' busy time that the finished videos needed."""

    outcomes: Counter[str]
    useful: float
    broken: list[Violation]


def preempt(seed: int, jobs: int = 20, checkpoints: bool = True) -> Preempted:
    """Every 30 s one worker is killed, and at a random moment a gateway or, in turn, the bus."""
    rng = Random(f"spot {seed}")
    fleet = SpotFleet(rng, jobs, 2 * jobs * JOB_S, checkpoints)
    for turn in range(1, int(fleet.calm_s / KILL_EVERY_S) - 1):
        at_s, worker = turn * KILL_EVERY_S, rng.choice(fleet.of_service("worker"))
        fleet.faults.append(Fault("crash", at_s, at_s + WORKER_AWAY_S, (worker,)))
        at_s += rng.uniform(0, KILL_EVERY_S - BUS_AWAY_S)
        if turn % 3 < 2:
            gateway = fleet.of_service("gateway")[turn % 3]
            fleet.faults.append(Fault("crash", at_s, at_s + GATEWAY_AWAY_S, (gateway,)))
        else:
            everyone = tuple(fleet.places)
            fleet.faults.append(Fault("cut", at_s, at_s + BUS_AWAY_S, everyone, everyone))
    (run := Run(seed, fleet)).storm()
    checkers = run.checkers
    useful = checkers.outcomes["served"] * JOB_S / checkers.busy_s
    return Preempted(checkers.outcomes, useful, list(checkers.violations.values()))


def interrupt(seed: int, jobs: int = 10) -> list[float]:
    """How long each interactive job waits to start, while both workers are on background jobs."""
    rng = Random(f"spot {seed}")
    fleet = SpotFleet(rng, 2 * jobs, (jobs + 1) * 1.25 * JOB_S, checkpoints=True)
    sent_s = {f"urgent {n}": 1.25 * JOB_S * n + rng.uniform(5, 15) for n in range(jobs)}
    fleet.calls += [(at_s, Call(name, "r0", JOB_S)) for name, at_s in sent_s.items()]
    (run := Run(seed, fleet)).storm()
    return [run.checkers.started_s[name] - at_s for name, at_s in sent_s.items()]
