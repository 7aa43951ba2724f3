"""Bounds the memory that callers' uploads and unread answers take, all together."""

from typing import Generic, TypeVar

Transfer = TypeVar("Transfer")


class Transfers(Generic[Transfer]):
    """Past `most_bytes`, whichever has held the most for the longest is cut.

    To refuse the newest instead would let a few stalled callers shut out all the others. The
    largest is not counted, so that a video of any size can be read.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._total_bytes = 0
        self._held: dict[Transfer, tuple[int, float]] = {}  # bytes, and since when

    def __contains__(self, transfer: Transfer) -> bool:
        return transfer in self._held

    def begin(self, transfer: Transfer, now_s: float) -> None:
        self._held[transfer] = 0, now_s

    def grow(self, transfer: Transfer, more_bytes: int, now_s: float) -> list[Transfer]:
        """Those that must be cut, which may include this one."""
        size_bytes, since_s = self._held[transfer]
        self._held[transfer] = size_bytes + more_bytes, since_s
        self._total_bytes += more_bytes
        held, cut = self._held, []
        while (over := self._total_bytes - self._most_bytes) > 0 and over > max(held.values())[0]:
            cut.append(max(held, key=lambda each: held[each][0] * (now_s - held[each][1])))
            self.end(cut[-1])
        return cut

    def end(self, transfer: Transfer) -> None:
        self._total_bytes -= self._held.pop(transfer, (0, 0.0))[0]
