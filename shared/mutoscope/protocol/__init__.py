"""The messages on the bus, their subjects and their limits."""
