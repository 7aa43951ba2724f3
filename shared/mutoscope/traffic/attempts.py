"""A gateway's view of one job: which attempt is current, who may run it, and when to give up."""

from mutoscope.errors import JobError
from mutoscope.protocol.internal import Attempt, Offer, Shape
from mutoscope.protocol.public import Priority
from mutoscope.traffic.steering import Step

MAX_RUNS = 3  # so that one poisonous job cannot take down the fleet


class Attempts:
    def __init__(
        self,
        first: Attempt,
        model: str,
        now_s: float,
        priority: Priority = "normal",
        shape: Shape | None = None,
        background: bool = False,
        runs: int = 0,
    ) -> None:
        self.current = first
        self.model = model
        self.router: str | None = None
        self.worker: str | None = None
        self._priority, self._shape, self._background = priority, shape, background
        self._waiting_since_s = now_s
        self._has_run = False
        self._runs = runs

    @property
    def holder(self) -> str | None:
        """The process that answers for the current attempt."""
        return self.worker or self.router

    def next_offer(self, step: Step, now_s: float) -> Offer:
        """Begins an attempt, and voids the one before. Raises JobError if it has run enough."""
        if self._runs >= MAX_RUNS:
            raise JobError(
                "failed", f"{MAX_RUNS} workers in turn died or froze while running this job."
            )
        if self.worker is not None:
            self._waiting_since_s = now_s
        elif step.repeat:
            self._waiting_since_s += step.delay_s  # or backing off could never gain a place
        self.current = Attempt(self.current.gateway, self.current.job, self.current.number + 1)
        self.router = self.worker = None
        return Offer(
            self.current,
            self.model,
            max(now_s - self._waiting_since_s, 0.0),
            self._has_run,
            self._priority,
            self._shape,
            step.can_spill,
            step.repeat,
            step.fleet_has_room,
            self._background,
        )

    def excuse(self, lost_s: float) -> None:
        """Time that a fault took must not leave the job too late for a place elsewhere."""
        self._waiting_since_s += lost_s

    def grant(self, attempt: Attempt, worker: str) -> bool:
        """Only the current attempt may start, and only once."""
        if attempt != self.current or self.worker is not None:
            return False
        self.worker, self._has_run = worker, True
        self._runs += 1
        return True

    def hand_back(self) -> None:
        """A worker that had to stop says nothing against the job."""
        self._runs -= self.worker is not None

    def may_end(self, attempt: Attempt, sender: str) -> bool:
        """Once a worker has started, a router's refusal no longer counts."""
        return attempt == self.current and self.worker in (None, sender)
