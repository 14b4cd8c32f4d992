"""In place of NVIDIA's driver: what torch and vLLM ask of it, answered from a `Device`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from vllm_dllm.tools.rehearsal.cards import MIB
from vllm_dllm.tools.rehearsal.device import Device
from vllm_dllm.tools.rehearsal.graphs import Graph
from vllm_dllm.tools.rehearsal.tensors import CUDA, FakeCudaTensor


def _returning(value: Any = None) -> Callable[..., Any]:
    return lambda *_, **__: value


class Stream:
    """A stream or an event. Every call is done when it returns, so there is nothing to order."""

    cuda_stream, device = 0, CUDA
    __init__ = wait_stream = wait_event = synchronize = record = wait = _returning()
    __enter__ = __exit__ = _returning()
    query = _returning(True)


class Generator(torch.Generator):
    """The device's values are on the CPU, and so are its random numbers."""

    def __new__(cls, device: Any = None) -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: Any = None) -> None:
        pass


class VirtualMemory:
    """In place of vLLM's `VmmDriver`, from which its KV cache grows. A handle is its own size."""

    ensure_context = unusable_runtime_reason = free_reserved = _returning()
    map = set_access = unmap = _returning()
    granularity = _returning(2 * MIB)

    def __init__(self, device: Device) -> None:
        self._device, self._ranges = device, dict[int, FakeCudaTensor]()

    def reserve(self, size: int) -> int:
        start = (1 + len(self._ranges)) << 40
        with torch._C._DisableTorchDispatch():
            twin = torch.empty(size, dtype=torch.uint8, device="meta")
            self._ranges[start] = self._device.adopt(twin, size=0)
        return start

    def uint8_tensor(self, address: int, size: int, device_index: int) -> Tensor:
        offset = address % (1 << 40)
        with torch._C._DisableTorchDispatch():  # vLLM expects a storage of just this size
            twin = torch.empty(size, dtype=torch.uint8, device="meta")
            return FakeCudaTensor(twin, self._ranges[address - offset].buffer)

    def create(self, size: int, *_: Any) -> int:
        if size > self._device.allocator.free:
            raise torch.OutOfMemoryError(f"The KV cache cannot grow by {size // MIB} MiB.")
        self._device.allocator.mapped += size
        return size

    def release(self, handle: int) -> None:
        self._device.allocator.mapped -= handle


def _answers(device: Device) -> dict[str, Any]:
    """By name. `torch.cuda` and `torch.accelerator` each get those that they have."""
    card, memory, stream, pools = device.card, device.allocator, Stream(), count(1)
    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count=card.processors,
        is_integrated=False,
    )

    def statistics(*_: Any) -> dict[str, int]:
        return {
            "allocated_bytes.all.current": memory.allocated,
            "allocated_bytes.all.peak": memory.peak_allocated,
            "reserved_bytes.all.current": memory.reserved,
            "reserved_bytes.all.peak": memory.peak_reserved,
        }

    def limit(fraction: float, *_: Any) -> None:
        memory.limit = int(fraction * card.memory)

    idle = "_lazy_init set_device set_device_index set_stream synchronize empty_host_cache"
    # Dynamo lists these functions, and refuses to find one under two names.
    return {name: _returning() for name in idle.split()} | {
        "is_available": _returning(True),
        "device_count": _returning(1),
        "current_device": _returning(0),
        "current_device_index": _returning(0),
        "get_device_properties": _returning(properties),
        "get_device_capability": _returning(card.capability),
        "get_device_name": _returning(card.name),
        "Stream": Stream,
        "Event": Stream,
        "current_stream": _returning(stream),
        "stream": _returning(nullcontext()),
        "CUDAGraph": Graph,
        "graph": partial(Graph.capturing, device=device),
        "graph_pool_handle": lambda: (0, next(pools)),
        "is_current_stream_capturing": lambda: device.trace is not None,
        "get_memory_info": lambda *_: (memory.free, card.memory),
        "mem_get_info": lambda *_: (memory.free, card.memory),
        "memory_stats": statistics,
        "memory_allocated": lambda *_: memory.allocated,
        "max_memory_allocated": lambda *_: memory.peak_allocated,
        "memory_reserved": lambda *_: memory.reserved,
        "reset_peak_memory_stats": lambda *_: memory.reset_peaks(),
        "empty_cache": memory.empty_cache,
        "set_per_process_memory_fraction": limit,
    }


@contextmanager
def driver_of(device: Device) -> Iterator[None]:
    """Meanwhile, `device` is this thread's `cuda`."""
    torch._C._ensureCUDADeviceGuardSet()  # with no driver, a guard that does nothing
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` uploads by a call we see
    with ExitStack() as stack:
        for name, answer in _answers(device).items():
            for module in (torch.cuda, torch.accelerator):
                if hasattr(module, name):
                    stack.enter_context(patch.object(module, name, answer))
        stack.enter_context(patch.multiple(torch, Stream=Stream, Event=Stream, Generator=Generator))
        stack.enter_context(device)
        yield
