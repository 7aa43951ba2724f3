"""Decides, from the answers to probes, when another process has let go of a job."""

import math
from enum import Enum

PROBE_EVERY_S = 0.2
SILENCE_S, SILENCE_SHARE = 5.0, 0.1
REJOIN_S = 3.0  # for every process to find a bus that has come back
OUTAGE_S = 120.0  # the default of --outage


class Probed(Enum):
    HOLDS = "holds"
    LET_GO = "let go"  # it said no
    GONE = "gone"  # nobody listens at its address
    SILENT = "silent"  # frozen, cut off, or merely slow
    NO_BUS = "no bus"  # which says nothing about the other process

    @classmethod
    def of(cls, answer: "bool | Probed") -> "Probed":
        """From a probe's yes or no, or the reason why it had neither."""
        return answer if isinstance(answer, Probed) else cls.HOLDS if answer else cls.LET_GO


class Liveness:
    """`expected_s` is the job's length: the more there is to lose, the longer a silence may be.

    A missing bus is outwaited for `outage_s`. If a successor may `adopt` the job, so is a missing
    process, and only its own no ends the job sooner.
    """

    def __init__(
        self,
        now_s: float,
        expected_s: float = 0.0,
        outage_s: float = SILENCE_S,
        *,
        adopt: bool = False,
    ) -> None:
        self._silence_s = max(SILENCE_S, SILENCE_SHARE * expected_s)
        self._outage_s, self._adopt = max(outage_s, self._silence_s), adopt
        self._heard_s, self._no_bus_s = now_s, -math.inf

    def hear(self, now_s: float) -> None:
        self._heard_s = now_s

    def is_lost(self, answer: Probed, now_s: float) -> bool:
        if answer is Probed.HOLDS:
            self.hear(now_s)
        elif answer is Probed.NO_BUS:
            self._no_bus_s = now_s
        if answer is Probed.LET_GO or now_s - self._heard_s >= self._outage_s:
            return True
        if self._adopt or now_s < self._no_bus_s + REJOIN_S:
            return False
        return (
            answer is Probed.GONE or now_s - max(self._heard_s, self._no_bus_s) >= self._silence_s
        )
