"""Pairs waiting jobs with idle workers in one region."""

import math
from bisect import bisect
from collections import OrderedDict
from itertools import islice

from msgspec import Struct

from mutoscope.protocol.internal import (
    Assignment,
    Attempt,
    Offer,
    Receipt,
    Refusal,
    Report,
    Shape,
    Supply,
    Vacancy,
)
from mutoscope.protocol.public import Problem
from mutoscope.protocol.rollouts import Rollout
from mutoscope.protocol.status import ModelStatus
from mutoscope.traffic.config import Config
from mutoscope.traffic.costs import as_quick
from mutoscope.traffic.pool import LANES, RERUN_LANE, Pool, Queued
from mutoscope.traffic.recalls import Recall, Recalls

WAIT_JOB_TIMES = 2
# Under sustained overload the wait is cut to the time in which so many jobs start, within these
# shares of it. With fewer in hand, a lull in the arrivals would leave workers idle.
CUT_JOBS, LEAST_CUT_SHARE, MOST_CUT_SHARE = 5, 0.2, 0.5
SPILL_MARGIN = 0.1  # of the wait: a job that would only just start in time does better elsewhere
BACKOFF_SHARE = 0.5  # of the wait, what a gateway may add by backing off
PROMPT_S = 2.0  # however long the jobs, a caller should hear of a refusal this soon
# A predicted start may be off by so many errors of one estimate, over the root of the workers.
DOUBT_ERRORS = 4.0
MOST_DOUBT = 0.6  # of the wait
RERUN_WAIT_S, RERUN_LOAD_TIMES = 60.0, 2  # for a lost worker's replacement to warm up
LEAST_LEFT = 0.05  # of its estimate, what a resumed job is taken to need however much is done
LONG_SHARE = 0.375  # of the wait, the backlog at full quality that brings in the quick tier
REFUSING_JOB_TIMES = 15  # for so long after a refusal, it keeps half the workers within reach
WORKER_SILENCE_S = 5.0
NO_WORKER_RETRY_S = 2.0
REGATHER_S = 2.0  # for every worker to find the bus again, and to report
MAX_WAITING = 10_000
MOST_PASSED_OVER = 100  # waiting jobs, in the search for one that a canary may take
BACKGROUND_PACE, BACKGROUND_BURST_S = 2, 0.05


class Assign(Struct, frozen=True):
    offer: Offer
    worker: str
    claim_id: str
    quick: bool = False
    expected_s: float = 0.0

    @property
    def shape(self) -> Shape | None:
        """The worker reports it back with the job's time, so it has to name the tier."""
        return as_quick(self.offer.shape) if self.quick else self.offer.shape

    def assignment(self, *, alone: bool = False) -> Assignment:
        attempt, background = self.offer.attempt, self.offer.background
        return Assignment(
            attempt, self.claim_id, self.shape, background, alone, self.quick, self.expected_s
        )


class Refuse(Struct, frozen=True):
    offer: Offer
    refusal: Refusal


Action = Assign | Refuse | Recall


class _Heard(Struct):
    at_s: float
    pool: Pool
    number: int


