"""Our model type for lm-evaluation-harness."""
