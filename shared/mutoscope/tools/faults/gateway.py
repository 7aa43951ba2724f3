"""A simulated shell around the gateway's own `Job`, and the bucket in which it records job ids."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from mutoscope.errors import JobError
from mutoscope.protocol.internal import USUAL, Attempt, IdRecord, Load, Outcome, Start
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest, Problem
from mutoscope.tools.faults.region import Service
from mutoscope.tools.faults.scenario import MODEL, Call
from mutoscope.tools.faults.world import NO_ANSWER, NOBODY, Signal, probed, spawn
from mutoscope.traffic import job as machine
from mutoscope.traffic.job import Job
from mutoscope.traffic.liveness import PROBE_EVERY_S
from mutoscope.traffic.steering import Steering

HEARTBEAT_S = 1.0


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
        self._doing: dict[str, tuple[machine.Action, Signal]] = {}
        self.serve("animate", self.region, self._on_request)
        self.serve("start", self.address, self._on_start)
        self.serve("outcome", self.address, self._on_outcome)
        self.serve("probe", self.address, self._on_probe)
        self.serve("owns", self.address, self.jobs.__contains__)
        self.serve("table", self.region, lambda routes: self.steering.learn(routes, self.now_s))
        spawn(self._keep_reporting())

    async def _keep_reporting(self) -> None:
        while True:
            demand = self.steering.take_demand(self.now_s)
            self.tell("load", "", Load(self.address, self.region, demand))
            await self.sleep(self.scenario.config.interval_s)

    def _on_request(self, asked: Request) -> Signal:
        call, reply, name = asked.call, Signal(), str(next(self.world.numbers))
        request = AnimateRequest(
            prompt="",
            params={"seconds": call.seconds},
            priority=call.priority,
            pin=call.pin,
            job_id=call.job_id,
            timeout_s=asked.timeout_s,
        )
        now = datetime.fromtimestamp(self.world.now_s, UTC)
        record = JobRecord.of(request, name, "", self.region, self.address, "", now)
        job = Job(request, record, self.steering, name, self.world.rng.getrandbits(31), self.now_s)
        self.after(asked.timeout_s, self._time_out, job)
        spawn(self._beat(asked.inbox, reply))
        spawn(self._run(job, reply))
        return reply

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
                result = probed(await self.ask("owns", owner.gateway, owner.job))
            case machine.Wait(step):
                await self.sleep(step.delay_s)
            case machine.Send(region, offer):
                self.world.note("{}: {} offers it to {}", job.record.job_id, self.address, region)
                result = await self.ask("offer", region, offer, machine.OFFER_TIMEOUT_S)
                result = probed(result) if result in (NOBODY, NO_ANSWER) else result
            case machine.Probe(process):
                await self.sleep(PROBE_EVERY_S)
                if not done.is_set:
                    result = probed(await self.ask("probe", process, job.attempt))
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

    def _time_out(self, job: Job) -> None:
        job.stop(Problem.of(JobError.timed_out(job.request.timeout_s)), self.now_s)
        self._changed(job)

    def _on_probe(self, attempt: Attempt) -> bool:
        return bool((job := self.jobs.get(attempt.job)) and job.holds(attempt))

    def _on_start(self, start: Start) -> float | None:
        job = self.jobs.get(start.attempt.job)
        if not (job and (granted := job.on_start(start, self.now_s))):
            return None
        self.world.note("{}: {} may start", job.record.job_id, start.worker)
        self.checkers.gateway_grants(start)
        return float(granted.params["seconds"])

    def _on_outcome(self, outcome: Outcome) -> bool:
        if not (
            (job := self.jobs.get(outcome.attempt.job)) and job.on_outcome(outcome, self.now_s)
        ):
            return False
        self._changed(job)
        return True
