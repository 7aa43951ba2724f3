"""Parses a prompt into the motions that it asks for, and warns of the rest. Start at `parser`."""
