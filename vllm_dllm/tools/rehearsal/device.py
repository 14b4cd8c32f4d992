"""A GPU with nothing behind it. It takes every torch call, and holds it to a real one's rules."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_dllm.model_executor.recorder import NotCapturable, refuse_waits
from vllm_dllm.tools.rehearsal.allocator import Allocator
from vllm_dllm.tools.rehearsal.cards import Card
from vllm_dllm.tools.rehearsal.faults import MixedDevices
from vllm_dllm.tools.rehearsal.tensors import Buffer, FakeCudaTensor

_CPU, _META = torch.device("cpu"), torch.device("meta")
# A tensor with more elements than this is hollow. The first lets the buffers of plans through, and
# the second is for weights and activations.
_MOST_NEW, _MOST_NEW_IN_16_BITS, _MOST_COMPUTED = 1 << 23, 1 << 10, 1 << 20
_FEW = 1 << 14  # a call on smaller tensors is computed without a look at its result's size
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # these take host indices


@dataclass(eq=False)
class Trace:
    """What one run of a graph's program did."""

    pool: Hashable
    first_own: int  # buffers from this number on are its scratch memory
    kernels: list[str] = field(default_factory=list)
    buffers: dict[int, str] = field(default_factory=dict)  # the others that it used, by number


class _Op(NamedTuple):
    name: str
    body: DispatchKey | None  # of the kernel that makes other torch calls, if it has one
    is_view: bool
    is_factory: bool
    mutates: bool


