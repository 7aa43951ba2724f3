"""Bulk loads: sorts event files into a segment outside the serving process, and commits it."""
