"""Image-to-video pipelines from diffusers, served as they are."""