class Device(TorchDispatchMode):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.allocator = card, Allocator(card.memory)
        self.buffers = weakref.WeakValueDictionary[int, Buffer]()
        self.trace: Trace | None = None
        """Set while a graph is captured or replayed."""
        self.captures = weakref.WeakSet[Trace]()
        """Those of the graphs that are still in use."""
        self.kernels = Counter[str]()
        self.waits = 0
        """How often the host has stopped to read the device."""
        self._numbers = count()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against that slows each call

    def next_number(self) -> int:
        return next(self._numbers)

    def adopt(self, twin: Tensor, size: int | None = None) -> FakeCudaTensor:
        """A new tensor on the device. It takes `size` bytes, or else as many as `twin`."""
        size = twin.untyped_storage().nbytes() if size is None else size
        block = self.allocator.take(size, self.trace and self.trace.pool)
        buffer = Buffer(
            self.next_number(), f"{twin.dtype}{list(twin.shape)}", self.allocator, block
        )
        self.buffers[buffer.number] = buffer
        return FakeCudaTensor(twin, buffer)

    def launch(self, name: str, arguments: Sequence[Any]) -> None:
        """A kernel that is not torch's. It can read no tensor of the host."""
        tensors = list(_tensors(arguments))
        if not all(isinstance(tensor, FakeCudaTensor) for tensor in tensors):
            raise MixedDevices(f"The kernel {name} got a tensor of the host.")
        self._note_launch(name, tensors)

    def _note_launch(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.kernels[name] += 1
        if trace := self.trace:
            trace.kernels.append(name)
            for tensor in tensors:
                if isinstance(tensor, FakeCudaTensor) and tensor.buffer.number < trace.first_own:
                    trace.buffers[tensor.buffer.number] = tensor.buffer.name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = _describe(func), kwargs or {}
        if op.body is not None:
            return self._run_body(func, op.body, args, kwargs)
        if op.is_view and types:
            return _view(func, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        tensors = list(_tensors([*args, *kwargs.values()]))
        given = [tensor for tensor in tensors if isinstance(tensor, FakeCudaTensor)]
        target = kwargs.get("device")
        if not given and (target is None or target.type != "cuda"):
            return _on_host(func, op, args, kwargs)
        if self.trace:
            refuse_waits(func, args, kwargs)
        leaves = target is not None and target.type != "cuda"
        if leaves and (op.is_factory or target == _META):
            return func(*_twins(args, as_meta=True), **kwargs)
        if leaves or op.name == "_local_scalar_dense" or (op.name == "copy_" and args[0].is_cpu):
            return self._read(func, op, args, kwargs)
        if len(given) < len(tensors) and not op.is_factory:
            self._check_host_tensors(op, args, tensors)
        if "empty" not in op.name:
            self._note_launch(op.name, () if op.is_factory else given)
        return self._wrap(_compute(func, op, args, kwargs, given), given)

    def _run_body(self, func: Any, key: DispatchKey, args: Any, kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(key, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _read(self, func: Any, op: _Op, args: Any, kwargs: Any) -> Any:
        if self.trace:
            raise NotCapturable(f"reads the device, with {op.name}")
        self.waits += not (op.name == "copy_" and args[2:] == (True,))  # True is `non_blocking`
        return func(*_map(_values, args), **kwargs)

    def _check_host_tensors(self, op: _Op, args: Any, tensors: list[Tensor]) -> None:
        """A GPU takes one only as a number, as an index, or to copy it."""
        on_host = [tensor for tensor in tensors if not isinstance(tensor, FakeCudaTensor)]
        uploads = op.name in ("copy_", "_to_copy")
        if op.name in _INDEXING and isinstance(args[0], FakeCudaTensor):
            uploads = all(value.is_cuda or not value.ndim for value in _tensors(args[2:]))
        if uploads and self.trace:
            raise NotCapturable(f"copies from the host, with {op.name}")
        if not uploads and (any(each.ndim for each in on_host) or (op.mutates and args[0].is_cpu)):
            raise MixedDevices(f"{op.name} got tensors of the host and of the device.")

    def _wrap(self, result: Any, given: list[FakeCudaTensor]) -> Any:
        if isinstance(result, Tensor):
            same = (tensor for tensor in given if tensor.twin is result)
            return own if (own := next(same, None)) is not None else self.adopt(result)
        if isinstance(result, list | tuple):
            return type(result)(self._wrap(each, given) for each in result)
        return result


@cache
def _describe(func: Any) -> _Op:
    name, body = func.overloadpacket.__name__, None
    keys = [DispatchKey.CompositeImplicitAutograd]
    if func.namespace.startswith("vllm"):  # written in Python, as attention and the experts are
        keys += [DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd]
    if func.namespace != "prim":
        body = next((key for key in keys if func.has_kernel_for_dispatch_key(key)), None)
    takes_device = any(argument.name == "device" for argument in func._schema.arguments)
    is_view = func.is_view or name == "_unsafe_view"
    return _Op(name, body, is_view, takes_device and name != "_to_copy", func._schema.is_mutable)


def _on_host(func: Any, op: _Op, args: Any, kwargs: Any) -> Any:
    """All the host's memory counts as pinned."""
    if op.name == "is_pinned":
        return True
    return args[0].clone() if op.name == "_pin_memory" else func(*args, **kwargs)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if base.is_inference() != torch.is_inference_mode_enabled():  # a view must be like its base
        with (
            torch.inference_mode(base.is_inference()),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return _view(func, args, kwargs)
    views = func(base.twin, *args[1:], **kwargs)
    if isinstance(views, Tensor):
        return FakeCudaTensor(views, base.buffer)
    return [FakeCudaTensor(view, base.buffer) for view in views]


def _compute(func: Any, op: _Op, args: Any, kwargs: Any, given: list[FakeCudaTensor]) -> Any:
    """The twins of the call's results. They have values only if all that they come from has."""
    if op.is_factory:
        result = _infer(func, args, kwargs)
        in_16_bits = result.element_size() == 2
        if result.numel() > (_MOST_NEW_IN_16_BITS if in_16_bits else _MOST_NEW):
            return result
    elif any(tensor.twin.is_meta for tensor in given):
        return _infer(func, args, kwargs)
    elif not op.mutates and any(tensor.twin.numel() > _FEW for tensor in given):
        result = _infer(func, args, kwargs)
        if any(tensor.numel() > _MOST_COMPUTED for tensor in _tensors([result])):
            return result
    return _call(func, args, kwargs, _CPU)


_inferred: dict[Hashable, Any] = {}


def _infer(func: Any, args: Any, kwargs: Any) -> Any:
    """Hollow results. torch works out their shapes slowly, so we remember them."""
    key = func, _signature(args), tuple(kwargs), _signature(kwargs.values())
    if key not in _inferred:
        _inferred[key] = _call(func, args, kwargs, _META)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]).twin if func._schema.returns else None
    return _map(_hollow_like, _inferred[key])


def _call(func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    as_meta = device == _META
    kwargs = {name: _twins(value, as_meta) for name, value in kwargs.items()}
    if kwargs.get("device") or _describe(func).is_factory:
        kwargs["device"] = device
    return func(*_twins(args, as_meta), **kwargs)


def _twins(value: Any, as_meta: bool) -> Any:
    return _map(_hollow_like if as_meta else lambda tensor: getattr(tensor, "twin", tensor), value)


def _hollow_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _values(tensor: Tensor) -> Tensor:
    """A hollow tensor reads as zeros."""
    twin = getattr(tensor, "twin", tensor)
    return torch.zeros(twin.shape, dtype=twin.dtype, device=_CPU) if twin.is_meta else twin


def _signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else _signature(value)
        if isinstance(value, list | tuple)
        else (type(value), value)
        for value in values
    )


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_map(function, each) for each in value]
    return value


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
