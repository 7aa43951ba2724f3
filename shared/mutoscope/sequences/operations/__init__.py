"""What the `events` commands do to a whole table, whether it is in a folder or served."""
