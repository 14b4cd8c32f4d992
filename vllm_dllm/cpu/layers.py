"""Some of vLLM's layers on our kernels. Its own versions count on a compiler to fuse them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_dllm.kernels.cpu.layers import Heads, rms_norm, rotate, swiglu
from vllm_dllm.kernels.cpu.threads import DTYPES
from vllm_dllm.kernels.switches import enabled


def _has_kernels(x: Tensor) -> bool:
    """A compiler cannot see into them, and fuses vLLM's versions itself."""
    if torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.dtype in DTYPES and enabled("layers")


@RMSNorm.register_oot
class CpuRMSNorm(RMSNorm):
    def forward_native(self, x: Tensor, residual: Tensor | None = None) -> Any:
        is_mixed = self.weight.dtype != x.dtype or (
            residual is not None and residual.dtype != x.dtype
        )
        if is_mixed or self.variance_size_override is not None or not _has_kernels(x):
            return super().forward_native(x, residual)
        normed, summed = rms_norm(x, residual, self.weight, self.variance_epsilon)
        return normed if residual is None else (normed, summed)


@SiluAndMul.register_oot
class CpuSiluAndMul(SiluAndMul):
    @staticmethod
    def forward_native(x: Tensor) -> Tensor:
        return swiglu(x) if _has_kernels(x) else SiluAndMul.forward_native(x)


@RotaryEmbedding.register_oot
class CpuRotaryEmbedding(RotaryEmbedding):
    def forward_native(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        if key is None or not self.is_neox_style or not _has_kernels(query):
            return super().forward_native(positions, query, key)
        positions, size = positions.flatten().long().contiguous(), self.head_size
        parts = [x.reshape(len(positions), -1) for x in (query, key)]
        both, widths = torch.cat(parts, dim=1), [part.size(1) for part in parts]
        heads = Heads(widths[0] // size, widths[1] // size, size)
        rotate(both, heads, positions, self._match_cos_sin_cache_dtype(query))
        turned_query, turned_key = both.split(widths, dim=1)
        return turned_query.view(query.shape), turned_key.view(key.shape)
