"""Writes new segments from the log and from older segments."""
