"""The host's loops over requests and rows, as machine code.

The device waits for them in every pass. NumPy would need hundreds of calls for the same work, and
Numba, which vLLM brings, lets each rule be written for one request at a time.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import register_jitable

from vllm_dllm.kernels import attention
from vllm_dllm.scheduler import geometry

F = TypeVar("F", bound=Callable[..., Any])

for _, _function in inspect.getmembers(geometry, inspect.isfunction):
    if _function.__module__ == geometry.__name__:
        register_jitable(_function)

# The modules whose functions and constants end up inside another's machine code.
_SOURCES = [
    Path(__file__),
    *sorted(Path(geometry.__file__).parent.glob("*.py")),
    *sorted(Path(attention.__file__).parent.glob("attention*.py")),
    *sorted(Path(__file__).parent.glob("attention/*.py")),
    *sorted(Path(__file__).parent.glob("step/*.py")),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def compiled(function: F, checks_bounds: bool = True) -> F:
    """`numba.njit`, with a cache on disk."""
    # Numba's cache misses edits outside a function's own file. A digest in the name catches them.
    function.__qualname__ += f"_{_DIGEST}"
    return numba.njit(
        function, cache=True, boundscheck=checks_bounds, forceinline=not checks_bounds
    )


@partial(compiled, checks_bounds=False)  # a check for each number would prevent vectorising
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """`target[: len(source)] = source`, which Numba is slow to compile."""
    if len(source) > len(target):
        raise IndexError("The target is too short.")
    for index in range(len(source)):
        target[index] = source[index]


@partial(compiled, checks_bounds=False)
def copy_row(
    source: np.ndarray, at: tuple[int, int], target: np.ndarray, to: tuple[int, int], count: int
) -> None:
    """`target[to][:count] = source[at][:count]`, without the cost of making those slices."""
    fits = at[0] < len(source) and at[1] < source.shape[1] and count <= source.shape[2]
    if not (fits and to[0] < len(target) and to[1] < target.shape[1] and count <= target.shape[2]):
        raise IndexError("The row is out of bounds.")
    for index in range(count):
        target[to[0], to[1], index] = source[at[0], at[1], index]
