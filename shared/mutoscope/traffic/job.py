"""One job in a gateway, from its arrival to its reply, as a state machine that does no I/O.

The job's state is its `action`: the one thing that it waits for. A shell does that, and gives the
result to `advance`. Messages from workers and routers come in through the `on_` methods, and may
replace the action while it is under way.

                         ┌─► Adopt ─┬───────────────┐
                         │          ▼               ▼
    Inspect ─► Swap ─► Plan ─────► Wait ─► Send ─► Probe ─► Drop or Store ─► Swap ─► Reply
                │ ▲                  ▲       │       │
                ▼ │                  └───────┴───────┘  refused, lost or handed back
               Read ◄─► Join

Swap, Read and Join are only for a request with a `job_id`. They keep the promise that an id has
one outcome, however often it is sent and to whichever gateway. Adopt is for a job that another
gateway may have begun, as a worker goes on with such a job when its gateway is lost.

A job that a new version fails goes round again, for the old one. That spares its caller, and shows
whether the version or the job was at fault.
"""

from datetime import timedelta
from hashlib import sha256
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mutoscope.protocol.geometry import Sides, Size
from mutoscope.protocol.internal import (
    Adopted,
    Advance,
    Attempt,
    Checkpoint,
    IdRecord,
    JobInput,
    JobOutput,
    Offer,
    Outcome,
    Receipt,
    Refusal,
    Save,
    Shape,
    Start,
    Tier,
)
from mutoscope.protocol.jobs import BUS_CALLER, AttemptRecord, JobRecord
from mutoscope.protocol.public import (
    ID_IS_TAKEN,
    AnimateRequest,
    AnimateResult,
    Ending,
    Problem,
    Progress,
)
from mutoscope.protocol.rollouts import Verdict
from mutoscope.traffic.liveness import OUTAGE_S, PROBE_EVERY_S, Liveness, Probed
from mutoscope.traffic.steering import Spillover, Steering, Step
from mutoscope.traffic.verdicts import BAD_INPUT, LOST, verdicts_on

# So that one poisonous job cannot take down the fleet: the workers that it may lose in turn with
# no new checkpoint, and in all.
MAX_RUNS, MAX_LOST = 3, 30
MAX_ATTEMPTS = 100  # that a record lists
OFFER_TIMEOUT_S, DROP_TIMEOUT_S = 1.0, 0.5
NO_REPEATS = "JetStream is unavailable, so a repeat of this job_id would run as a new job."
BUCKET_AWAY = object()


class Inspect(Struct):
    """Fetch and check the picture. Gives its sides and the request's fingerprint, or a Problem."""


class Swap(Struct):
    """Write the id's record if it is still at `revision`. Gives the new revision, or None.

    This and `Read` may also give BUCKET_AWAY, and the write may then still have happened.
    """

    record: IdRecord | None
    revision: int


class Read(Struct):
    """Read the id's record. Gives its revision, which is 0 if there is none, and the record."""


class Join(Struct):
    """After a pause, ask the gateway that has the id whether it still does. Gives a Probed."""

    owner: IdRecord


class Plan(Struct):
    """Choose the model and the video's shape. Gives (name, Size, Shape), or a Problem."""

    photo: Sides


class Adopt(Struct):
    """After `delay_s`, ask for the worker that has the job. Gives Adopted, or else a Probed."""

    key: str
    delay_s: float = 0.0


class Wait(Struct):
    """Sleep for the step's delay."""

    step: Step


class Send(Struct):
    """Offer the job to a router. Gives a Receipt, or Probed.GONE or SILENT if none answers."""

    region: str
    offer: Offer


class Probe(Struct):
    """After a pause, ask a router or worker whether it still holds the attempt. Gives a Probed."""

    process: str


class Drop(Struct):
    """Tell the holder to let go. Waiting for that means that the caller's next job finds room."""

    process: str
    problem: Problem


class Store(Struct):
    """Put the video aside if a message cannot hold it. Gives its name, None, or a Problem.

    It gives BUCKET_AWAY if that failed and the caller can have the video all the same.
    """

    output: JobOutput


