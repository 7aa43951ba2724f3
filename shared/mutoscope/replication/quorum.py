"""When a record may be acknowledged: once a store of each shard that it concerns has synced it."""

from collections.abc import Iterable

from mutoscope.protocol.ids import user_id

SCRAMBLE, SHUFFLE, BITS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 2**64 - 1


Concerned = Iterable[int | str] | int | None
"""The shards of some users, the shard of one number, or all shards."""


class Quorum:
    def __init__(self, concerned: Concerned) -> None:
        self.shards = 0
        self._concerned = concerned
        self._lacking: set[int] = set()

    @property
    def is_met(self) -> bool:
        return bool(self.shards) and not self._lacking

    @property
    def lacking(self) -> int | None:
        """A shard that has yet to answer, once any has told how many there are."""
        return min(self._lacking, default=None)

    def hear(self, shard: int, shards: int) -> None:
        if shards != self.shards:
            self.shards, self._lacking = shards, self._needed(shards)
        self._lacking.discard(shard)

    def _needed(self, shards: int) -> set[int]:
        if self._concerned is None:
            return set(range(shards))
        if isinstance(self._concerned, int):
            return {self._concerned}
        found: set[int] = set()
        for user in self._concerned:
            found.add(shard_of(user, shards))
            if len(found) == shards:
                break
        return found


def shard_of(user: int | str, shards: int) -> int:
    """As the store's `shards_of`, for one user and without numpy, which a gateway does not load."""
    key = user_id(user) * SCRAMBLE & BITS
    return (((key ^ key >> 31) * SHUFFLE & BITS) >> 32) * shards >> 32
