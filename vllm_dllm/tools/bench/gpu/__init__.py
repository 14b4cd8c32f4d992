"""The `gpu` suite: a pass on published shapes, beside vLLM's own ways to run the same shape."""
