"""The local launcher behind `mutoscope up`."""
