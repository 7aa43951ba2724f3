"""A gateway's view of one job: which attempt is current, who may run it, and when to give up."""

from mutoscope.errors import JobError
from mutoscope.protocol.internal import Attempt, Offer

MAX_RUNS = 3  # so that one poisonous job cannot take down the fleet


class Attempts:
    def __init__(self, gateway: str, job: str, model: str, now_s: float) -> None:
        self.current = Attempt(gateway, job, 0)
        self.router: str | None = None
        self.worker: str | None = None
        self._model = model
        self._waiting_since_s = now_s
        self._runs = 0

    @property
    def holder(self) -> str | None:
        """The process that answers for the current attempt."""
        return self.worker or self.router

    def next_offer(self, now_s: float) -> Offer:
        """Begins an attempt, and voids the one before. Raises JobError if it has run enough."""
        if self._runs >= MAX_RUNS:
            raise JobError(
                "failed", f"{MAX_RUNS} workers in turn died or froze while running this job."
            )
        if self.worker is not None:
            self._waiting_since_s = now_s
        self.current = Attempt(self.current.gateway, self.current.job, self.current.number + 1)
        self.router = self.worker = None
        return Offer(
            self.current,
            self._model,
            waited_s=now_s - self._waiting_since_s,
            rerun=self._runs > 0,
        )

    def grant(self, attempt: Attempt, worker: str) -> bool:
        """Only the current attempt may start, and only once."""
        if attempt != self.current or self.worker is not None:
            return False
        self.worker = worker
        self._runs += 1
        return True

    def may_end(self, attempt: Attempt, sender: str) -> bool:
        """Once a worker has started, a router's refusal no longer counts."""
        return attempt == self.current and self.worker in (None, sender)
