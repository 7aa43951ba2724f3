"""Diffusion techniques that work on any denoiser. Nothing here knows about motion."""
