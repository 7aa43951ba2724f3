"""What a trial is: an async generator of promises, whose docstring names its faults."""

from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple


class Promise(NamedTuple):
    text: str
    holds: bool
    figure: str

    def __str__(self) -> str:
        return f"{'holds ' if self.holds else 'BROKEN'}  {self.text}: {self.figure}"


Promises = AsyncGenerator[Promise, None]
Trial = Callable[[], Promises]
