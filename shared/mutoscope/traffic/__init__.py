"""Decisions about traffic. They are handed the time and do no I/O, so they can be simulated.

a client's       resending
a gateway's      custody, with its attempts and steering; repeats; transfers
a router's       matchmaker, with its pool, costs and pressure
a worker's       claims
an aggregator's  survey, with its balance
shared           backoff, bucket, config, liveness, rates
"""
