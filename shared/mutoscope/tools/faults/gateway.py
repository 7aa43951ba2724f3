"""Simulated gateways, the bucket in which they record job ids, and their callers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from mutoscope.errors import JobError
from mutoscope.protocol.internal import Attempt, Load, Outcome, Receipt, Start
from mutoscope.protocol.public import AnimateResult, Problem
from mutoscope.tools.faults.region import Service
from mutoscope.tools.faults.scenario import MODEL, Call
from mutoscope.tools.faults.world import NO_ANSWER, NOBODY, Signal, spawn
from mutoscope.traffic import repeats
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.custody import DROP_TIMEOUT_S, OFFER_TIMEOUT_S, Custody
from mutoscope.traffic.repeats import BucketAway, Ending, Record
from mutoscope.traffic.resending import RETRY_S, Resending
from mutoscope.traffic.steering import Steering

HEARTBEAT_S = 1.0


class Request(NamedTuple):
    call: Call
    timeout_s: float
    inbox: str


class Bucket(Service):
    """JetStream's part: values that change only by compare-and-set."""

    def start(self) -> None:
        self._slots: dict[str, tuple[int, Record | None]] = {}
        self.serve("read", self.region, self._read)
        self.serve("write", self.region, self._write)

    def _read(self, job_id: str) -> tuple[int, Record | None]:
        return self._slots.get(job_id, (0, None))

    def _write(self, change: tuple[str, Record | None, int]) -> int | None:
        job_id, record, revision = change
        if self._read(job_id)[0] != revision:
            return None
        self._slots[job_id] = revision + 1, record
        return revision + 1


@dataclass
class Job:
    """One request at one gateway. Setting `woken` ends whatever it waits for."""

    gateway: "Gateway"
    call: Call
    name: str
    custody: Custody | None = None
    late: JobError | None = None
    lost_bucket: bool = False
    woken: Signal = field(default_factory=Signal)

    def time_out(self, timeout_s: float) -> None:
        self.late = JobError.timed_out(timeout_s)
        if self.custody:
            self.custody.end(self.late)
        self.woken.set(NO_ANSWER)

    async def read(self) -> tuple[int, Record | None]:
        return await self._ask_bucket("read", self.call.job_id)

    async def write(self, record: Record | None, revision: int) -> int | None:
        return await self._ask_bucket(
            "write", (self.call.job_id, record and replace(record), revision)
        )

    async def join(self, theirs: Record) -> None:
        if not self.late:
            await self._until_lost("owns", theirs.gateway, theirs.job)
        if self.late:
            raise self.late

    async def run(self, seed: int) -> Ending:
        if self.late:
            return Problem.of(self.late)
        gateway, call = self.gateway, self.call
        first = Attempt(gateway.address, self.name, 0)
        attempts = Attempts(first, MODEL, gateway.now_s, call.priority)
        itinerary = gateway.steering.admit(MODEL, call.priority, call.pin)
        self.custody = custody = Custody(itinerary, attempts)
        await self._keep_placed(custody)
        if holder := custody.to_drop:
            await gateway.ask("drop", holder, attempts.current, DROP_TIMEOUT_S)
        if isinstance(custody.ending, JobError):
            return Problem.of(custody.ending)
        gateway.steering.count_served(MODEL, custody.region)
        return AnimateResult(
            job_id=call.job_id, region=custody.region, worker=attempts.worker or "", format="mp4",
            seed=seed, warnings=[], timings={},
        )  # fmt: skip

    async def _keep_placed(self, custody: Custody) -> None:
        gateway = self.gateway
        while move := custody.next_move(gateway.now_s):
            (step, offer), note = move, gateway.world.note
            gateway.checkers.gateway_moves(offer.attempt)
            if step.delay_s:
                await self._until(gateway.sleep(step.delay_s))
            if custody.ending:
                return
            note("{}: {} offers it to {}", self.call.job_id, gateway.address, step.region)
            receipt = await gateway.ask("offer", step.region, offer, OFFER_TIMEOUT_S)
            if isinstance(receipt, Receipt):
                custody.on_receipt(receipt)
            else:
                custody.on_no_receipt(gateway.now_s, timed_out=receipt is NO_ANSWER)
            while holder := custody.to_follow:
                await self._until_lost("probe", holder, offer.attempt)
                custody.on_lost(holder)
            if custody.setback == "refused":
                gateway.checkers.gateway_is_refused(offer.attempt)
            if not custody.ending:
                note("{}: {}", self.call.job_id, custody.setback)

    def _until(self, signal: Signal) -> Signal:
        self.woken = signal
        return signal

    def _until_lost(self, channel: str, address: str, about: object) -> Signal:
        spawn(self.gateway.watch(channel, address, about, lost := Signal()))
        return self._until(lost)

    async def _ask_bucket(self, channel: str, message: object) -> Any:
        if (answer := await self.gateway.ask(channel, self.gateway.region, message)) is NO_ANSWER:
            self.lost_bucket = True
            raise BucketAway
        return answer


