"""Image-to-video pipelines from diffusers: what each was made for, and how it is served."""