class Reply(Struct):
    """The final state."""

    ending: Ending


Action = Inspect | Swap | Read | Join | Plan | Adopt | Wait | Send | Probe | Drop | Store | Reply
REPLACEABLE = (Probe, Send, Wait, Adopt, Join)  # by an event, while they are under way


class Job:
    """`name` is for this run alone, as a background job may come by one gateway several times.

    `age_s` is how long the job waited before it reached this gateway.
    """

    def __init__(
        self,
        request: AnimateRequest,
        record: JobRecord,
        steering: Steering,
        name: str,
        seed: int,
        now_s: float,
        age_s: float = 0.0,
        outage_s: float = OUTAGE_S,
    ) -> None:
        self.request, self.record, self.name = request, record, name
        self.action: Action = Inspect()
        self.progress = Progress(record.job_id, "wait", 0.0)
        self.is_watched = False
        self.checkpoint: Checkpoint | None = None
        self._progress_s, self._outage_s = now_s, outage_s
        self.arrived_s = now_s - age_s
        self._steering, self._seed, self._asked_model = steering, seed, record.model
        self._stopped: Problem | None = None
        self._ending: Ending | None = None
        # The id's record.
        self._mine: IdRecord | None = None
        self._revision = 0
        self._abandoned_revision: int | None = None
        self._overruled: Problem | None = None  # why it can wait for the id's owner no longer
        self.lost_bucket = self.is_aborted = self.is_handed_on = False
        # The attempts. `refusal` is the one that ended the job.
        self.attempt = Attempt(record.gateway, name, 0)
        self.model = self.region = ""
        self.worker: str | None = None
        self.refusal: Refusal | None = None
        self._router: str | None = None
        self._open: AttemptRecord | None = None
        self._expected_s = 0.0
        self._runs = [attempt for attempt in record.attempts if attempt.worker]
        self._earlier_runs = len(self._runs)
        self._waited_s = age_s
        # The new version that failed it, and its error, which stands if no other version runs it.
        self._failed_on: str | None = None
        self._failure: Problem | None = None

    @property
    def is_placed(self) -> bool:
        """Whether it has an attempt that may start, or has."""
        return isinstance(self.action, (Probe, Send, Wait, Adopt))

    @property
    def is_admitted(self) -> bool:
        """A repeat that gets an earlier job's ending never is, and leaves no record of its own."""
        return self.record.seed is not None or not self.record.is_open

    @property
    def stopped(self) -> Problem | None:
        """Why it was told to stop, if that came while it had no attempt to drop."""
        return self._stopped

    @property
    def key(self) -> str | None:
        """The name by which any gateway can find the job on its worker, if one could want to."""
        if not self._mine:
            return self.record.entry if self.record.background else None
        names = [self.record.home, self.record.caller, self.record.job_id, self._mine.fingerprint]
        return sha256("\0".join(names).encode()).hexdigest()

    @property
    def runs(self) -> list[AttemptRecord]:
        """The attempts that had a worker, under this gateway."""
        return self._runs[self._earlier_runs :]

    @property
    def verdicts(self) -> list[Verdict]:
        """What it showed of the versions that ran it, once it has ended."""
        problem = self._failure or self.record.error
        return verdicts_on(
            self.model, self._runs, self._expected_s, problem.message if problem else ""
        )

    def progress_at(self, now_s: float) -> Progress:
        """The time left runs down between a model's reports."""
        if (left_s := self.progress.remaining_s) is None:
            return self.progress
        left_s = max(left_s - (now_s - self._progress_s), 0.0)
        return replace(self.progress, remaining_s=round(left_s, 1))

    def holds(self, attempt: Attempt) -> bool:
        return attempt == self.attempt and self.is_placed

    def elapsed_s(self, now_s: float) -> float:
        return round(now_s - self.arrived_s, 6)

    # Events

    def advance(self, action: Action, result: Any, now_s: float) -> None:
        """Takes the result of an action, unless another has replaced it."""
        if action is not self.action:
            return
        match action:
            case Probe(process):
                self._on_probed(process, result, now_s)
            case Send():
                self._on_receipt(result, now_s)
            case Wait(step):
                self._send(step, now_s)
            case Inspect():
                self._on_inspected(result, now_s)
            case Plan():
                self._on_planned(result, now_s)
            case Adopt(key):
                self._on_adopted(key, result, now_s)
            case Drop(_, problem):
                self._finish(problem, now_s)
            case Store(output):
                self._on_stored(output, result, now_s)
            case Swap() | Read() if result is BUCKET_AWAY:
                self._go_on_without_bucket()
            case Swap():
                self._on_swapped(result)
            case Read():
                self._on_read(result[0], result[1], now_s)
            case Join(owner) if not self._liveness.is_lost(result, now_s):
                self.action = Join(owner)
            case Join():
                self._abandoned_revision, self.action = self._revision, Read()

    def on_start(self, start: Start, now_s: float) -> JobInput | None:
        """Only the current attempt may start, and only once. Getting the input is the grant."""
        if not (self.holds(start.attempt) and self._open and self.worker is None):
            return None
        self._begin_run(start, now_s)
        image = self.request.image or b""
        job = JobInput.of(self.request, self.record.job_id, image, self._seed, self._video)
        job.watched, job.quick = self.is_watched, start.quick
        job.checkpoint, job.key = self.checkpoint, self.key
        return job

    def on_advance(self, advance: Advance, now_s: float) -> None:
        if self.holds(advance.attempt):
            self._progress_s = now_s
            self.progress = Progress(
                self.record.job_id, advance.stage, advance.fraction, advance.remaining_s
            )

    def on_save(self, save: Save) -> bool:
        if not (self.holds(save.attempt) and self._open and self.worker == save.worker):
            return False
        if not self.checkpoint or save.checkpoint.done_s >= self.checkpoint.done_s:
            self.checkpoint = save.checkpoint
            self._open.checkpoints += 1
        return True

    def on_outcome(self, outcome: Outcome, now_s: float) -> bool:
        """True if it counted. Once a worker has started, a router's refusal does not."""
        if not (self.holds(outcome.attempt) and self._open):
            return False
        if self.worker not in (None, outcome.sender):
            return False
        if outcome.problem:
            self._on_problem(outcome.problem, now_s)
        elif outcome.output:
            self._steering.count_served(self.model, self.region)
            self.action = Store(outcome.output)
        elif outcome.refusal:
            self._on_refused(outcome.refusal, now_s)
        else:
            self._try_again("handed back", now_s)
        return True

    def stop(self, reason: Problem, now_s: float) -> None:
        """For a cancellation, a deadline or a shutdown. An ending that came first stands."""
        if not self.is_placed:
            self._stopped = self._stopped or reason
            # A cancellation reaches the id's owner too, and the owner says how the job ended.
            if reason.code != "cancelled" or reason.retry_after_s is not None:
                self._overruled = reason
                if isinstance(self.action, Join):
                    self.abort(reason, now_s)
        elif holder := self.worker or self._router:
            self.action = Drop(holder, reason)
        else:
            self._finish(reason, now_s)

    def hand_on(self, reason: Problem, now_s: float) -> None:
        """The gateway must stop. A job that another can adopt stays with its worker."""
        if not (self.key and self.worker and self.is_placed):
            return self.stop(reason, now_s)
        self.is_handed_on = True
        self._close_attempt("handed on", now_s, 0.0)  # its adopter counts all of its time
        self.abort(reason, now_s)

    def abort(self, problem: Problem, now_s: float) -> None:
        """Replies at once, and records nothing under the id, which this job may not own."""
        self._close(problem, now_s)
        self.is_aborted, self.action = True, Reply(problem)

    # Admission, and one outcome for each id

    def _on_inspected(self, found: tuple[Sides, str] | Problem, now_s: float) -> None:
        if isinstance(found, Problem):
            return self.abort(found, now_s)
        self._photo, fingerprint = found
        if self.request.job_id is None:
            return self._admit()
        self._mine = IdRecord(1, fingerprint, self._seed, self.record.gateway, self.name)
        self._swap()

    def _swap(self) -> None:
        """Takes the id or, once the job has ended, records the ending under it."""
        assert self._mine
        record, ending = replace(self._mine, seed=self._seed), self._ending
        if isinstance(ending, AnimateResult):
            record.result = replace(ending, video=None) if ending.video_ref else ending
        else:
            record.problem = ending
        # An ending that invites another try must not stand as the outcome.
        is_free = record.problem and record.problem.retry_after_s is not None
        self.action = Swap(None if is_free else record, self._revision)

    def _on_swapped(self, revision: int | None) -> None:
        if revision is None:  # another gateway got there first, or the record expired
            self.action = Read()
        elif self._ending:
            self.action = Reply(self._ending)
        else:
            self._revision = revision
            self._admit()

    def _on_read(self, revision: int, theirs: IdRecord | None, now_s: float) -> None:
        assert self._mine
        self._revision = revision
        if theirs is None:
            return self._swap()
        if theirs.fingerprint != self._mine.fingerprint:
            return self.abort(Problem("invalid", ID_IS_TAKEN, None), now_s)
        self._seed = theirs.seed
        is_mine = (theirs.gateway, theirs.job) == (self.record.gateway, self.name)
        if ending := theirs.result or theirs.problem:
            self.action = Reply(ending)
        elif is_mine or revision == self._abandoned_revision:  # a write may clash with its own echo
            self._swap()
        elif self._overruled:
            self.abort(self._overruled, now_s)
        else:
            self.progress = Progress(self.record.job_id, "join", 0.0)
            self._liveness, self.action = Liveness(now_s, 0.0, self._outage_s), Join(theirs)

    def _go_on_without_bucket(self) -> None:
        self.lost_bucket = True
        if self._ending:
            self._reply(self._ending)
        else:
            self._admit()

    def _admit(self) -> None:
        self.record.seed, self.action = self._seed, Plan(self._photo)

    def _on_planned(self, plan: tuple[str, Size, Shape | None] | Problem, now_s: float) -> None:
        if isinstance(plan, Problem):
            return self._finish(plan, now_s)
        self.record.model = plan[0]
        if self._stopped:
            return self._finish(self._stopped, now_s)
        self.model, self._video, self._shape = plan
        self._spillover: Spillover = (
            self._steering.fill_vacancy(self.model)
            if self.record.background
            else self._steering.admit(self.model, self.request.priority, self.request.pin)
        )
        self._begin_waiting(now_s)
        if (self.record.background or self._abandoned_revision) and (key := self.key):
            self._next_attempt("")
            self._liveness, self.action = Liveness(now_s), Adopt(key)
        else:
            self._take(self._spillover.begin(now_s), now_s)

    def _on_adopted(self, key: str, answer: Adopted | Probed, now_s: float) -> None:
        if isinstance(answer, Adopted):
            self.region, began_s = answer.region, now_s - answer.ran_s
            self._open_attempt(began_s)
            self._begin_run(answer.start, began_s)
            self._follow(answer.start.worker, now_s)
        elif self._liveness.is_lost(answer, now_s):
            self._take(self._spillover.begin(now_s), now_s)
        else:
            self.action = Adopt(key, PROBE_EVERY_S)

    # Attempts

    def _begin_waiting(self, now_s: float) -> None:
        """Routers go by the time since `_queued_s`, which leaves out faults and backoff."""
        self._idle_since_s = self._queued_s = now_s
        self.progress = Progress(self.record.job_id, "wait", 0.0)

    def _take(self, step: Step, now_s: float) -> None:
        if self._runs and (lost := _poisoned(self._runs)):
            message = f"{lost} workers in turn died or froze while running this job."
            return self._finish(Problem("failed", message, None), now_s)
        self._next_attempt(step.region)
        self._queued_s += step.delay_s * step.repeat  # or backing off could never gain a place
        if step.delay_s:
            self.action = Wait(step)
        else:
            self._send(step, now_s)

    def _next_attempt(self, region: str) -> None:
        """This voids the one before."""
        self.attempt = Attempt(self.attempt.gateway, self.name, self.attempt.number + 1)
        self.region, self._router, self.worker = region, None, None

    def _send(self, step: Step, now_s: float) -> None:
        self._open_attempt(now_s)
        quality: Tier = "best" if self.record.background else self.request.quality
        done_s, saved_by = 0.0, None
        if saved := self.checkpoint:
            quality, done_s = "quick" if saved.quick else "best", saved.done_s
            saved_by = saved.model_version
        offer = Offer(
            self.attempt,
            self.model,
            max(now_s - self._queued_s, 0.0),
            bool(self._runs),
            self.request.priority,
            self._shape,
            step.can_spill,
            step.repeat,
            step.fleet_has_room,
            self.record.background,
            quality,
            done_s,
            saved_by,
            self._failed_on,
            self._failure is not None,
        )
        self.action = Send(step.region, offer)

    def _open_attempt(self, now_s: float) -> None:
        self._open = AttemptRecord(region=self.region, offered_s=self.elapsed_s(now_s))
        self.record.attempts = [*self.record.attempts[1 - MAX_ATTEMPTS :], self._open]

    def _begin_run(self, start: Start, now_s: float) -> None:
        assert self._open
        record, self.worker, self._expected_s = self.record, start.worker, start.expected_s
        self._open.worker, self._open.started_s = start.worker, self.elapsed_s(now_s)
        self._runs.append(self._open)
        record.status, record.region, record.worker = "running", self.region, start.worker
        record.model_version = self._open.model_version = start.model_version
        record.quality = "quick" if start.quick else "best"
        self._waited_s = max(self._waited_s + now_s - self._idle_since_s, 0.0)
        saved = self.checkpoint
        if saved and (saved.model_version, saved.quick) != (start.model_version, start.quick):
            self.checkpoint = None

    def _on_receipt(self, receipt: Receipt | Probed, now_s: float) -> None:
        """A worker's start may overtake the receipt, and then outranks it."""
        if isinstance(receipt, Receipt):
            self._steering.reach(self.region, receipt)
        if self.worker:
            self._follow(self.worker, now_s)
        elif isinstance(receipt, Probed):
            self._on_no_router(receipt, now_s)
        elif receipt.refusal:
            self._on_refused(receipt.refusal, now_s)
        else:
            self._router = receipt.router
            self._follow(receipt.router, now_s)

    def _on_no_router(self, answer: Probed, now_s: float) -> None:
        if answer is Probed.SILENT:
            self._steering.shun(self.region, now_s)
            self._queued_s += OFFER_TIMEOUT_S  # or it would be too late for a place elsewhere
        message = (
            f"No router answers in the region {self.region}. Start one with `mutoscope run router`."
        )
        self._on_refused(Refusal(Problem("overloaded", message, 1.0), unreachable=True), now_s)

    def _on_refused(self, refusal: Refusal, now_s: float) -> None:
        self._close_attempt("refused", now_s)
        if step := self._spillover.after_refusal(self.region, refusal, now_s):
            return self._take(step, now_s)
        if self._failure and (refusal.no_worker or not self.record.background):
            return self._finish(self._failure, now_s)
        self.refusal = self._spillover.refusal
        assert self.refusal
        self._finish(self.refusal.problem, now_s)

    def _follow(self, process: str, now_s: float) -> None:
        outage_s = self._outage_s if self.worker else 0.0
        self._liveness = Liveness(now_s, self._expected_s if self.worker else 0.0, outage_s)
        self.action = Probe(process)

    def _on_probed(self, process: str, answer: Probed, now_s: float) -> None:
        if self.worker and process != self.worker:  # a router lets go of each job that it assigns
            self._follow(self.worker, now_s)
        elif self._liveness.is_lost(answer, now_s):
            if self._is_on_new_version:
                self._failed_on = self.record.model_version
            self._try_again(LOST, now_s)
        else:
            self.action = Probe(process)

    @property
    def _is_on_new_version(self) -> bool:
        rollouts = self._steering.rollouts
        return bool(self.worker) and rollouts.doubts(self.model, self.record.model_version)

    def _on_problem(self, problem: Problem, now_s: float) -> None:
        may_be_version = problem.code in ("failed", *BAD_INPUT) and self._is_on_new_version
        if self._failure or not may_be_version:
            return self._finish(problem, now_s)
        self._failed_on, self._failure, self.checkpoint = self.record.model_version, problem, None
        self._try_again(problem.code, now_s)

    def _try_again(self, result: str, now_s: float) -> None:
        self._close_attempt(result, now_s)
        if self.worker:
            self._begin_waiting(now_s)
        self._take(self._spillover.after_loss(now_s), now_s)

    def _close_attempt(self, result: str, now_s: float, work_s: float | None = None) -> None:
        """Without the worker's own figure, its time runs from the grant until now."""
        if (attempt := self._open) is None:
            return
        self._open, attempt.ended_s, attempt.result = None, self.elapsed_s(now_s), result
        if attempt.started_s is not None:
            used_s = attempt.ended_s - attempt.started_s if work_s is None else work_s
            self.record.gpu_s = round(self.record.gpu_s + used_s, 6)
        self.record.status = "waiting"

    # Endings

    def _on_stored(self, output: JobOutput, ref: Any, now_s: float) -> None:
        if isinstance(ref, Problem):
            return self._finish(ref, now_s)
        if ref is BUCKET_AWAY:  # the id's record could not hold the video either
            ref, self.lost_bucket = None, True
        timings = {"wait_s": self._waited_s, **output.timings, "total_s": self.elapsed_s(now_s)}
        result = AnimateResult(
            job_id=self.record.job_id,
            region=self.region,
            worker=self.worker or "",
            video=None if ref and self.record.caller == BUS_CALLER else output.video,
            video_ref=ref,
            format=self.request.format,
            seed=self._seed,
            warnings=output.warnings,
            timings={name: round(seconds, 6) for name, seconds in timings.items()},
            model=self.model,
            model_version=self.record.model_version,
            quality=self.record.quality,
            width=output.width,
            height=output.height,
            frames=output.frames,
            fps=output.fps,
        )
        self._finish(result, now_s)

    def _finish(self, ending: Ending, now_s: float) -> None:
        self._ending = ending
        self._close(ending, now_s)
        if self._mine and not self.lost_bucket:
            self._swap()
        else:
            self._reply(ending)

    def _close(self, ending: Ending, now_s: float) -> None:
        record = self.record
        if isinstance(ending, Problem):
            self._close_attempt(ending.code, now_s)
        else:
            self._close_attempt("succeeded", now_s, ending.timings.get("work_s"))
        if record.background and isinstance(ending, Problem) and ending.retry_after_s is not None:
            # It goes back to the ledger, to wait in its old place.
            record.status, record.region, record.worker = "waiting", None, None
            record.model, record.model_version, record.quality = self._asked_model, None, None
            record.attempts = [attempt for attempt in record.attempts if attempt.worker]
        else:
            record.close(ending, record.created_at + timedelta(seconds=self.elapsed_s(now_s)))

    def _reply(self, ending: Ending) -> None:
        if self.lost_bucket and isinstance(ending, AnimateResult):
            ending = replace(ending, warnings=[*ending.warnings, NO_REPEATS])
        self.action = Reply(ending)


def _poisoned(runs: list[AttemptRecord]) -> int:
    """How many workers the job has lost, if that is too many."""
    in_turn = 0
    for run in runs:
        in_turn = 0 if run.checkpoints else in_turn + (run.result == LOST)
    in_all = sum(run.result == LOST for run in runs)
    return in_turn if in_turn >= MAX_RUNS else in_all if in_all >= MAX_LOST else 0
