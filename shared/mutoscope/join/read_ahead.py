"""Has the disk fetch the histories of the next steps, while those of this one are joined."""

from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Executor, Future

from mutoscope.sequences.segment.page_cache import disk_reads

SPAN_BYTES = 64 * 2**20
FIRST_SPAN_STEPS = 8


class ReadAhead:
    """It works a span of steps ahead of the joins, and rests while they find all in memory.

    `advise` starts the reads for some steps and returns their size. No span reaches past its
    `window` of the shuffle, whose rows share their chunks.
    """

    def __init__(
        self,
        steps: range,
        window: Callable[[int], int],
        advise: Callable[[range], int],
        thread: Executor,
    ) -> None:
        self._steps, self._window, self._advise, self._thread = steps, window, advise, thread
        self._most_steps, self._end = FIRST_SPAN_STEPS, 0
        self._next: Future[tuple[int, bool]] | None = None
        self._reads: int | None = None

    def reach(self, joined: range) -> None:
        """Called before each join, on its thread. Returns once the disk has been asked for it."""
        first = self._steps.index(joined[0])
        has_waited = self._reads is not None and disk_reads() > self._reads
        if self._next is None and has_waited and first >= self._end:
            self._next = self._thread.submit(self._span, first)
        while self._next and self._end < first + len(joined):
            self._end, was_cold = self._next.result()
            goes_on = was_cold and self._end < len(self._steps)
            self._next = self._thread.submit(self._span, self._end) if goes_on else None
        self._reads = disk_reads()

    def _span(self, first: int) -> tuple[int, bool]:
        """Returns where it ends, and whether any of it came from the disk."""
        steps = self._steps[first : first + self._most_steps]
        steps = steps[: bisect_right(steps, self._window(steps[0]), key=self._window)]
        before, size_bytes = disk_reads(), self._advise(steps)
        fitting = max(len(steps) * SPAN_BYTES // max(size_bytes, 1), 1)
        self._most_steps = fitting if size_bytes > SPAN_BYTES else max(self._most_steps, fitting)
        return first + len(steps), disk_reads() > before
