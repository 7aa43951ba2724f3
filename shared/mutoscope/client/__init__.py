"""The Python client: async, with a blocking twin."""

from mutoscope.client.animation import Animation
from mutoscope.client.asynchronous import Client, connect
from mutoscope.client.blocking import BlockingClient, connect_blocking

__all__ = ["Animation", "BlockingClient", "Client", "connect", "connect_blocking"]
