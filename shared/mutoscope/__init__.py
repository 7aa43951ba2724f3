"""Mutoscope turns a photo and a prompt into a short video, on a fleet of GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from mutoscope.errors import JobError, MutoscopeError

__all__ = [
    "Animation",
    "BlockingClient",
    "Client",
    "JobError",
    "MutoscopeError",
    "connect",
    "connect_blocking",
]

if TYPE_CHECKING:
    from mutoscope.client import Animation, BlockingClient, Client, connect, connect_blocking
else:
    # Every module's import runs this file, and the client brings in nats-py and aiohttp.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("mutoscope.client"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
