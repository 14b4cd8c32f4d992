"""Model families, and everything that runs in the worker."""
