"""A running job's line to the outside: stages, progress and warnings out, cancellation in."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError

PROGRESS_EVERY_S = 0.1
MAX_MESSAGE_CHARACTERS = 1000


class Reporter:
    def __init__(self, on_progress: Callable[[str, float], None] | None = None) -> None:
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self.cancelled = threading.Event()
        self.is_cancelled: Callable[[], bool] = self.cancelled.is_set
        self.heard_s = time.monotonic()
        self.longest_step_s = 0.0
        self._on_progress = on_progress
        self._stage = "running"
        self._quiet_until_s = 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Gives a part of the job a span, a progress bar and the timing `NAME_s`."""
        name, start_s = sendable(name), time.perf_counter()
        self._stage, self._quiet_until_s = name, 0.0
        with tracer.start_as_current_span(name):
            self.progress(0)
            yield
        self.timings[f"{name}_s"] = self.timings.get(f"{name}_s", 0) + time.perf_counter() - start_s

    def progress(self, fraction: float) -> None:
        """Says how much of the stage is done. Raises if the job was cancelled, so call it often."""
        now_s = time.monotonic()
        self.longest_step_s, self.heard_s = max(self.longest_step_s, now_s - self.heard_s), now_s
        if self.is_cancelled():
            raise JobError.cancelled()
        if self._on_progress and now_s >= self._quiet_until_s:
            self._quiet_until_s = now_s + PROGRESS_EVERY_S
            self._on_progress(self._stage, min(max(float(fraction), 0.0), 1.0))

    def warn(self, message: str) -> None:
        self.warnings.append(sendable(message))


def sendable(text: object) -> str:
    """A model's own words must not be what breaks the reply."""
    return str(text)[:MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
