"""A running job's line to the outside: progress and checkpoints out, cancellation in."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError

PROGRESS_EVERY_S = 0.1
SAME_STEP_S = 0.5  # a checkpoint this soon after a progress is taken to belong to it
MAX_MESSAGE_CHARACTERS = 1000


class Reporter:
    """Set `cancelled` to stop the model at once, or `yielding` to stop it with its step saved.

    Where ranks share a job, `agree` gives them all the first one's answer on whether to stop.
    """

    def __init__(
        self,
        on_progress: Callable[[str, float], None] | None = None,
        on_checkpoint: Callable[[bytes], None] | None = None,
    ) -> None:
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self.cancelled, self.yielding = threading.Event(), threading.Event()
        self.agree: Callable[[bool], bool] | None = None
        self.heard_s = time.monotonic()
        self._on_progress, self._on_checkpoint = on_progress, on_checkpoint
        self._saves_after_progress = False
        self._stage = "running"
        self._quiet_until_s = 0.0

    @contextmanager
    def stage(self, name: str, done: float = 0) -> Iterator[None]:
        """Gives a part of the job a span, a progress bar and the timing `NAME_s`.

        The bar starts at `done`, for a part that is resumed.
        """
        name, start_s = sendable(name), time.perf_counter()
        self._stage, self._quiet_until_s = name, 0.0
        with tracer.start_as_current_span(name):
            self.progress(done)
            yield
        self.timings[f"{name}_s"] = self.timings.get(f"{name}_s", 0) + time.perf_counter() - start_s

    def progress(self, fraction: float) -> None:
        """Says how much of the stage is done. Raises if the job was cancelled, so call it often."""
        self.heard_s = now_s = time.monotonic()
        # A model that saves just after it reports is stopped there, so that no step is lost.
        can_stop, self._saves_after_progress = not self._saves_after_progress, False
        must_stop = self.cancelled.is_set() or (can_stop and self.yielding.is_set())
        if self.agree(must_stop) if self.agree else must_stop:
            raise JobError.cancelled()
        if self._on_progress and now_s >= self._quiet_until_s:
            self._quiet_until_s = now_s + PROGRESS_EVERY_S
            self._on_progress(self._stage, min(max(float(fraction), 0.0), 1.0))

    def checkpoint(self, state: bytes) -> None:
        """Saves what a later attempt will find in `task.checkpoint`. It never waits for that.

        Like `progress`, it raises if the job must stop.
        """
        if not isinstance(state, bytes | bytearray | memoryview):
            raise TypeError(f"a checkpoint must be bytes, and not {type(state).__name__}")
        if self._on_checkpoint:
            self._on_checkpoint(bytes(state))
        now_s = time.monotonic()
        step_s, self.heard_s = now_s - self.heard_s, now_s
        if self.agree is None:  # only one rank may be here, so the others could not be told
            self._saves_after_progress = step_s < SAME_STEP_S
            if self.cancelled.is_set() or self.yielding.is_set():
                raise JobError.cancelled()

    def warn(self, message: str) -> None:
        self.warnings.append(sendable(message))


def sendable(text: object) -> str:
    """A model's own words must not be what breaks the reply."""
    return str(text)[:MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
