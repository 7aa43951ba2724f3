"""The sequence store against its limit, its peers and the plain design."""
