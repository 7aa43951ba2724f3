"""Reads over the network: always over NATS, and over Arrow Flight when it can be reached."""
