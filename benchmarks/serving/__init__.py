"""Serving, beside LitServe and an ideal queue."""
