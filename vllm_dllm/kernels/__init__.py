"""Tensor programs that know nothing of vLLM."""
