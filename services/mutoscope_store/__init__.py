"""The sequence store as a service: it answers reads, and keeps its folder up with the streams."""

from mutoscope_store.store import StoreService

serve = StoreService.run
