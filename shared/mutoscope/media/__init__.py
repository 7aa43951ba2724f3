"""Reads a picture, renders frames, writes a video."""
