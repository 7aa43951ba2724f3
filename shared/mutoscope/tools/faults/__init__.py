"""A simulated fleet under faults: the decisions of every service, watched by checkers."""
