"""Immutable segments: RocksDB SST files of packed chunks, and the directory that leads to them."""
