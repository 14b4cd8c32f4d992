"""vLLM's backbones under each family's weight names."""
