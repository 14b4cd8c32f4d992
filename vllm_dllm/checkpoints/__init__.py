"""The toy checkpoints that ship with the package."""

from pathlib import Path

# One of each attention pattern, trained on the same tasks. The demo and benchmarks use these.
NAMES = ("tiny-llada", "tiny-sdar")
ALL_NAMES = (*NAMES, "tiny-sudoku")
TOY_ARGUMENTS = {"dtype": "float32", "kv_cache_memory_bytes": 256 << 20}


def checkpoint_path(name: str) -> Path:
    if name not in ALL_NAMES:
        raise ValueError(f"Unknown checkpoint {name!r}. Valid names: {', '.join(ALL_NAMES)}.")
    return Path(__file__).parent / name
