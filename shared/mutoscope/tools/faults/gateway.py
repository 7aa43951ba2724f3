"""A simulated shell around the gateway's own `Job`, and the bucket in which it records job ids."""

from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from mutoscope.errors import JobError
from mutoscope.protocol.internal import (
    USUAL,
    Attempt,
    IdRecord,
    JobInput,
    Load,
    Outcome,
    Save,
    Start,
    Vacancy,
)
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest, Problem
from mutoscope.tools.faults.ledger import Row
from mutoscope.tools.faults.region import Service
from mutoscope.tools.faults.scenario import MODEL, Call
from mutoscope.tools.faults.world import NO_ANSWER, NOBODY, Signal, spawn
from mutoscope.traffic import job as machine
from mutoscope.traffic.job import Job
from mutoscope.traffic.liveness import PROBE_EVERY_S, Probed
from mutoscope.traffic.steering import Steering

HEARTBEAT_S = UPKEEP_EVERY_S = 1.0


class Request(NamedTuple):
    call: Call
    timeout_s: float
    inbox: str


class Bucket(Service):
    """JetStream's part: values that change only by compare-and-set."""

    def start(self) -> None:
        self._slots: dict[str, tuple[int, IdRecord | None]] = {}
        self.serve("read", self.region, self._read)
        self.serve("swap", self.region, self._swap)

    def _read(self, job_id: str) -> tuple[int, IdRecord | None]:
        return self._slots.get(job_id, (0, None))

    def _swap(self, change: tuple[str, machine.Swap]) -> int | None:
        job_id, swap = change
        if self._read(job_id)[0] != swap.revision:
            return None
        self._slots[job_id] = swap.revision + 1, swap.record and replace(swap.record)
        return swap.revision + 1


