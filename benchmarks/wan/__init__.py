"""Wan from photo to mp4: our own path against stock diffusers."""
