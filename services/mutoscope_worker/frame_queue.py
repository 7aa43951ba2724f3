"""Carries one video's frames from the model's thread to the encoder's."""

from collections.abc import Iterable, Iterator
from queue import SimpleQueue

from av import VideoFrame

from mutoscope.errors import JobError


class FrameQueue:
    """The model never waits for the encoder, so the bound is the clip itself."""

    def __init__(self) -> None:
        self._frames: SimpleQueue[VideoFrame | None] = SimpleQueue()
        self._is_abandoned = False

    def fill(self, frames: Iterable[VideoFrame]) -> None:
        for frame in frames:
            self._frames.put(frame)
        self._frames.put(None)

    def abandon(self) -> None:
        self._is_abandoned = True
        self._frames.put(None)

    def __iter__(self) -> Iterator[VideoFrame]:
        while (frame := self._frames.get()) is not None and not self._is_abandoned:
            yield frame
        if self._is_abandoned:
            raise JobError.cancelled()
