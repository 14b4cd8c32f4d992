"""Some of vLLM's layers in fewer passes. Its own versions count on a compiler to fuse them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


@RMSNorm.register_oot
class CpuRMSNorm(RMSNorm):
    def forward_native(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.variance_size_override is not None or self.weight.dtype != x.dtype:
            return super().forward_native(x, residual)
        summed = x if residual is None else x + residual
        size, epsilon = summed.size(-1), self.variance_epsilon
        if summed.dtype == torch.float32:  # F.rms_norm makes three tensors as large as its input
            norms = torch.linalg.vector_norm(summed, dim=-1, keepdim=True)
            normed = (summed * norms.square_().div_(size).add_(epsilon).rsqrt_()).mul_(self.weight)
        else:
            normed = F.rms_norm(summed, (size,), self.weight, epsilon)
        return normed if residual is None else (normed, summed)


@SiluAndMul.register_oot
class CpuSiluAndMul(SiluAndMul):
    @staticmethod
    def forward_native(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)


@RotaryEmbedding.register_oot
class CpuRotaryEmbedding(RotaryEmbedding):
    def forward_native(self, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        if key is None or not self.is_neox_style or self.rotary_dim != self.head_size:
            return super().forward_native(positions, query, key)
        angles = self._match_cos_sin_cache_dtype(query).index_select(0, positions.flatten())
        cos, sin = angles[:, None].chunk(2, dim=-1)

        def rotated(x: Tensor) -> Tensor:
            halves = x.view(len(angles), -1, 2, self.head_size // 2)
            turned, (low, high) = halves * cos[:, None], halves.unbind(2)
            turned[:, :, 0].addcmul_(high, sin, value=-1)
            turned[:, :, 1].addcmul_(low, sin)
            return turned.view(x.shape)

        return rotated(query), rotated(key)
