"""Decides, from the answers to probes, when another process has let go of a job."""

from enum import Enum

PROBE_EVERY_S = 0.2
SILENCE_S = 5.0


class Probed(Enum):
    HOLDS = "holds"
    GONE = "gone"  # it said no, or nobody listens at its address
    SILENT = "silent"  # frozen, cut off, or merely slow


class Liveness:
    def __init__(self, now_s: float) -> None:
        self._heard_s = now_s

    def is_lost(self, answer: Probed, now_s: float) -> bool:
        if answer is Probed.HOLDS:
            self._heard_s = now_s
        return answer is Probed.GONE or now_s - self._heard_s >= SILENCE_S
