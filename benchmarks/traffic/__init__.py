"""Dispatch, routing and overload: live, simulated, and across network namespaces."""
