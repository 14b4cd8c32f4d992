"""Diffusion language models and their decoders, inside vLLM."""
