"""A stand-in for load tests: it holds its slot for a while, and returns a tiny clip."""

import time
from typing import Annotated

from msgspec import Meta

from mutoscope.models.interface import Clip, Model, Params, Task
from mutoscope.models.reporter import PROGRESS_EVERY_S, Reporter
from mutoscope.protocol.limits import MAX_TIMEOUT_S


class SleepParams(Params):
    seconds: Annotated[float, Meta(ge=0, le=MAX_TIMEOUT_S)] | None = None


class SleepModel(Model):
    params = SleepParams

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.expected_s = seconds + 0.02

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        seconds = self._seconds if task.params.seconds is None else task.params.seconds
        with reporter.stage("sleep"):
            until_s = time.monotonic() + seconds
            while (left_s := until_s - time.monotonic()) > 0:
                reporter.cancelled.wait(min(left_s, PROGRESS_EVERY_S))
                reporter.progress(1 - (until_s - time.monotonic()) / seconds)
        return Clip([task.picture.resize((16, 16), reducing_gap=1)] * 2)
