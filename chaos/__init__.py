"""Faults and bad input on a live stack. docs/reliability.md has the promises that they try."""
