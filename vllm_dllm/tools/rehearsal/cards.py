"""The GPUs that a rehearsal can pretend to have."""

from typing import NamedTuple

MIB, GIB = 1 << 20, 1 << 30
OUTSIDE_TORCH = 768 * MIB
"""An allowance for what the driver keeps: the context, the libraries' code and the graphs."""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    processors: int


SMALL = Card("NVIDIA GeForce RTX 4090", (8, 9), 24 * GIB, 128)
LARGE = Card("NVIDIA H100 80GB HBM3", (9, 0), 80 * GIB, 132)
LARGEST = Card("NVIDIA H200", (9, 0), 140 * GIB, 132)
CARDS = {"SDAR-8B": SMALL, "LLaDA-8B": SMALL, "LLaDA2.0-mini": LARGE, "DiffusionGemma-26B": LARGEST}
"""For each model, the smallest card that suits it."""
