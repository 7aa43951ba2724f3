"""Counts each ledger's background jobs once, in the regions whose workers should do them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from mutoscope.protocol.internal import Backlog, Load

MEMORY_S = 60.0  # so that a gateway's restart does not scale the workers of its jobs down


class _Gateway(NamedTuple):
    heard_s: float
    region: str
    backlog: Backlog


class Unfinished(NamedTuple):
    """One model's jobs: those that are tied to a region, and those that any of several may do."""

    tied: Counter[str]
    free: Counter[tuple[str, ...]]


def jobs_per_worker(job_s: float, clear_s: float) -> int:
    """A job that takes longer than `clear_s` has a worker to itself."""
    return max(int(clear_s / max(job_s, 1e-3)), 1)


def share_out(
    jobs: Unfinished, per_worker: int, choose: Callable[[tuple[str, ...]], list[str]]
) -> Counter[str]:
    """The jobs that count in each region. `choose` gives the best of some regions, in order.

    Free jobs first fill the workers that are wanted anyway, and then take whole workers in turn.
    """
    shares = Counter(jobs.tied)
    for regions, left in sorted(jobs.free.items()):
        chosen = choose(regions)
        for region in chosen:
            shares[region] += (taken := min(left, -shares[region] % per_worker))
            left -= taken
        each, odd = divmod(math.ceil(left / per_worker), len(chosen))
        for place, region in enumerate(chosen):
            shares[region] += (taken := min(left, (each + (place < odd)) * per_worker))
            left -= taken
    return shares


class Backlogs:
    """Every gateway reports its whole ledger, and the latest reading of each ledger counts."""

    def __init__(self) -> None:
        self._gateways: dict[str, _Gateway] = {}

    def hear(self, load: Load, now_s: float) -> None:
        if load.backlog:
            self._gateways[load.process] = _Gateway(now_s, load.region, load.backlog)

    def unfinished(self, live_since_s: float) -> dict[str, Unfinished]:
        """A job is tied to the region that it runs in, or is pinned to."""
        self._gateways = {
            name: each
            for name, each in self._gateways.items()
            if each.heard_s >= live_since_s - MEMORY_S
        }
        ledgers = defaultdict(list)
        for gateway in self._gateways.values():
            ledgers[gateway.backlog.ledger].append(gateway)
        found: dict[str, Unfinished] = {}
        for gateways in ledgers.values():
            gateways = [each for each in gateways if each.heard_s >= live_since_s] or gateways
            latest = max(gateways, key=lambda each: each.heard_s - each.backlog.age_s)
            for group in latest.backlog.groups:
                runner = self._gateways.get(group.leased_by or "")
                region = runner.region if runner else group.pinned_to
                able = [each for each in gateways if region in (None, each.region)] or gateways
                # Any gateway may take a job that names no model, each for its own default.
                takers = [runner] if runner else able
                defaults = filter(None, (each.backlog.default for each in takers))
                if not (model := group.model or min(defaults, default=None)):
                    continue
                tied, free = found.setdefault(model, Unfinished(Counter(), Counter()))
                if region:
                    tied[region] += group.jobs
                else:
                    able = [each for each in able if group.model or each.backlog.default == model]
                    free[tuple(sorted({each.region for each in able}))] += group.jobs
        return found
