"""Benchmarks that run as modules, with `python -m`."""
