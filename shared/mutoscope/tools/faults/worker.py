"""A simulated worker, whose model sleeps in steps and may save a checkpoint after each."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from mutoscope.protocol.internal import (
    Adopted,
    Assignment,
    Attempt,
    Checkpoint,
    JobInput,
    JobOutput,
    Outcome,
    Save,
    Start,
)
from mutoscope.tools.faults.region import Service
from mutoscope.tools.faults.scenario import MODEL
from mutoscope.tools.faults.world import Signal, spawn
from mutoscope.traffic.claims import REPORT_EVERY_S, START_TIMEOUT_S, Claims, delivery_timeout_s
from mutoscope.traffic.liveness import PROBE_EVERY_S, Liveness, Probed


@dataclass
class Work:
    """`done` is set once the worker lets go."""

    attempt: Attempt
    is_wanted: bool = True
    is_recalled: bool = False
    checkpoint: Checkpoint | None = None
    done: Signal = field(default_factory=Signal)


class Worker(Service):
    def start(self) -> None:
        self.claims = Claims[Work](self.address, MODEL, lambda: str(next(self.world.numbers)))
        self.serve("assign", self.address, self._on_assignment)
        self.serve("probe", self.address, self.claims.held.__contains__)
        self.serve("drop", self.address, self._on_drop)
        self.serve("recall", self.address, self._on_recall)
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
        if not self.claims.accept(assignment, work := Work(assignment.attempt), self.now_s):
            return False
        self._report()
        if self.claims.held[assignment.attempt] is work:
            spawn(
                self._work(
                    work, Start(work.attempt, self.address, "", False, assignment.expected_s)
                )
            )
        return True

    def _on_drop(self, attempt: Attempt) -> Signal | bool:
        if work := self.claims.held.get(attempt):
            work.is_wanted = False
        return work.done if work else True

    def _on_recall(self, _: None) -> None:
        if work := self.claims.recall():
            work.is_recalled = True
            self._report()

    async def _work(self, work: Work, start: Start) -> None:
        job = await self.ask("start", start.attempt.gateway, start, START_TIMEOUT_S)
        has_video = False
        if isinstance(job, JobInput):
            spawn(self._watch(work, start, job.key))
            has_video = await self._run(work, job)
        self.claims.free(work.attempt, has_video, self.now_s)
        self._report()
        if has_video:
            await self.sleep(self.scenario.encode_s)
        output = JobOutput(b"", [], {}) if has_video else None
        while isinstance(job, JobInput) and work.is_wanted:
            if not has_video:
                await self._save(work)
            outcome = Outcome(work.attempt, self.address, output, handed_back=not has_video)
            gateway = work.attempt.gateway
            if await self.ask("outcome", gateway, outcome, delivery_timeout_s(0)) is True:
                break
            await self.sleep(PROBE_EVERY_S)
        work.is_wanted = False
        if self.claims.held.pop(work.attempt, None) is not work:
            self.checkers.fail("claims", f"{self.address} lost track of {work.attempt}.")
        work.done.set(True)

    async def _run(self, work: Work, job: JobInput) -> bool:
        """True if the model came to its end."""
        work.checkpoint, seconds = job.checkpoint, job.params["seconds"]
        done_s = job.checkpoint.done_s if job.checkpoint else 0.0
        self.claims.resume(work.attempt, done_s)
        self.checkers.device_starts(self, work, job.job_id)
        while done_s < seconds and work.is_wanted and not work.is_recalled:
            await self.sleep(step_s := min(self.scenario.step_s, seconds - done_s))
            done_s += step_s
            if self.scenario.checkpoints:
                work.checkpoint, self.claims.is_resumable = Checkpoint(b"", "", False, done_s), True
                spawn(self._save(work))
        self.checkers.device_stops(self)
        return bool(done_s >= seconds)

    async def _save(self, work: Work) -> None:
        if work.checkpoint:
            await self.ask(
                "save", work.attempt.gateway, Save(work.attempt, self.address, work.checkpoint)
            )

    async def _watch(self, work: Work, start: Start, key: str | None) -> None:
        began_s = self.now_s
        liveness = Liveness(began_s, start.expected_s, self.scenario.outage_s, adopt=bool(key))

        def on_adopt(attempt: Attempt) -> Adopted | None:
            if not work.is_wanted:
                return None
            self.world.note("{} adopts {} on {}", attempt.gateway, work.attempt, self.address)
            self.claims.transfer(work.attempt, attempt)
            work.attempt = attempt
            liveness.hear(self.now_s)
            return Adopted(replace(start, attempt=attempt), self.region, self.now_s - began_s)

        self.serve("adopt", key or "", on_adopt)
        await self.sleep(PROBE_EVERY_S)
        while work.is_wanted:
            answer = Probed.of(
                await self.try_asking("probe", (asked := work.attempt).gateway, asked)
            )
            if asked == work.attempt and liveness.is_lost(answer, self.now_s):
                work.is_wanted = False
            await self.sleep(PROBE_EVERY_S)
        self.unserve("adopt", key or "", on_adopt)
