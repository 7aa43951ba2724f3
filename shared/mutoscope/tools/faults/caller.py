"""A simulated caller, which resends as our client does."""

from typing import Any

from mutoscope.errors import JobError
from mutoscope.protocol.public import Ending, Problem
from mutoscope.tools.faults.gateway import Request
from mutoscope.tools.faults.ledger import Row
from mutoscope.tools.faults.region import Service
from mutoscope.tools.faults.scenario import Call
from mutoscope.tools.faults.world import NOBODY, spawn
from mutoscope.traffic.retries import RETRY_S, ResendTimer


class Caller(Service):
    """It is never made to crash, as nobody would then miss an outcome."""

    def start(self) -> None:
        self.open_calls = 0

    def send(self, call: Call) -> None:
        spawn(self._send(call))

    async def _send(self, call: Call) -> None:
        self.open_calls += 1
        for _ in range(1 if call.background else call.times):
            self.checkers.caller_sends(call)
            try:
                ending = await (self._submit(call) if call.background else self._exchange(call))
            except JobError as error:
                ending = Problem.of(error)
            self.checkers.caller_gets(call, ending)
        self.open_calls -= 1

    async def _submit(self, call: Call) -> Ending:
        """The ledger itself closes a job that is still open at its deadline."""
        self.ledger.append(row := Row(call, self.world.now_s))
        self.after(call.timeout_s, row.ending.set, Problem.of(JobError.timed_out(call.timeout_s)))
        ending: Ending = await row.ending
        self.ledger.remove(row)
        return ending

    async def _exchange(self, call: Call) -> Ending:
        timer, inbox = ResendTimer(call.timeout_s, self.now_s), str(next(self.world.numbers))
        replies: list[Ending] = []

        def on_reply(reply: Any) -> None:
            if reply is not NOBODY:
                replies.append(reply)
            elif not timer.outwaits_absence(self.now_s):
                replies.append(Problem("overloaded", "No gateway answers.", 1.0))

        self.serve("progress", inbox, lambda _: timer.on_progress(self.now_s))
        while not replies:
            timer.check(self.now_s)
            if timeout_s := timer.send(self.now_s):
                self.request("animate", self.region, Request(call, timeout_s, inbox), on_reply)
            await self.sleep(RETRY_S)
        return replies[0]
