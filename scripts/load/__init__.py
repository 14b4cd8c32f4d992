"""Load a server of its own, on a bundled model: `python -m scripts.load`."""
