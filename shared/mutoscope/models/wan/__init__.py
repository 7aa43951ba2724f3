"""Wan's image-to-video path, on the weights of a pipeline that diffusers has loaded."""
