"""The write-ahead log of live events, and the memtable that readers make of it."""
