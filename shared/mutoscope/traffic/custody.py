"""A gateway's decisions about one job, from its first offer to its ending."""

from typing import Literal, NamedTuple

from mutoscope.errors import JobError
from mutoscope.protocol.internal import JobOutput, Offer, Outcome, Receipt, Refusal, Start
from mutoscope.protocol.public import Problem
from mutoscope.traffic.attempts import Attempts
from mutoscope.traffic.steering import Itinerary, Step

OFFER_TIMEOUT_S, DROP_TIMEOUT_S = 1.0, 0.5

Setback = Literal["refused", "lost", "handed back"]


class Move(NamedTuple):
    step: Step
    offer: Offer


class Custody:
    """Make each move, and follow whoever holds the job, until a `setback` calls for the next.

    `region` is where the job is, or was last offered. `refusal` is the one that ended it.
    """

    def __init__(self, itinerary: Itinerary, attempts: Attempts) -> None:
        self.attempts = attempts
        self.region = ""
        self.setback: Setback | None = None
        self.refusal: Refusal | None = None
        self.ending: JobOutput | JobError | None = None
        self._itinerary = itinerary
        self._refused: Refusal | None = None
        self._holder_let_go = False

    @property
    def to_follow(self) -> str | None:
        return None if self.setback or self.ending else self.attempts.holder

    @property
    def to_drop(self) -> str | None:
        """Who must be told that the job has ended."""
        return None if self._holder_let_go else self.attempts.holder

    def end(self, ending: JobOutput | JobError) -> None:
        """The first ending counts."""
        self.ending = self.ending or ending

    def next_move(self, now_s: float) -> Move | None:
        """None once the job has ended."""
        if self.ending or not (step := self._next_step(now_s)):
            return None
        try:
            offer = self.attempts.next_offer(step, now_s + step.delay_s)
        except JobError as error:
            self.end(error)
            return None
        self.region, self.setback, self._refused = step.region, None, None
        return Move(step, offer)

    def on_receipt(self, receipt: Receipt) -> None:
        """A start may overtake it, and then outranks it."""
        self._itinerary.steering.reach(self.region, receipt)
        if receipt.refusal is None:
            self.attempts.router = receipt.router
        elif not self.attempts.worker:
            self._set_back("refused", receipt.refusal)

    def on_no_receipt(self, now_s: float, *, timed_out: bool) -> None:
        """The offer timed out, or else the bus said at once that no router listens."""
        if self.attempts.worker:
            return
        if timed_out:
            self._itinerary.steering.shun(self.region, now_s)
            self.attempts.excuse(OFFER_TIMEOUT_S)
        message = (
            f"No router answers in the region {self.region}. Start one with `mutoscope run router`."
        )
        self._set_back("refused", Refusal(Problem("overloaded", message, 1.0), unreachable=True))

    def on_lost(self, process: str) -> None:
        """A router lets go of every job that it assigns, so only the latest holder counts."""
        if process == self.attempts.holder:
            self._set_back("lost")

    def on_start(self, start: Start) -> bool:
        return not (self.ending or self.setback) and self.attempts.grant(
            start.attempt, start.worker
        )

    def on_outcome(self, outcome: Outcome) -> bool:
        """True if it counted."""
        if self.ending or not self.attempts.may_end(outcome.attempt, outcome.sender):
            return False
        if ending := outcome.problem.error() if outcome.problem else outcome.output:
            self._holder_let_go = True
            self.end(ending)
        elif outcome.refusal:
            self._set_back("refused", outcome.refusal)
        elif not self.setback:
            self.attempts.hand_back()
            self._set_back("handed back")
        return True

    def _set_back(self, setback: Setback, refusal: Refusal | None = None) -> None:
        if not self.setback:
            self.setback, self._refused = setback, refusal

    def _next_step(self, now_s: float) -> Step | None:
        itinerary = self._itinerary
        if not self.region:
            return itinerary.begin(now_s)
        if self._refused is None:
            return itinerary.after_loss(now_s)
        if step := itinerary.after_refusal(self.region, self._refused, now_s):
            return step
        self._holder_let_go, self.refusal = True, itinerary.refusal
        assert self.refusal
        self.end(self.refusal.problem.error())
        return None
