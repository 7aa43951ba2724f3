"""Callers over HTTP, and the console."""
