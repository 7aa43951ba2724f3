"""The stores' Replica under a seeded clock, with a bus and disks that can lose their ends."""
