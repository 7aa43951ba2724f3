"""Pairs waiting jobs with idle workers in one region."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from mutoscope.protocol.internal import Attempt, Offer, Report
from mutoscope.protocol.public import ModelStatus, Problem

WAIT_JOB_TIMES = 2
RERUN_WAIT_S = 60.0  # long enough for a lost worker's replacement to warm up
WORKER_SILENCE_S = 5.0
NO_WORKER_RETRY_S = 2.0
MAX_WAITING = 10_000
SMOOTHING = 0.2


@dataclass(frozen=True)
class Assign:
    offer: Offer
    worker: str
    token: str


@dataclass(frozen=True)
class Refuse:
    offer: Offer
    problem: Problem


Action = Assign | Refuse


@dataclass(frozen=True)
class _Held:
    offer: Offer
    until_s: float


class _Pool:
    """The workers and the waiting jobs of one model. Every collection is oldest first."""

    def __init__(self, expected_s: float) -> None:
        self.job_s = expected_s
        self.measured = 0
        self.idle: OrderedDict[str, str] = OrderedDict()  # worker -> token
        self.busy: OrderedDict[str, float] = OrderedDict()  # worker -> since when
        self.waiting: OrderedDict[Attempt, _Held] = OrderedDict()

    def measure(self, job_s: float) -> None:
        self.measured += 1
        self.job_s += max(1 / self.measured, SMOOTHING) * (job_s - self.job_s)

    def predicted_wait_s(self, now_s: float) -> float:
        """For a job that joins the end of the line while every worker is busy."""
        rounds, turn = divmod(len(self.waiting), len(self.busy))
        since_s = next(islice(self.busy.values(), turn, None))
        return max(since_s + self.job_s - now_s, 0) + rounds * self.job_s


class Matchmaker:
    """`max_wait_s` bounds an offer's wait. None means two job times, and 0 that nothing waits."""

    def __init__(self, max_wait_s: float | None = None) -> None:
        self._max_wait_s = max_wait_s
        self._pools: dict[str, _Pool] = {}
        self._heard: OrderedDict[str, tuple[float, _Pool]] = OrderedDict()
        self._tokens: dict[str, str] = {}
        self._assigning: dict[Attempt, _Held] = {}

    def report(self, report: Report, now_s: float) -> list[Action]:
        """Takes a worker's claim or heartbeat. Repeating one changes nothing."""
        worker, pool = report.worker, self._pool(report.model)
        if not pool.measured:
            pool.job_s = report.expected_s
        self._heard[worker] = (now_s, pool)
        self._heard.move_to_end(worker)
        if report.token is None:
            pool.idle.pop(worker, None)
            pool.busy.setdefault(worker, now_s - report.busy_s)
        elif report.token != self._tokens.get(worker):
            self._tokens[worker] = pool.idle[worker] = report.token
            pool.busy.pop(worker, None)
            if report.last_job_s is not None:
                pool.measure(report.last_job_s)
        return self._match(pool, now_s)

    def offer(self, offer: Offer, now_s: float) -> list[Action]:
        if self.holds(offer.attempt):
            return []
        pool = self._pool(offer.model)
        # A job that lost its worker was promised a turn, so it goes first and may wait longer.
        favoured = offer.rerun and self._max_wait_s != 0
        limit_s = self._limit_s(pool)
        allowed_s = (max(limit_s, RERUN_WAIT_S) if favoured else limit_s) - offer.waited_s
        if not pool.idle and not favoured:
            hopeless = not pool.busy or allowed_s <= 0 or len(pool.waiting) >= MAX_WAITING
            if hopeless or pool.predicted_wait_s(now_s) > allowed_s:
                return [self._refuse(offer, pool, now_s)]
        pool.waiting[offer.attempt] = _Held(offer, now_s + allowed_s)
        pool.waiting.move_to_end(offer.attempt, last=not favoured)
        return self._match(pool, now_s)

    def accepted(self, assign: Assign) -> None:
        self._assigning.pop(assign.offer.attempt, None)

    def declined(self, assign: Assign, now_s: float, *, gone: bool) -> list[Action]:
        """The worker had spent its claim elsewhere or, if `gone`, did not answer."""
        if gone and self._tokens.get(assign.worker) == assign.token:
            self._forget(assign.worker)
        held = self._assigning.pop(assign.offer.attempt, None)
        if held is None:
            return []
        pool = self._pool(held.offer.model)
        if not pool.idle and held.until_s <= now_s:
            return [self._refuse(held.offer, pool, now_s)]
        pool.waiting[held.offer.attempt] = held
        pool.waiting.move_to_end(held.offer.attempt, last=False)
        return self._match(pool, now_s)

    def withdraw(self, attempt: Attempt) -> None:
        self._assigning.pop(attempt, None)
        for pool in self._pools.values():
            pool.waiting.pop(attempt, None)

    def expire(self, now_s: float) -> list[Action]:
        """Forgets silent workers, and refuses the offers that have waited their limit."""
        while self._heard:
            worker, (heard_s, _) = next(iter(self._heard.items()))
            if now_s - heard_s < WORKER_SILENCE_S:
                break
            self._forget(worker)
        refusals: list[Action] = []
        for pool in self._pools.values():
            for held in [held for held in pool.waiting.values() if held.until_s <= now_s]:
                del pool.waiting[held.offer.attempt]
                refusals.append(self._refuse(held.offer, pool, now_s))
        return refusals

    def holds(self, attempt: Attempt) -> bool:
        return attempt in self._assigning or any(attempt in p.waiting for p in self._pools.values())

    def load(self) -> list[ModelStatus]:
        return [
            ModelStatus(name, len(p.idle), len(p.busy), len(p.waiting), p.job_s, self._limit_s(p))
            for name, p in self._pools.items()
        ]

    def _match(self, pool: _Pool, now_s: float) -> list[Action]:
        assignments: list[Action] = []
        while pool.idle and pool.waiting:
            worker, token = pool.idle.popitem(last=False)
            attempt, held = pool.waiting.popitem(last=False)
            pool.busy[worker] = now_s
            self._assigning[attempt] = held
            assignments.append(Assign(held.offer, worker, token))
        return assignments

    def _refuse(self, offer: Offer, pool: _Pool, now_s: float) -> Refuse:
        if not pool.busy:
            message = (
                f"No worker is ready for the model {offer.model!r}. Wait for one to warm up, or "
                "start one with `mutoscope run worker`."
            )
            return Refuse(offer, Problem("overloaded", message, NO_WORKER_RETRY_S))
        message = (
            f"Every worker of the model {offer.model!r} is busy, and a job may wait only "
            f"{self._limit_s(pool):.3g} s."
        )
        between_finishes_s = pool.job_s / len(pool.busy)
        after_s = max(pool.predicted_wait_s(now_s) - self._limit_s(pool), between_finishes_s, 0.001)
        return Refuse(offer, Problem("overloaded", message, round(after_s, 3)))

    def _limit_s(self, pool: _Pool) -> float:
        return WAIT_JOB_TIMES * pool.job_s if self._max_wait_s is None else self._max_wait_s

    def _pool(self, model: str) -> _Pool:
        if model not in self._pools:
            self._pools[model] = _Pool(expected_s=1.0)
        return self._pools[model]

    def _forget(self, worker: str) -> None:
        _, pool = self._heard.pop(worker)
        self._tokens.pop(worker, None)
        pool.idle.pop(worker, None)
        pool.busy.pop(worker, None)
