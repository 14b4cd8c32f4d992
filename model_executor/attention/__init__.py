"""The attention backend of diffusion models."""
