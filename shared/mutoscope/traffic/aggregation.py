"""The aggregator's decisions: from every process's load to the routing table."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from mutoscope.protocol.internal import Load, Route, Supply
from mutoscope.protocol.public import RegionStatus
from mutoscope.traffic.balance import balance, nearest
from mutoscope.traffic.config import Config
from mutoscope.traffic.rates import with_hysteresis

SILENT_INTERVALS = 3
DELAY_JOB_TIMES = 0.05
COST_JOBS, COST_TABLES = 2000, 120  # a cost is taken over at least this much of both

RoutingTable = dict[str, dict[str, Route]]
"""For each home, the route of each model."""


@dataclass
class _Cost:
    """What a job costs in a region: its workers' time, over the jobs that all homes got from it."""

    worked_s: float = 0.0
    jobs: float = 0.0
    tables: int = 0
    job_s: float = 0.0

    def update(self, guess_s: float) -> float:
        # Time and jobs come in separate reports, so their ratio needs a while to mean anything.
        self.tables += self.jobs > 0
        is_known = self.tables >= COST_TABLES / 2 and self.jobs >= 20 and self.worked_s > 0
        self.job_s = with_hysteresis(
            self.job_s, self.worked_s / self.jobs if is_known else guess_s, self.jobs
        )
        if self.jobs > COST_JOBS:
            self.worked_s *= 1 - 1 / COST_TABLES
            self.jobs *= 1 - 1 / COST_TABLES
        return max(self.job_s, 1e-3)


class Aggregation:
    """All that it knows comes from reports, so a new one can take over within an interval."""

    def __init__(self, config: Config) -> None:
        self.regions: list[RegionStatus] = []
        self._config = config
        self._latest: dict[str, tuple[float, Load]] = {}
        self._costs: defaultdict[tuple[str, str], _Cost] = defaultdict(_Cost)

    def hear(self, load: Load, now_s: float) -> bool:
        """True if a process, a worker or a drain came or went, so that the table is out of date."""
        _, before = self._latest.get(load.process, (0, None))
        self._latest[load.process] = (now_s, load)
        for model, demand in load.demand.items():
            for region, jobs in demand.served.items():
                self._costs[model, region].jobs += jobs
        for model, supply in load.supply.items():
            self._costs[model, load.region].worked_s += supply.worked_s / load.routers
        return before is None or _outline(before) != _outline(load)

    def table(self, now_s: float) -> RoutingTable:
        """Also renews `regions`."""
        since_s = now_s - SILENT_INTERVALS * self._config.interval_s
        self._latest = {name: each for name, each in self._latest.items() if each[0] >= since_s}
        loads = [load for _, load in sorted(self._latest.values(), key=lambda each: each[0])]
        drains = {load.region: load.drain for load in sorted(loads, key=lambda each: each.drain)}
        demand: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        supply: defaultdict[str, dict[str, Supply]] = defaultdict(dict)
        for load in loads:
            for model, wanted in load.demand.items():
                demand[model][load.region] += wanted.jobs_per_s
            for model, workers in load.supply.items():
                supply[model][load.region] = workers  # each router of a region sees them all
        table: RoutingTable = {home: {} for home in sorted(drains)}
        drained = {region for region, drain in drains.items() if drain.on}
        self.regions = []
        for model in sorted(supply):
            self._route(table, model, {h: demand[model][h] for h in table}, supply[model], drained)
        for model, region in list(self._costs):
            if region not in supply.get(model, ()):
                del self._costs[model, region]
        return table

    def _route(
        self,
        table: RoutingTable,
        model: str,
        demand: dict[str, float],
        supply: dict[str, Supply],
        drained: set[str],
    ) -> None:
        config = self._config
        job_s = {r: self._costs[model, r].update(each.job_s) for r, each in supply.items()}
        capacity = {r: supply[r].workers / job_s[r] for r in sorted(supply.keys() - drained)}
        flows = balance(demand, capacity, config)
        sent: Counter[str] = Counter()
        for each in flows.values():
            sent.update(each)
        # A rate remembers a flood for 30 jobs or more, long after the workers have gone idle.
        full = {
            r
            for r, most in capacity.items()
            if sent[r] >= config.overload * most and 2 * supply[r].idle < supply[r].workers
        }
        for home, jobs in demand.items():
            near = [region for _, region in nearest(home, list(capacity), config)]
            shares = {r: round(n / jobs, 3) for r, n in flows[home].items() if n >= jobs / 1000}
            shares = shares or {home if home in capacity or not near else near[0]: 1.0}
            spill = [r for r in near if r not in full]
            load = jobs / capacity[home] if home in capacity else None
            is_hot = load is not None and load >= config.threshold
            delay_s = DELAY_JOB_TIMES * min(job_s[home], supply[home].max_wait_s) if is_hot else 0.0
            has_room = bool(near) and sum(capacity.get(r, 0) - sent[r] for r in (home, *near)) > 0
            table[home][model] = Route(shares, spill[: config.spill_regions], delay_s, has_room)
            self.regions.append(
                RegionStatus(
                    region=home,
                    model=model,
                    workers=supply[home].workers if home in supply else 0,
                    drained=home in drained,
                    jobs_per_s=jobs,
                    job_s=job_s.get(home),
                    load=load,
                    routed_load=sent[home] / capacity[home] if home in capacity else None,
                    shares=shares,
                    workers_wanted=jobs * job_s.get(home, fmean(job_s.values())) / config.threshold,
                )
            )


def _outline(load: Load) -> object:
    return load.drain, {model: supply.workers for model, supply in load.supply.items()}