class Gateway(Service):
    def start(self) -> None:
        self.steering = Steering(self.region, self.scenario.config, self.world.rng, self.now_s)
        self.jobs: dict[str, Job] = {}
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

    def _on_request(self, request: Request) -> Signal:
        job, reply = Job(self, request.call, str(next(self.world.numbers))), Signal()
        self.jobs[job.name] = job
        self.after(request.timeout_s, job.time_out, request.timeout_s)
        spawn(self._beat(request.inbox, reply))
        spawn(self._see_through(job, reply))
        return reply

    async def _beat(self, inbox: str, reply: Signal) -> None:
        while not reply.is_set:
            self.tell("progress", inbox, None)
            await self.sleep(HEARTBEAT_S)

    async def _see_through(self, job: Job, reply: Signal) -> None:
        self.checkers.gateway_takes(self, job.name)
        mine = Record(1, "", self.world.rng.getrandbits(31), self.address, job.name)
        try:
            ending = await repeats.run_once(job, mine, job.run, job.join)
            if not job.lost_bucket:
                self.checkers.gateway_answers(job.call.job_id, ending)
        except JobError as error:
            ending = Problem.of(error)
        del self.jobs[job.name]
        self.checkers.gateway_lets_go(job.name)
        reply.set(ending)

    def _custody(self, attempt: Attempt) -> Custody | None:
        return job.custody if (job := self.jobs.get(attempt.job)) else None

    def _on_probe(self, attempt: Attempt) -> bool:
        custody = self._custody(attempt)
        return bool(custody and not custody.ending and custody.attempts.current == attempt)

    def _on_start(self, start: Start) -> float | None:
        if not ((custody := self._custody(start.attempt)) and custody.on_start(start)):
            return None
        call = self.jobs[start.attempt.job].call
        self.world.note("{}: {} may start", call.job_id, start.worker)
        self.checkers.gateway_grants(start)
        return call.seconds

    def _on_outcome(self, outcome: Outcome) -> bool:
        if not ((custody := self._custody(outcome.attempt)) and custody.on_outcome(outcome)):
            return False
        self.jobs[outcome.attempt.job].woken.set()
        return True


class Caller(Service):
    """Our client. It is never made to crash, as nobody would then miss an outcome."""

    def start(self) -> None:
        self.open_calls = 0

    def send(self, call: Call) -> None:
        spawn(self._send(call))

    async def _send(self, call: Call) -> None:
        self.open_calls += 1
        for _ in range(call.times):
            self.checkers.caller_sends(call)
            try:
                ending = await self._exchange(call)
            except JobError as error:
                ending = Problem.of(error)
            self.checkers.caller_gets(call, ending)
        self.open_calls -= 1

    async def _exchange(self, call: Call) -> Ending:
        resending, inbox = Resending(call.timeout_s, self.now_s), str(next(self.world.numbers))
        replies: list[Ending] = []

        def on_reply(reply: Any) -> None:
            if reply is not NOBODY:
                replies.append(reply)
            elif not resending.outwaits_absence(self.now_s):
                replies.append(Problem("overloaded", "No gateway answers.", 1.0))

        self.serve("progress", inbox, lambda _: resending.on_progress(self.now_s))
        while not replies:
            resending.check(self.now_s)
            if timeout_s := resending.send(self.now_s):
                self.request("animate", self.region, Request(call, timeout_s, inbox), on_reply)
            await self.sleep(RETRY_S)
        return replies[0]
