"""Lay large weights out for oneDNN once, where torch would do so in every product.

At a few dozen rows, that repacking costs as much as the product itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_dllm.config.hardware import has_native_bfloat16

MIN_ELEMENTS = 1 << 18  # below this, a call to oneDNN costs more than it saves


def pack_weights(model: nn.Module) -> None:
    dtypes = (torch.float32, torch.bfloat16) if has_native_bfloat16() else (torch.float32,)
    if not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        linear = isinstance(layer, ColumnParallelLinear | RowParallelLinear | ParallelLMHead)
        # vLLM gives only unquantised layers this attribute.
        if linear and hasattr(layer, "cpu_linear"):
            weight: Any = layer.weight
            if weight.dtype in dtypes and weight.numel() >= MIN_ELEMENTS:
                _pack(layer)


def _pack(layer: Any) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data)

    def product(x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    layer.cpu_linear = product
    layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
