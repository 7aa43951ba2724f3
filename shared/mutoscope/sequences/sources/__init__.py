"""Reads event and row files as people have them."""
