"""When to send again: backoff with jitter, a budget for retries, and a client's timer."""

from random import Random

from mutoscope.errors import JobError
from mutoscope.traffic.liveness import OUTAGE_S

SILENCE_S = 3.0  # a gateway sends progress every second
PATIENCE_S = 30.0
RETRY_S = 0.25
LATE_REPLY_S = 1.0
RESERVE_JOBS = 200  # how many quiet jobs' earnings a burst may spend


class RetryBudget:
    """Each new job earns `share` of a retry, so retries add at most that share to any load."""

    def __init__(self, share: float, reserve: float = 0.0) -> None:
        self._share = share
        self._retries = reserve

    def earn(self) -> None:
        self._retries = min(self._retries + self._share, RESERVE_JOBS * self._share)

    def spend(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True


def backoff_s(first_s: float, retries_so_far: int, at_least_s: float, rng: Random) -> float:
    return max(first_s * 2**retries_so_far, at_least_s) * rng.uniform(1, 1.5)


class ResendTimer:
    """Tells a client when to send its request again, and when to give up."""

    def __init__(self, timeout_s: float, now_s: float) -> None:
        self._timeout_s, self._deadline_s = timeout_s, now_s + timeout_s
        self._heard_s = self._send_at_s = now_s
        self._sent, self._patience_s = 0, PATIENCE_S

    def check(self, now_s: float) -> None:
        """Raises JobError once no reply is to be expected."""
        if now_s >= self._deadline_s + LATE_REPLY_S:
            raise JobError.timed_out(self._timeout_s)
        if now_s - self._heard_s > self._patience_s:
            raise JobError("failed", f"No gateway has answered for {self._patience_s:.0f} s.", 1.0)

    def send(self, now_s: float) -> float | None:
        """The `timeout_s` to send the request with, if it is due."""
        if now_s < self._send_at_s or (self._sent and now_s >= self._deadline_s):
            return None
        self._send_at_s, self._sent = now_s + SILENCE_S, self._sent + 1
        return self._timeout_s if self._sent == 1 else self._deadline_s - now_s

    def on_progress(self, now_s: float, remaining_s: float | None = None) -> None:
        """A job that has been taken on outlives an outage, so its caller waits one out too."""
        self._patience_s = max(OUTAGE_S, remaining_s or 0.0)
        self._heard_s, self._send_at_s = now_s, now_s + SILENCE_S

    def outwaits_absence(self, now_s: float) -> bool:
        """No gateway listens. That is final only if none can have taken the job on."""
        self._send_at_s = now_s + RETRY_S
        return self._sent > 1
