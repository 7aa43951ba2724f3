"""A small diffusion model of motion, which moves a photo's own pixels. See docs/model-card.md."""
