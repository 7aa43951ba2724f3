"""Builds segments outside the serving process, and commits them."""
