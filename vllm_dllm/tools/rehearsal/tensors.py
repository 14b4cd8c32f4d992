"""Tensors that claim to be on a GPU, and the memory that they would take there."""

from typing import Any

import torch
from torch import Tensor

from vllm_dllm.tools.rehearsal.allocator import Allocator, Block

CUDA = torch.device("cuda", 0)


class Buffer:
    """One allocation, which all views of it share. It is freed with the last of them."""

    def __init__(self, number: int, name: str, allocator: Allocator, block: Block) -> None:
        self.number, self.name = number, name  # numbers rise with time
        self._allocator, self._block = allocator, block

    def __del__(self) -> None:
        self._allocator.give_back(self._block)


class FakeCudaTensor(Tensor):
    """Its `twin` has its shape. A small tensor's twin is on the CPU and has values, so that plans
    and policies take their true course. A large one is *hollow*: its twin is a meta tensor.

    torch's own FakeTensor never has values, and would also make the host's buffers fake.
    """

    twin: Tensor
    buffer: Buffer

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, twin: Tensor, buffer: Buffer) -> "FakeCudaTensor":
        fake = Tensor._make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=CUDA
        )
        fake.twin, fake.buffer = twin, buffer
        return fake

    def __init__(self, twin: Tensor, buffer: Buffer) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} got a fake tensor outside its rehearsal's thread.")

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.twin.untyped_storage()

    def data_ptr(self) -> int:
        return (self.buffer.number << 40) + int(self.twin.storage_offset()) * self.element_size()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"FakeCudaTensor({list(self.shape)}, {self.dtype})"
