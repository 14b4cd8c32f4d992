"""What `scripts/port` runs: the comparison of two releases of vLLM, as far as we rely on them."""
