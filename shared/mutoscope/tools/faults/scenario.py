"""What a seed stands for: a fleet, its jobs, and what goes wrong when."""

from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple

from mutoscope.protocol.public import PRIORITIES, Priority
from mutoscope.tools.faults.world import Noise
from mutoscope.traffic.config import Config

MODEL = "model"
STORM_S, CALM_S = 2.0, 16.0  # faults and jobs come between these
LONG_TIMEOUT_S = 600.0
LONGEST_JOB_S = 4.0
ANSWERED_S = 150.0

Kind = Literal["noise", "crash", "freeze", "cut"]


class Call(NamedTuple):
    """Its caller sends it `times` in a row, under the one id."""

    job_id: str
    region: str
    seconds: float
    timeout_s: float = LONG_TIMEOUT_S
    priority: Priority = "normal"
    pin: bool = False
    times: int = 1
    background: bool = False


@dataclass(frozen=True)
class Fault:
    """A cut keeps `places` from `others`, and only that way if it is `one_way`."""

    kind: Kind
    at_s: float
    until_s: float
    places: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    one_way: bool = False
    holds: bool = False
    noise: Noise = Noise()  # noqa: RUF009, as it is frozen

    def __str__(self) -> str:
        what = ", ".join(self.places) or str(self.noise)
        if self.kind == "cut":
            what += f" {'to' if self.one_way else 'to and from'} {', '.join(self.others)}"
            what += ", which holds messages back" * self.holds
        return f"{self.kind} until {self.until_s:.3f} s: {what}"


class Scenario:
    """A place is named REGION/SERVICE/NUMBER. Clocks run up to `skew` too fast or too slow."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self.config = Config()
        self.calm_s, self.answered_s = CALM_S, ANSWERED_S
        workers = {f"r{i}": rng.randint(1, 3) for i in range(rng.choice([1, 1, 2, 2, 3]))}
        self.lay_out(workers, rng.randint(1, 2), rng.randint(1, 2))
        self.max_wait_s = rng.choice([None, None, 0.0, 3.0])
        self.skew = rng.choice([0.0, 0.01, 0.1])
        self.encode_s = rng.choice([0.0, 0.5])
        self.step_s, self.checkpoints = rng.choice([0.25, 0.5]), rng.random() < 0.5
        self.outage_s = rng.choice([5.0, 12.0])
        self._background_share = rng.choice([0.0, 0.0, 0.3])
        seconds = rng.choice([[1.0], [2.5], [0.3, 1.0, LONGEST_JOB_S]])
        self.job_s = fmean(seconds)
        self.calls = self._draw_calls(seconds)
        self.faults = [self._draw_fault() for _ in range(rng.randint(1, 7))]

    def lay_out(self, workers: dict[str, int], routers: int, gateways: int) -> None:
        self.workers, self.routers = workers, routers
        counts = {"bucket": 1, "caller": 1, "router": routers, "gateway": gateways}
        self.places = [
            f"{region}/{service}/{number}"
            for region in workers
            for service, count in (counts | {"worker": workers[region]}).items()
            for number in range(count)
        ]
        self.places += [f"{region}/aggregator/0" for region in list(workers)[:2]]

    def _draw_calls(self, seconds: list[float]) -> list[tuple[float, Call]]:
        rng = self._rng
        jobs = rng.uniform(0.2, 1.1) * sum(self.workers.values()) * (CALM_S - STORM_S) / self.job_s
        times_s = sorted(rng.uniform(STORM_S, CALM_S) for _ in range(round(jobs) + 1))
        return [
            (
                at_s,
                Call(
                    job_id=f"job {number}",
                    region=rng.choice(list(self.workers)),
                    seconds=rng.choice(seconds),
                    timeout_s=rng.uniform(0.1, 8) if rng.random() < 0.1 else LONG_TIMEOUT_S,
                    priority=rng.choice(PRIORITIES),
                    pin=rng.random() < 0.1,
                    times=1 + (rng.random() < 0.3),
                    background=rng.random() < self._background_share,
                ),
            )
            for number, at_s in enumerate(times_s)
        ]

    def _draw_fault(self) -> Fault:
        rng = self._rng
        at_s = rng.uniform(STORM_S, CALM_S) if rng.random() < 0.8 else STORM_S
        until_s = min(at_s + rng.choice([0.3, 1.5, 7, 20]) * rng.uniform(0.5, 1.5), CALM_S)
        kinds: list[Kind] = ["noise", "crash", "freeze", "cut"]
        if (kind := rng.choice(kinds)) == "noise":
            lost, late, repeated = (rng.choice([0, 0, 0.03, 0.3]) for _ in range(3))
            noise = Noise(lost, late, rng.choice([0.05, 1.5, 8]), repeated)
            return Fault(kind, at_s, until_s, noise=noise)
        if kind != "cut":
            services = [p for p in self.places if "/caller/" not in p and "/bucket/" not in p]
            return Fault(kind, at_s, until_s, (rng.choice(services),))
        # One process, a region, all of one service, or everything, as when the bus restarts.
        place = rng.choice(self.places)
        part = rng.choice([place, *place.split("/")[:2], ""])
        inside = tuple(each for each in self.places if part in each)
        outside = tuple(each for each in self.places if each not in inside) or inside
        starts, ends = rng.choice([(inside, outside), (outside, inside)])
        return Fault(kind, at_s, until_s, starts, ends, rng.random() < 0.3, rng.random() < 0.5)
