"""The background jobs in a simulated PostgreSQL, which every gateway that is awake can reach."""

from dataclasses import dataclass, field

from mutoscope.ledger.background import LEASE_S
from mutoscope.protocol.internal import Checkpoint
from mutoscope.protocol.jobs import AttemptRecord
from mutoscope.tools.faults.scenario import Call
from mutoscope.tools.faults.world import Signal


@dataclass(eq=False)
class Row:
    call: Call
    created_s: float
    attempts: list[AttemptRecord] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    leased_by: str | None = None
    leased_until_s: float = 0.0
    ending: Signal = field(default_factory=Signal)

    def renew(self, gateway: str, now_s: float) -> bool:
        """False if the job is no longer this gateway's to run."""
        if self.ending.is_set or self.leased_by not in (None, gateway):
            return False
        self.leased_by, self.leased_until_s = gateway, now_s + LEASE_S
        return True

    def has_lapsed(self, now_s: float) -> bool:
        return self.leased_by is not None and self.leased_until_s < now_s
