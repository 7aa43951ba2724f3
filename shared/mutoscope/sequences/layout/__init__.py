"""How a table lies on disk. docs/store-format.md gives the whole picture."""
