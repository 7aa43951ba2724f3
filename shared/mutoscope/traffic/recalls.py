"""Which background job gives its worker up to a waiting interactive job, and when."""

import math
from dataclasses import dataclass
from heapq import heapreplace, nsmallest
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from mutoscope.protocol.internal import Attempt, Offer, Report
from mutoscope.traffic.pool import Pool, Queued

SOON_S = 0.75  # a wait that is not worth a recall
IN_FLIGHT_S = 0.25  # a report that comes this soon after a recall may have crossed it
# One step may be the whole job, and the estimate may be the model's own first guess.
STOP_JOB_TIMES, LEAST_STOP_S = 2, 60.0


class Recall(Struct, frozen=True):
    """A worker must hand its background job back, for the sake of this offer."""

    offer: Offer
    worker: str


class _Running(NamedTuple):
    since_s: float
    job_s: float
    is_resumable: bool


@dataclass(slots=True)
class _Stopping:
    """A recalled worker, which should be free `by_s`. `queued` was due at `due_s` without it."""

    sent_s: float
    by_s: float
    is_mine: bool
    queued: Queued | None = None
    due_s: float = 0.0


class Recalls:
    """One pool's background jobs. Each waiting job counts on at most one recalled worker."""

    def __init__(self, pool: Pool) -> None:
        self.running: dict[str, _Running] = {}
        self.stopping: dict[str, _Stopping] = {}
        self._pool = pool

    def begin(self, worker: str, job_s: float, now_s: float) -> None:
        self.running[worker] = _Running(now_s, job_s, False)

    def end(self, worker: str) -> None:
        """The worker is free or gone."""
        self.running.pop(worker, None)
        if stopping := self.stopping.pop(worker, None):
            _release(stopping)

    def adopt(self) -> None:
        """Another router won a claim, so a worker that it recalled is now to spare."""
        if theirs := next((each for each in self.stopping.values() if not each.is_mine), None):
            theirs.is_mine = True

    def hear(self, report: Report, job_s: float, now_s: float) -> list[Recall]:
        """Takes a busy worker's heartbeat, and repeats a recall that it shows to be lost."""
        worker, since_s = report.worker, now_s - report.busy_s
        if stopping := self.stopping.get(worker):
            is_same_job = since_s < stopping.sent_s + IN_FLIGHT_S
            if is_same_job and (not report.background or now_s < stopping.sent_s + IN_FLIGHT_S):
                return []
            if report.background and (queued := self._waiting_for(stopping)):
                stopping.sent_s = now_s
                return [Recall(queued.offer, worker)]
            _release(self.stopping.pop(worker))
        if report.background:
            self.running[worker] = _Running(since_s, job_s, report.resumable)
        elif running := self.running.pop(worker, None):
            self.stopping[worker] = _Stopping(now_s, _stopped_by_s(running, now_s), is_mine=False)
        return []

    def insist(self, queued: Queued, now_s: float, routers: int) -> list[Recall] | None:
        """For a job that would otherwise be refused. None if there is no worker to be had."""
        if self._take_spare(queued, now_s):
            return []
        worker = self._choose(queued.offer.attempt, routers)
        return [self._recall(worker, queued, now_s)] if worker else None

    def hasten(self, now_s: float, routers: int) -> list[Recall]:
        """Recalls a worker for each job that would otherwise wait longer than the work lost."""
        pool = self._pool
        if not ((self.running or self.stopping) and pool.waiting):
            return []
        recalls = []
        provided = {q.offer.attempt for s in self.stopping.values() if (q := self._waiting_for(s))}
        # A job that has overrun its estimate is taken to need as long again.
        others = (abs(s - now_s) for w, s in pool.busy.of.items() if w not in self.stopping)
        free_in_s = nsmallest(len(pool.waiting), others) or [math.inf]
        for queued in pool.in_turn():
            attempt, wait_s = queued.offer.attempt, free_in_s[0]
            if attempt in provided or queued.offer.background or self._take_spare(queued, now_s):
                continue
            if not (worker := self._choose(attempt, routers)):
                break
            running = self.running[worker]
            lost_s = 0.0 if running.is_resumable else now_s - running.since_s
            if now_s + wait_s > queued.since_s + SOON_S and lost_s <= wait_s:
                recalls.append(self._recall(worker, queued, now_s))
            else:
                heapreplace(free_in_s, wait_s + routers * queued.cost_s)
        return recalls

    def _choose(self, attempt: Attempt, routers: int) -> str | None:
        """The worker with the least to lose. Where none loses, routers avoid picking alike."""

        def rank(worker: str) -> tuple[bool, float]:
            since_s, job_s, is_resumable = self.running[worker]
            if is_resumable and routers > 1:
                return True, crc32(f"{attempt.job}{worker}".encode()) ** 2 % 65521
            return is_resumable, since_s + job_s * is_resumable

        return max(reversed(self.running), key=rank, default=None)

    def _recall(self, worker: str, queued: Queued, now_s: float) -> Recall:
        by_s = _stopped_by_s(self.running.pop(worker), now_s)
        stopping = self.stopping[worker] = _Stopping(now_s, by_s, is_mine=True)
        _count_on(stopping, queued)
        self._pool.busy.put(worker, now_s)
        return Recall(queued.offer, worker)

    def _take_spare(self, queued: Queued, now_s: float) -> bool:
        """A worker is spare once the job that it was recalled for has found another, or left."""
        for stopping in self.stopping.values():
            if stopping.is_mine and stopping.by_s > now_s and not self._waiting_for(stopping):
                _count_on(stopping, queued)
                return True
        return False

    def _waiting_for(self, stopping: _Stopping) -> Queued | None:
        return stopping.queued and self._pool.waiting.get(stopping.queued.offer.attempt)


def _stopped_by_s(running: _Running, now_s: float) -> float:
    return now_s + max(STOP_JOB_TIMES * max(running.job_s, now_s - running.since_s), LEAST_STOP_S)


def _release(stopping: _Stopping) -> None:
    """The job that counted on this worker has only its own wait left."""
    if stopping.queued:
        stopping.queued.until_s = stopping.due_s


def _count_on(stopping: _Stopping, queued: Queued) -> None:
    _release(stopping)
    stopping.queued, stopping.due_s = queued, queued.until_s
    queued.until_s = max(queued.until_s, stopping.by_s)
