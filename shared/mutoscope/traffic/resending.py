"""A client's decisions about one request: when to send it again, and when to give up."""

from mutoscope.errors import JobError

SILENCE_S = 3.0  # a gateway sends progress every second
PATIENCE_S = 30.0
RETRY_S = 0.25
LATE_REPLY_S = 1.0


class Resending:
    def __init__(self, timeout_s: float, now_s: float) -> None:
        self._timeout_s, self._deadline_s = timeout_s, now_s + timeout_s
        self._heard_s = self._send_at_s = now_s
        self._sent = 0

    def check(self, now_s: float) -> None:
        """Raises JobError once no reply is to be expected."""
        if now_s >= self._deadline_s + LATE_REPLY_S:
            raise JobError.timed_out(self._timeout_s)
        if now_s - self._heard_s > PATIENCE_S:
            raise JobError("failed", f"No gateway has answered for {PATIENCE_S:g} s.", 1.0)

    def send(self, now_s: float) -> float | None:
        """The `timeout_s` to send the request with, if it is due."""
        if now_s < self._send_at_s or (self._sent and now_s >= self._deadline_s):
            return None
        self._send_at_s, self._sent = now_s + SILENCE_S, self._sent + 1
        return self._timeout_s if self._sent == 1 else self._deadline_s - now_s

    def on_progress(self, now_s: float) -> None:
        self._heard_s, self._send_at_s = now_s, now_s + SILENCE_S

    def outwaits_absence(self, now_s: float) -> bool:
        """No gateway listens. That is final only if none can have taken the job on."""
        self._send_at_s = now_s + RETRY_S
        return self._sent > 1