class Matchmaker:
    """`max_wait_s` bounds an offer's wait. None means two job times, and 0 that nothing waits."""

    def __init__(self, max_wait_s: float | None = None, config: Config | None = None) -> None:
        self.drained = False
        self.routers = 1  # each sees every claim of the region, and only its share of the offers
        self._max_wait_s = max_wait_s
        self._overload = (config or Config()).overload
        self._pools: dict[str, Pool] = {}
        self._recalls: dict[Pool, Recalls] = {}
        self._heard: OrderedDict[str, _Heard] = OrderedDict()
        self._claim_ids: dict[str, str] = {}
        self._rollouts: dict[str, Rollout] = {}
        self._assigning: dict[Attempt, Queued] = {}
        self._regathered_s = -math.inf

    @property
    def workers(self) -> int:
        return len(self._heard)

    @property
    def is_recalling(self) -> bool:
        return any(recalls.stopping for recalls in self._recalls.values())

    def cut_off(self, now_s: float) -> None:
        """The bus is away. Until the workers are back too, a refusal says little about them."""
        self._regathered_s = now_s + REGATHER_S

    def receive(self, router: str, offer: Offer, now_s: float) -> tuple[Receipt, list[Action]]:
        """A refusal of the offer itself goes in its receipt."""
        match self.offer(offer, now_s):
            case [Refuse(refused, refusal)] if refused is offer:
                refusal.unreachable = now_s < self._regathered_s
                return Receipt(router, refusal, self._max_wait_s != 0), []
            case actions:
                return Receipt(router, None, self._max_wait_s != 0), actions

    def report(self, report: Report, now_s: float) -> list[Action]:
        """Takes a worker's claim or heartbeat. One that is repeated, or late, changes nothing."""
        worker, pool = report.worker, self._pool(report.model)
        if (heard := self._heard.get(worker)) and report.number < heard.number:
            return []
        if report.leaving:
            return self._forget(worker) + self._match(pool, now_s)
        self._heard[worker] = _Heard(now_s, pool, report.number)
        self._heard.move_to_end(worker)
        shares = pool.shares
        if not heard:
            shares.versions[worker] = report.model_version
            return self._regroup(pool) + self.report(report, now_s) + self._match(pool, now_s)
        idle = (
            shares.place_of(worker, pool.idle) if shares.canaries or shares.benched else pool.idle
        )
        if worker in shares.benched:
            if report.claim_id is None:
                idle.pop(worker, None)
            elif report.claim_id != self._claim_ids.get(worker):
                self._claim_ids[worker] = idle[worker] = report.claim_id
            return []
        pool.costs.expect(report.expected_s)
        if report.load_s > pool.load_s:
            pool.load_s = report.load_s
        (pool.quick_workers.add if report.has_quick_tier else pool.quick_workers.discard)(worker)
        if report.claim_id is None:
            idle.pop(worker, None)
            return self._on_busy(report, pool, now_s)
        if report.claim_id != self._claim_ids.get(worker):
            self._claim_ids[worker] = idle[worker] = report.claim_id
            pool.busy.remove(worker)
            self._recalls[pool].end(worker)
            if report.last_job_s is not None:
                pool.worked_s += pool.costs.measure(report.shape, report.last_job_s)
        return self._match(pool, now_s)

    def offer(self, offer: Offer, now_s: float) -> list[Action]:
        """If the offer itself is refused, that is the only action."""
        pool = self._pool(offer.model)
        if offer.attempt in pool.waiting or offer.attempt in self._assigning:
            return []
        if self.drained:
            message = "The region is drained, and no other can take this job."
            return [Refuse(offer, Refusal(Problem("overloaded", message, NO_WORKER_RETRY_S)))]
        is_quick = offer.quality == "quick"
        job_s = pool.costs.estimate_s(as_quick(offer.shape) if is_quick else offer.shape)
        cost_s = full_s = _left_s(offer, job_s)
        if offer.needs_other and not pool.shares.has_other_than(offer.failed_on):
            return [_no_worker(offer)]
        if offer.background:
            return self._offer_background(offer, pool, cost_s, now_s)
        if pool.shares.old_is_afar and offer.can_spill and pool.shares.sends_afar(offer):
            problem = Problem("overloaded", "The new version has had its share.", NO_WORKER_RETRY_S)
            return [Refuse(offer, Refusal(problem, has_quick_room=True))]
        if offer.quality == "any" and 0 < len(pool.quick_workers) == pool.workers:
            cost_s = min(pool.costs.estimate_s(as_quick(offer.shape)), full_s)
        limit_s = usual_limit_s = self._limit_s(pool, full_s)
        lane = LANES[offer.priority]
        if offer.rerun and limit_s and (pool.busy or not offer.can_spill):
            # A job that lost its worker was promised a turn, so it goes first and may wait longer.
            limit_s, lane = max(limit_s, self.rerun_wait_s(offer.model)), RERUN_LANE
        until_s = now_s + limit_s - offer.waited_s
        queued = Queued(offer, lane, cost_s, usual_limit_s, until_s, now_s, full_s)
        pool.pressure.advance(pool.costs.running_s, pool.workers, now_s)
        if pool.shares.held:
            self._release_for(queued, pool, now_s)
        refuse = None if pool.idle or lane == RERUN_LANE else self._admit(queued, pool, now_s)
        if refuse and pool.shares.held and not offer.needs_other:
            refuse = None
            pool.shares.release(pool.idle)
        actions: list[Action] = []
        recalls = self._recalls[pool]
        if refuse and (recalled := recalls.insist(queued, now_s, self.routers)) is not None:
            refuse, actions = None, [*recalled]
        if not (refuse and offer.repeat):  # or a burst's echoes would pass for an overload
            pool.pressure.add(self.routers * cost_s)
        if refuse:
            if pool.busy and not offer.can_spill:
                pool.refused_s = now_s
            return [refuse]
        if pool.idle:
            return [self._assign(queued, pool, now_s)]
        pool.add(queued)
        actions += recalls.hasten(now_s, self.routers)
        if pool.has_jobs_behind(lane) and pool.busy:
            actions += self._hurry(pool, pool.crowded_out(lane, now_s, self.routers), now_s)
        return actions

    def follow(self, rollout: Rollout, elsewhere: list[str], now_s: float) -> list[Action]:
        """`elsewhere` are the versions that have workers in other regions."""
        self._rollouts[rollout.model] = rollout
        if (pool := self._pools.get(rollout.model)) is None:
            return []
        shares, versions = pool.shares, frozenset(elsewhere)
        if (shares.rollout, shares.elsewhere) == (rollout, versions):
            return []
        shares.rollout, shares.elsewhere = rollout, versions
        return self._regroup(pool) + self._match(pool, now_s)

    def versions(self) -> dict[str, list[str]]:
        """For the census: each model's, in the order in which their workers came."""
        found = {m: dict.fromkeys(pool.shares.versions.values()) for m, pool in self._pools.items()}
        return {m: named for m, each in found.items() if (named := [v for v in each if v])}

    def has_idle(self, model: str) -> bool:
        return bool(self._pool(model).idle_workers)

    def vacancy(self, model: str, now_s: float) -> Vacancy | None:
        """The idle workers that background jobs may have now.

        They are given out at a pace. Jobs that start together also end together, and an
        interactive job would then wait half a job time where a fraction of that would do.
        """
        pool = self._pool(model)
        per_s = BACKGROUND_PACE * pool.workers / max(pool.costs.job_s, 1e-3)
        size = max(2, per_s * BACKGROUND_BURST_S)
        idle = len(pool.idle) + pool.shares.vacant
        if not pool.shares.has_good:  # they can wait for a version that is not withdrawn
            idle = 0
        workers = 0 if self.drained else pool.vacancies.take(idle, per_s, size, now_s)
        return Vacancy(model, workers) if workers else None

    def accepted(self, assign: Assign) -> None:
        self._assigning.pop(assign.offer.attempt, None)

    def declined(self, assign: Assign, now_s: float, *, gone: bool) -> list[Action]:
        """The worker had spent its claim elsewhere or, if `gone`, did not answer."""
        pool, actions = self._pool(assign.offer.model), []
        if queued := self._assigning.pop(assign.offer.attempt, None):
            pool.add(queued, first=True)
            if pool.shares.canaries and not assign.offer.failed_on:
                pool.shares.count(assign.worker, -1)
            if queued.offer.background:
                self._recalls[pool].end(assign.worker)
            elif not gone:
                self._recalls[pool].adopt()
        if gone and self._claim_ids.get(assign.worker) == assign.claim_id:
            actions += self._forget(assign.worker)
        # A late job may try other claims, but not for ever: a worker that cannot hear claims on.
        if queued and queued.until_s + (WORKER_SILENCE_S if pool.idle_workers else 0) <= now_s:
            actions += self._hurry(pool, [queued], now_s)
        actions += self._match(pool, now_s)
        return [*actions, *self._recalls[pool].hasten(now_s, self.routers)]

    def withdraw(self, attempt: Attempt) -> None:
        self._assigning.pop(attempt, None)
        for pool in self._pools.values():
            pool.remove(attempt)

    def forget_silent(self, now_s: float) -> list[Action]:
        actions: list[Action] = []
        while self._heard:
            worker, heard = next(iter(self._heard.items()))
            if now_s - heard.at_s < WORKER_SILENCE_S:
                break
            actions += self._forget(worker) + self._match(heard.pool, now_s)
        return actions

    def expire(self, now_s: float) -> list[Action]:
        """Refuses the offers that have waited their limit, and recalls workers for the others."""
        actions: list[Action] = []
        for pool in self._pools.values():
            if pool.shares.held:
                actions += self._match(pool, now_s)
            late = [queued for queued in pool.waiting.values() if queued.until_s <= now_s]
            actions += self._hurry(pool, late, now_s)
            actions += self._recalls[pool].hasten(now_s, self.routers)
        return actions

    def holds(self, attempt: Attempt) -> bool:
        return attempt in self._assigning or any(attempt in p.waiting for p in self._pools.values())

    def due_s(self, offer: Offer) -> float | None:
        """When a waiting offer expires."""
        queued = self._pool(offer.model).waiting.get(offer.attempt)
        return queued.until_s if queued else None

    def rerun_wait_s(self, model: str) -> float:
        """How long a job that lost its worker may wait for another."""
        return max(RERUN_WAIT_S, RERUN_LOAD_TIMES * self._pool(model).load_s)

    def load(self) -> list[ModelStatus]:
        return [
            ModelStatus(name, p.idle_workers, len(p.busy), len(p.waiting), p.costs.job_s, limit_s)
            for name, p in self._pools.items()
            for limit_s in [self._limit_s(p, 0.0)]
        ]

    def take_supply(self) -> dict[str, Supply]:
        """For the aggregator: each model's workers, and their work since the last call."""
        supply = {}
        for name, pool in self._pools.items():
            if pool.workers:
                job_s, limit_s = pool.costs.job_s, self._limit_s(pool, 0.0)
                supply[name] = Supply(
                    pool.workers, pool.worked_s, job_s, limit_s, pool.idle_workers
                )
            pool.worked_s = 0.0
        return supply

    def _on_busy(self, report: Report, pool: Pool, now_s: float) -> list[Action]:
        worker, recalls = report.worker, self._recalls[pool]
        job_s, before = pool.costs.estimate_s(report.shape), recalls.running.get(worker)
        actions: list[Action] = [*recalls.hear(report, job_s, now_s)]
        is_recalled = (stopping := recalls.stopping.get(worker)) and stopping.is_mine
        pool.busy.put(worker, now_s if is_recalled else now_s - report.busy_s + job_s)
        if report.background and report.resumable and not (before and before.is_resumable):
            actions += recalls.hasten(now_s, self.routers)
        return actions

    def _hurry(self, pool: Pool, late: list[Queued], now_s: float) -> list[Action]:
        """No job is refused while a canary is idle, nor an interactive one for background jobs."""
        actions: list[Action] = []
        for queued in late:
            if pool.shares.held and not queued.offer.needs_other and not _is_overdue(queued, now_s):
                pool.remove(queued.offer.attempt)
                pool.shares.release(pool.idle)
                actions.append(self._assign(queued, pool, now_s))
                continue
            is_interactive, recalls = not queued.offer.background, self._recalls[pool]
            recalled = recalls.insist(queued, now_s, self.routers) if is_interactive else None
            actions += self._evict(pool, [queued]) if recalled is None else recalled
        return actions

    def _admit(self, queued: Queued, pool: Pool, now_s: float) -> Refuse | None:
        """Decides whether a job may wait, when no worker is idle."""
        if not (workers := len(pool.busy)):
            return self._refuse(queued, pool)
        offer, limit_s = queued.offer, queued.limit_s
        is_cut = _is_sustained(queued, pool) and offer.priority != "high"
        # A job that waits and is then refused fares worst, so allow for the error of the estimates.
        doubt_s = min(DOUBT_ERRORS * pool.costs.error_s / math.sqrt(workers), MOST_DOUBT * limit_s)
        margin_s = (
            limit_s - _cut_s(pool, limit_s) if is_cut else SPILL_MARGIN * limit_s * offer.can_spill
        )
        by_s = queued.until_s - max(margin_s, doubt_s if limit_s > PROMPT_S else 0)
        has_room = by_s > now_s and len(pool.waiting) < MAX_WAITING
        if has_room and pool.latest_start_s(now_s, self.routers) <= by_s:
            return self._spill_for_quality(queued, pool, now_s)
        late_s = pool.start_s(queued.lane, now_s, self.routers) - by_s
        if has_room and late_s <= 0:
            return self._spill_for_quality(queued, pool, now_s)
        patience_s = 0 if is_cut else BACKOFF_SHARE * min(limit_s, PROMPT_S)
        return self._refuse(queued, pool, max(late_s, 0), patience_s)

    def _spill_for_quality(self, queued: Queued, pool: Pool, now_s: float) -> Refuse | None:
        """Full quality in another region is better than the quick tier here."""
        has_choice = queued.offer.can_spill and queued.offer.fleet_has_room
        if not (has_choice and queued.cost_s < queued.full_s and self._is_behind(pool, now_s)):
            return None
        refuse = self._refuse(queued, pool)
        refuse.refusal.has_quick_room = True
        return refuse

    def _match(self, pool: Pool, now_s: float) -> list[Action]:
        """Afterwards no job waits while a worker is idle, unless that is a canary."""
        assignments: list[Action] = []
        while pool.shares.held and (queued := self._next_beside_canary(pool, now_s)):
            pool.remove(queued.offer.attempt)
            assignments.append(self._assign(queued, pool, now_s))
        while pool.idle and pool.waiting:
            assignments.append(self._assign(pool.take_next(), pool, now_s))
        return assignments

    def _next_beside_canary(self, pool: Pool, now_s: float) -> Queued | None:
        for queued in islice(pool.in_turn(), MOST_PASSED_OVER):
            self._release_for(queued, pool, now_s)
            if pool.idle:
                return queued
        return None

    def _release_for(self, queued: Queued, pool: Pool, now_s: float) -> None:
        if pool.shares.prefers_canary(queued.offer, bool(pool.idle), queued.waited_share(now_s)):
            pool.shares.release(pool.idle)

    def _offer_background(
        self, offer: Offer, pool: Pool, cost_s: float, now_s: float
    ) -> list[Action]:
        """It waits only for the old version, as the ledger would offer it to the canary again."""
        may_wait = bool(pool.shares.canaries) and pool.shares.is_for_old(offer)
        limit_s = max(WAIT_JOB_TIMES * pool.costs.running_s, RERUN_WAIT_S) if may_wait else 0.0
        since_s = now_s + offer.waited_s
        queued = Queued(offer, LANES["low"], cost_s, limit_s, now_s + limit_s, since_s)
        if pool.shares.held:
            self._release_for(queued, pool, now_s)
        if pool.idle:
            return [self._assign(queued, pool, now_s)]
        if not may_wait:
            return [self._refuse(queued, pool)]
        pool.add(queued)
        return []

    def _regroup(self, pool: Pool) -> list[Action]:
        """Jobs that are left with no worker move on, if they have anywhere to go."""
        shares = pool.shares
        shares.regroup(pool.idle)
        for worker in shares.benched:
            self._set_aside(worker, pool)
        stranded = [
            queued
            for queued in pool.waiting.values()
            if queued.offer.needs_other and not shares.has_other_than(queued.offer.failed_on)
        ]
        refusals = [_no_worker(q.offer) for q in stranded if pool.remove(q.offer.attempt)]
        if len(shares.versions) > len(shares.benched):
            return [*refusals]
        return [*refusals, *self._evict(pool, [q for q in pool.in_turn() if q.offer.can_spill])]

    def _set_aside(self, worker: str, pool: Pool) -> None:
        pool.busy.remove(worker)
        pool.quick_workers.discard(worker)
        self._recalls[pool].end(worker)

    def _assign(self, queued: Queued, pool: Pool, now_s: float) -> Assign:
        (worker, claim_id), offer = pool.idle.popitem(last=False), queued.offer
        if pool.shares.canaries and not offer.failed_on:
            pool.shares.count(worker)
        job_s = pool.costs.estimate_s(offer.shape)
        pool.busy.put(worker, now_s + _left_s(offer, job_s))
        quick = worker in pool.quick_workers and self._runs_quick(offer, pool, now_s)
        if quick:
            job_s = pool.costs.estimate_s(as_quick(offer.shape))
            pool.busy.put(worker, now_s + _left_s(offer, job_s))
        if offer.background:
            self._recalls[pool].begin(worker, job_s, now_s)
        self._assigning[offer.attempt] = queued
        return Assign(offer, worker, claim_id, quick, job_s)

    def _runs_quick(self, offer: Offer, pool: Pool, now_s: float) -> bool:
        """The tier is chosen as a job starts, when the most is known of the jobs behind it.

        Those were let in on the quick tier's cost, so none of them may be late for its sake.
        """
        if offer.quality != "any" or offer.background:
            return offer.quality == "quick"
        if self._is_behind(pool, now_s):
            return True
        return not pool.idle and bool(pool.crowded_out(RERUN_LANE, now_s, self.routers))

    def _is_behind(self, pool: Pool, now_s: float) -> bool:
        """Whether, at full quality, a new job would wait long or be refused."""
        job_s, limit_s = pool.costs.job_s, self._limit_s(pool, 0.0)
        free = pool.idle_workers + len(self._recalls[pool].stopping)
        if self.routers * pool.waiting_full_s - free * job_s > LONG_SHARE * limit_s * pool.workers:
            return True
        if now_s > pool.refused_s + REFUSING_JOB_TIMES * job_s:
            return False
        # A short wait refuses jobs before any backlog can show.
        limit_s = _cut_s(pool, limit_s) if pool.pressure.is_overloaded else limit_s
        in_reach = pool.idle_workers + bisect(pool.busy.free_s, now_s + limit_s)
        return 2 * (in_reach - self.routers * len(pool.waiting)) < pool.workers

    def _evict(self, pool: Pool, jobs: list[Queued]) -> list[Action]:
        return [self._refuse(queued, pool) for queued in jobs if pool.remove(queued.offer.attempt)]

    def _refuse(
        self, queued: Queued, pool: Pool, late_s: float = 0, patience_s: float = 0
    ) -> Refuse:
        model = queued.offer.model
        if not pool.busy:
            return _no_worker(queued.offer)
        limit_s = queued.limit_s
        sustained = _is_sustained(queued, pool) and limit_s > 0
        cause = "more jobs arrive than they can do"
        cause = cause if sustained else f"a job may wait only {limit_s:.3g} s"
        message = f"Every worker of the model {model!r} is busy, and {cause}."
        between_finishes_s = pool.costs.job_s / len(pool.busy)
        problem = Problem("overloaded", message, round(max(late_s, between_finishes_s, 0.001), 3))
        return Refuse(queued.offer, Refusal(problem, late_s, patience_s, sustained))

    def _limit_s(self, pool: Pool, cost_s: float) -> float:
        if self._max_wait_s is None:
            return WAIT_JOB_TIMES * max(pool.costs.running_s, cost_s)
        return self._max_wait_s

    def _pool(self, model: str) -> Pool:
        if (pool := self._pools.get(model)) is None:
            pool = self._pools[model] = Pool(self._overload)
            self._recalls[pool] = Recalls(pool)
            pool.shares.rollout = self._rollouts.get(model)
        return pool

    def _forget(self, worker: str) -> list[Action]:
        if worker not in self._heard:
            return []
        pool = self._heard.pop(worker).pool
        self._claim_ids.pop(worker, None)
        pool.shares.place_of(worker, pool.idle).pop(worker, None)
        del pool.shares.versions[worker]
        self._set_aside(worker, pool)
        return self._regroup(pool)


def _no_worker(offer: Offer) -> Refuse:
    message = (
        f"No worker is ready for the model {offer.model!r}. Wait for one to warm up, or start "
        "one with `mutoscope run worker`."
    )
    return Refuse(offer, Refusal(Problem("overloaded", message, NO_WORKER_RETRY_S), no_worker=True))


def _cut_s(pool: Pool, limit_s: float) -> float:
    enough_s = CUT_JOBS * pool.costs.job_s / max(pool.workers, 1)
    return min(max(enough_s, LEAST_CUT_SHARE * limit_s), MOST_CUT_SHARE * limit_s)


def _is_overdue(queued: Queued, now_s: float) -> bool:
    return queued.until_s + WORKER_SILENCE_S <= now_s


def _left_s(offer: Offer, job_s: float) -> float:
    return max(job_s - offer.done_s, LEAST_LEFT * job_s) if offer.done_s else job_s


def _is_sustained(queued: Queued, pool: Pool) -> bool:
    """While the fleet has room, one region's overload lasts only until the table moves it."""
    return pool.pressure.is_overloaded and not queued.offer.fleet_has_room
