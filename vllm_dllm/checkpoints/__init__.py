"""The toy checkpoints that ship with the package."""

from pathlib import Path

NAMES = ("tiny-llada", "tiny-sdar")


def checkpoint_path(name: str) -> Path:
    if name not in NAMES:
        raise ValueError(f"Unknown checkpoint {name!r}. Valid names: {', '.join(NAMES)}.")
    return Path(__file__).parent / name