class Gateway(Service):
    def start(self) -> None:
        self.steering = Steering(self.region, self.scenario.config, self.world.rng, self.now_s)
        self.jobs: dict[str, Job] = {}
        self._leased: dict[Row, Job] = {}
        self._doing: dict[str, tuple[machine.Action, Signal]] = {}
        self.serve("animate", self.region, self._on_request)
        self.serve("start", self.address, self._on_start)
        self.serve("save", self.address, self._on_save)
        self.serve("vacancy", self.region, self._on_vacancy)
        self.serve("outcome", self.address, self._on_outcome)
        self.serve("probe", self.address, self._on_probe)
        self.serve("owns", self.address, self.jobs.__contains__)
        self.serve("table", self.region, lambda routes: self.steering.learn(routes, self.now_s))
        spawn(self._keep_reporting())
        spawn(self._keep_leases())

    async def _keep_reporting(self) -> None:
        while True:
            demand = self.steering.take_demand(self.now_s)
            self.tell("load", "", Load(self.address, self.region, demand))
            await self.sleep(self.scenario.config.interval_s)

    async def _keep_leases(self) -> None:
        while True:
            await self.sleep(UPKEEP_EVERY_S)
            for row, job in list(self._leased.items()):
                if not row.renew(self.address, self.world.now_s):
                    self._stop(job, JobError.cancelled(retry_after_s=0))
            self._lease([row for row in self.ledger if row.has_lapsed(self.world.now_s)])

    def _on_vacancy(self, vacancy: Vacancy) -> None:
        self._lease([row for row in self.ledger if row.leased_by is None], vacancy.workers)

    def _lease(self, rows: list[Row], most: int | None = None) -> None:
        rows = [r for r in rows if r not in self._leased and r.call.region == self.region]
        for row in rows[:most]:
            row.leased_by = None
            if row.renew(self.address, self.world.now_s):
                spawn(self._run_leased(row))

    async def _run_leased(self, row: Row) -> None:
        age_s = self.world.now_s - row.created_s
        job = self._leased[row] = self._new(row.call, row.call.timeout_s, age_s, row)
        job.checkpoint = row.checkpoint
        await self._run(job, reply := Signal())
        del self._leased[row]
        if not job.record.is_open:
            row.ending.set(reply.value)
        elif row.leased_by == self.address:
            row.leased_by, row.attempts = None, job.record.attempts

    def _on_request(self, asked: Request) -> Signal:
        spawn(self._beat(asked.inbox, reply := Signal()))
        spawn(self._run(self._new(asked.call, asked.timeout_s), reply))
        return reply

    def _new(self, call: Call, timeout_s: float, age_s: float = 0.0, row: Row | None = None) -> Job:
        name, now = str(next(self.world.numbers)), datetime.fromtimestamp(self.world.now_s, UTC)
        request = AnimateRequest(
            prompt="",
            params={"seconds": call.seconds},
            priority=call.priority,
            pin=call.pin,
            job_id=call.job_id,
            timeout_s=timeout_s,
        )
        record = JobRecord.of(request, call.job_id, "", self.region, self.address, "", now)
        if row:
            record.background, record.attempts, request.job_id = True, row.attempts, None
        seed, outage_s = self.world.rng.getrandbits(31), self.scenario.outage_s
        job = Job(request, record, self.steering, name, seed, self.now_s, age_s, outage_s)
        self.after(timeout_s - age_s, partial(self._stop, job), JobError.timed_out(timeout_s))
        return job

    async def _beat(self, inbox: str, reply: Signal) -> None:
        while not reply.is_set:
            self.tell("progress", inbox, None)
            await self.sleep(HEARTBEAT_S)

    async def _run(self, job: Job, reply: Signal) -> None:
        self.jobs[job.name] = job
        self.checkers.gateway_takes(self, job.name)
        while not isinstance(action := job.action, machine.Reply):
            self._doing[job.name] = action, (done := Signal())
            spawn(self._do(job, action, done))
            job.advance(action, await done, self.now_s)
            self.checkers.gateway_advances(job)
        del self.jobs[job.name], self._doing[job.name]
        self.checkers.gateway_replies(job, action.ending)
        reply.set(action.ending)

    async def _do(self, job: Job, action: machine.Action, done: Signal) -> None:
        result: Any = None
        match action:
            case machine.Inspect():
                result = USUAL[:2], ""
            case machine.Plan():
                result = MODEL, USUAL, None
            case machine.Swap():
                result = await self._ask_bucket("swap", (job.record.job_id, action))
            case machine.Read():
                result = await self._ask_bucket("read", job.record.job_id)
            case machine.Join(owner):
                await self.sleep(PROBE_EVERY_S)
                result = Probed.of(await self.try_asking("owns", owner.gateway, owner.job))
            case machine.Adopt(key, delay_s):
                await self.sleep(delay_s)
                result = await self.try_asking("adopt", key, job.attempt) or Probed.GONE
            case machine.Wait(step):
                await self.sleep(step.delay_s)
            case machine.Send(region, offer):
                self.world.note("{}: {} offers it to {}", job.record.job_id, self.address, region)
                result = await self.ask("offer", region, offer, machine.OFFER_TIMEOUT_S)
                result = Probed.GONE if result is NOBODY else result
                result = Probed.SILENT if result is NO_ANSWER else result
            case machine.Probe(process):
                await self.sleep(PROBE_EVERY_S)
                if not done.is_set:
                    result = Probed.of(await self.try_asking("probe", process, job.attempt))
            case machine.Drop(process):
                await self.ask("drop", process, job.attempt, machine.DROP_TIMEOUT_S)
        done.set(result)

    async def _ask_bucket(self, channel: str, message: object) -> Any:
        answer = await self.ask(channel, self.region, message)
        return machine.BUCKET_AWAY if answer is NO_ANSWER else answer

    def _changed(self, job: Job) -> None:
        """Interrupts an action that an event has replaced."""
        if (doing := self._doing.get(job.name)) and doing[0] is not job.action:
            doing[1].set()

    def _stop(self, job: Job, reason: JobError) -> None:
        job.stop(Problem.of(reason), self.now_s)
        self._changed(job)

    def _on_probe(self, attempt: Attempt) -> bool:
        return bool((job := self.jobs.get(attempt.job)) and job.holds(attempt))

    def _on_start(self, start: Start) -> JobInput | None:
        job = self.jobs.get(start.attempt.job)
        if not (job and (granted := job.on_start(start, self.now_s))):
            return None
        self.world.note("{}: {} may start", job.record.job_id, start.worker)
        self.checkers.gateway_grants(start)
        return granted

    def _on_save(self, save: Save) -> bool:
        if not ((job := self.jobs.get(save.attempt.job)) and job.on_save(save)):
            return False
        for row, leased in self._leased.items():
            if leased is job and row.leased_by == self.address:
                row.checkpoint = job.checkpoint
        return True

    def _on_outcome(self, outcome: Outcome) -> bool:
        if not (
            (job := self.jobs.get(outcome.attempt.job)) and job.on_outcome(outcome, self.now_s)
        ):
            return False
        self._changed(job)
        return True
