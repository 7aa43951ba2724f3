"""Mutoscope turns a photo and a prompt into a short video, on a fleet of GPUs."""

from mutoscope.client import Animation, BlockingClient, Client, connect, connect_blocking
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
