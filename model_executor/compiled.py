"""The host's loops over requests and rows, as machine code.

The device waits for them in every pass. NumPy would need hundreds of calls for the same work, and
Numba, which vLLM brings, lets each rule be written for one request at a time.
"""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import fields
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
    Path(geometry.__file__),
    *sorted(Path(attention.__file__).parent.glob("attention*.py")),
    *sorted(Path(__file__).parent.glob("attention/*.py")),
    *sorted(Path(__file__).parent.glob("step/*.py")),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def compiled(function: F) -> F:
    # Numba's cache notices edits to a function's own file only, so its name covers the others.
    function.__qualname__ += f"_{_DIGEST}"
    return numba.njit(function, cache=True, boundscheck=True)


def record_type(of: Any, *more: str) -> np.dtype:
    """A record of integers, with the fields of the dataclass `of` and then `more`."""
    names = [*(field.name for field in fields(of)), *more]
    return np.dtype([(name, np.int64) for name in names])
