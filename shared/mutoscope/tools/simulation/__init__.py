"""Workloads, and a sound fleet that serves them under a seeded clock, for `simulate` and `plan`."""
