"""Reads a table from its folder: one plan, one multi-get and one kernel for a batch of scans."""
