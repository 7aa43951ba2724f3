"""Exponential backoff with jitter, and the budget that keeps retries from cascading."""

from random import Random

RESERVE_JOBS = 200  # how many quiet jobs' earnings a burst may spend


class RetryBudget:
    """Each new job earns `share` of a retry, so retries add at most that share to any load."""

    def __init__(self, share: float, reserve: float = 0.0) -> None:
        self._share = share
        self._retries = reserve

    def earn(self) -> None:
        self._retries = min(self._retries + self._share, RESERVE_JOBS * self._share)

    def spend(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True


def backoff_s(first_s: float, retries_so_far: int, at_least_s: float, rng: Random) -> float:
    return max(first_s * 2**retries_so_far, at_least_s) * rng.uniform(1, 1.5)
