"""What stores and senders decide about a table's stream. Nothing here does I/O or reads a clock."""
