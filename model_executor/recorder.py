"""A CUDA graph's rules, on a CPU: record a program's torch calls once, and replay only those.

As in a real graph, a replay runs none of the program's Python and sees only the buffers that
it recorded. Whatever would break a real capture raises `NotCapturable` here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_dllm.kernels.launches import active_recording

T = TypeVar("T")

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__"}
_READS |= {"__index__", "__contains__", "equal", "allclose", "is_nonzero"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "bincount", "unique_consecutive"}
_SIZED_BY_VALUES |= {"unique", "_unique2", "unique_dim"}


class NotCapturable(RuntimeError):
    """The program does something that a CUDA graph cannot hold."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor | None]  # None where the output shares an argument's memory


class Recording:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.in_kernel = False  # inside a call that is recorded whole, where no rule applies

    def replay(self) -> None:
        for function, args, kwargs, outputs in self.calls:
            results = _tensors(function(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if output is not None:
                    output.copy_(result)

    def run(self, function: Callable[..., T], args: Any, kwargs: Any, mutates: bool) -> T:
        result = function(*args, **kwargs)
        given = {_memory(tensor) for tensor in _tensors((args, kwargs))}
        outputs = [None if _memory(tensor) in given else tensor for tensor in _tensors(result)]
        is_view = outputs and all(output is None for output in outputs)
        if mutates or not is_view:
            self.calls.append(_Call(function, args, kwargs, outputs))
        return result


@contextmanager
def recording() -> Iterator[Recording]:
    token = active_recording.set(made := Recording())
    try:
        with _ForbidReads(made), _RecordCalls(made):
            yield made
    finally:
        active_recording.reset(token)


def record(program: Callable[[], object]) -> Recording:
    """Runs `program` once."""
    with recording() as made:
        program()
    return made


class _ForbidReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not self._recording.in_kernel:
            if name in _READS:
                raise NotCapturable(f"reads a tensor's value into Python, with {name}")
            if name in ("tensor", "as_tensor", "new_tensor") and not isinstance(args[-1], Tensor):
                raise NotCapturable(f"copies Python's values to the device, with {name}")
        return func(*args, **(kwargs or {}))


class _RecordCalls(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._number: Tensor | None = None  # the last Python number that became a tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._recording.in_kernel:
            return func(*args, **kwargs)
        refuse_waits(func, args, kwargs)
        if func.overloadpacket.__name__ == "lift_fresh":
            self._number = args[0]
        elif self._number is not None and _copies(func, args, self._number):
            raise NotCapturable("assigns a Python number by index, where fill_ or where would do")
        self._recording.in_kernel = True  # one of vLLM's ops can call back into Python
        try:
            return self._recording.run(func, args, kwargs, func._schema.is_mutable)
        finally:
            self._recording.in_kernel = False


def refuse_waits(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a call for which a GPU's host must wait, to learn a value or a result's size."""
    name = func.overloadpacket.__name__
    if name in ("item", "_local_scalar_dense"):
        raise NotCapturable("reads a tensor's value into Python")
    if name == "lift_fresh" and args[0].ndim:
        raise NotCapturable("copies a Python list or a NumPy array to the device")
    sized_by_values = name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1)
    if name == "repeat_interleave" and "int" not in func.__name__.rpartition(".")[2]:
        sized_by_values = kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        fills = name != "index" and len(args[1]) == 1 and args[2].numel() == 1
        sized_by_values = not fills and any(i.dtype == torch.bool for i in _tensors(args[1]))
    if sized_by_values:
        raise NotCapturable(f"makes a tensor whose size depends on values, with {name}")


def _copies(func: Any, args: tuple[Any, ...], number: Tensor) -> bool:
    """Whether a GPU would upload `number`. Under a mask or a slice it is a kernel's argument."""
    name = func.overloadpacket.__name__
    if name == "copy_":
        return args[1] is number
    if name not in ("index_put", "index_put_") or args[2] is not number:
        return False
    return not all(index.dtype == torch.bool for index in _tensors(args[1]))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
