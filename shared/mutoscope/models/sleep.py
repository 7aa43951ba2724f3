"""A stand-in for load tests: it holds its slot for a while, and returns a tiny clip."""

import time
from typing import Annotated

from msgspec import Meta

from mutoscope.models.interface import Clip, Model, Params, Task
from mutoscope.models.reporter import PROGRESS_EVERY_S, Reporter
from mutoscope.protocol.limits import MAX_TIMEOUT_S

STEP_S = 1.0  # between checkpoints, each of which is the time slept so far


class SleepParams(Params):
    seconds: Annotated[float, Meta(ge=0, le=MAX_TIMEOUT_S)] | None = None


class SleepModel(Model):
    params = SleepParams

    def __init__(self, seconds: float) -> None:
        self._seconds, self.version_facts = seconds, ["sleep", seconds]
        self.expected_s = seconds + 0.02

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        seconds = self._seconds if task.params.seconds is None else task.params.seconds
        saved_s = slept_s = _slept_s(task.checkpoint, seconds)
        with reporter.stage("sleep", slept_s / seconds if slept_s else 0):
            start_s = time.monotonic() - slept_s
            while slept_s < seconds:
                reporter.cancelled.wait(min(seconds - slept_s, PROGRESS_EVERY_S))
                slept_s = time.monotonic() - start_s
                is_due = slept_s // STEP_S > saved_s // STEP_S or reporter.yielding.is_set()
                if is_due and STEP_S <= slept_s < seconds:
                    reporter.checkpoint(repr(saved_s := slept_s).encode())
                reporter.progress(slept_s / seconds)
        return Clip([task.picture.resize((16, 16), reducing_gap=1)] * 2)


def _slept_s(checkpoint: bytes | None, seconds: float) -> float:
    try:
        slept_s = float(checkpoint or b"")
    except ValueError:
        return 0.0
    return slept_s if 0 <= slept_s <= seconds else 0.0
