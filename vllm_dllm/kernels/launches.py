"""Tell the recorder of programs which functions a GPU runs as one kernel."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

active_recording: ContextVar[Any] = ContextVar("recording", default=None)


def one_launch(kernel: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that is a kernel on a GPU, so that its CPU twin may read its tensors."""

    @wraps(kernel)
    def launch(*args: P.args, **kwargs: P.kwargs) -> T:
        active = active_recording.get()
        if active is None or active.in_kernel:
            return kernel(*args, **kwargs)
        active.in_kernel = True
        try:
            return active.run(kernel, args, kwargs, mutates=True)
        finally:
            active.in_kernel = False

    return launch
