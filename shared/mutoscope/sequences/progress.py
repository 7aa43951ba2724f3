"""How a long operation reports its stage, and the fraction of it that is done."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]


def quietly(stage: str, fraction: float | None) -> None:
    """A Progress that shows nothing."""
