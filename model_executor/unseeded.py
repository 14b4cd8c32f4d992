"""Find random numbers that do not come from a request's seed, with which no answer would repeat."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class UnseededDraw(ValueError):
    def __init__(self, source: str) -> None:
        super().__init__(
            f"It draws with {source}, so one seed would give different answers. "
            "Draw with block.uniform() instead."
        )


class _RefuseDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        # Attention has the tag for its dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise UnseededDraw(f"torch's {name}")
        return func(*args, **(kwargs or {}))


def refuse_unseeded_draws(program: Callable[[], object]) -> None:
    """Runs `program` once."""
    before = _states()
    with _RefuseDraws():
        program()
    for source, state in _states().items():
        if state != before[source]:
            raise UnseededDraw(source)


def _states() -> dict[str, Any]:
    return {
        "Python's random": random.getstate(),
        "numpy.random": pickle.dumps(np.random.get_state()),
    }
