"""Decisions about traffic. They are handed the time and do no I/O, so they can be simulated."""
