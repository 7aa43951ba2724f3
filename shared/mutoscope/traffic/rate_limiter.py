"""A token bucket, for a key's rate limit and for the pace of background jobs."""

import math


class RateLimiter:
    """It starts full. The rate and the size come with each call, as both may change."""

    def __init__(self) -> None:
        self.allowance = math.inf
        self._filled_s = 0.0

    def take(self, wanted: int, per_s: float, size: float, now_s: float) -> int:
        self.allowance = min(self.allowance + (now_s - self._filled_s) * per_s, size)
        self._filled_s = now_s
        taken = min(wanted, int(self.allowance))
        self.allowance -= taken
        return taken
