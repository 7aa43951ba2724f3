"""How each version has done with its jobs, for routers to judge and for `status` to compare."""

import asyncio
import time
from contextlib import suppress

from mutoscope.bus.link import Link
from mutoscope.bus.metrics import Batch, meter
from mutoscope.ledger import backlog, versions
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.protocol import subjects
from mutoscope.protocol.rollouts import Runs
from mutoscope.protocol.status import RunCounts
from mutoscope.traffic.job import Job
from mutoscope.traffic.rollouts import Rollouts
from mutoscope.traffic.verdicts import FAILURES
from mutoscope_gateway.stats import LABELS

READ_EVERY_S = 1.0
REST = 30  # times as long as a reading took, so that many gateways do not keep the ledger busy
BEFORE_S = 3600.0  # so that the old version has figures even if it has no workers left
RUNS = Batch(
    meter.create_counter("mutoscope.runs", "", "Runs of jobs, by version and result."),
    *LABELS,
    "result",
)


class RunCounter:
    """Without a ledger, a gateway compares them by its own jobs since it started."""

    def __init__(self, link: Link, region: str, rollouts: Rollouts) -> None:
        self._link, self._region, self._rollouts = link, region, rollouts
        self._own: dict[tuple[str, str], Runs] = {}
        self._from_ledger: RunCounts | None = None

    @property
    def counts(self) -> RunCounts:
        return self._from_ledger or RunCounts(self._link.address, list(self._own.values()))

    def ended(self, job: Job) -> None:
        record = job.record
        for run in job.runs:
            if run.model_version and run.result in ("succeeded", *FAILURES):
                self._count(job, run.model_version, is_served=run.result == "succeeded")
        if self._rollouts.is_open(job.model) and job.runs and not record.is_open:
            for verdict in job.verdicts:
                self._link.spawn(self._link.tell(subjects.VERDICT, subjects.EVERYWHERE, verdict))

    async def keep_reading(self, database: Database) -> None:
        ledger = ""
        while True:
            began_s, runs = time.monotonic(), []
            with suppress(LedgerDown):
                ledger = ledger or await backlog.identity(database)
                for rollout in list(self._rollouts.latest.values()):
                    if rollout.state != "finished":
                        since_at = rollout.began_at - BEFORE_S
                        runs += await versions.runs(database, rollout.model, since_at, [*FAILURES])
                self._from_ledger = RunCounts(ledger, runs)
            await asyncio.sleep(min(max(READ_EVERY_S, REST * (time.monotonic() - began_s)), 30))

    def _count(self, job: Job, version: str, *, is_served: bool) -> None:
        RUNS.add(1, self._region, job.model, version, "served" if is_served else "failed")
        runs = self._own.setdefault((job.model, version), Runs(job.model, version))
        runs.served, runs.failed = runs.served + is_served, runs.failed + (not is_served)
        if is_served and job.record.quality == "best":
            runs.timed += 1
            runs.work_s += job.record.timings.get("work_s", 0.0)
