"""Lay large weights out for oneDNN once, where torch would do so in every product.

At a few dozen rows, that repacking costs as much as the product itself. The plain weight is freed,
so whatever reads or writes the model's weights must unpack them first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_dllm.config.hardware import has_native_bfloat16

MIN_ELEMENTS = 1 << 18  # below this, a call to oneDNN costs more than it saves
_LINEAR = ColumnParallelLinear | RowParallelLinear | ParallelLMHead


def pack_weights(model: nn.Module) -> None:
    dtypes = (torch.float32, torch.bfloat16) if has_native_bfloat16() else (torch.float32,)
    if not torch.backends.mkldnn.is_available():
        return
    layers: list[Any] = list(model.modules())
    tables = {
        getattr(layer, "weight", None)
        for layer in layers
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
    }
    for layer in layers:
        # vLLM gives only unquantised layers this attribute.
        if isinstance(layer, _LINEAR) and hasattr(layer, "cpu_linear"):
            weight = layer.weight
            # A failed update leaves its layers on the meta device until the next one.
            if weight.dtype in dtypes and weight.numel() >= MIN_ELEMENTS and not weight.is_meta:
                _pack(layer, is_tied=weight in tables)


def _pack(layer: Any, is_tied: bool) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data)
    linear = torch.ops.mkldnn._linear_pointwise.default

    def product(x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, packed, bias, "none", [], "")

    layer.cpu_linear, layer.packed_weight = product, packed
    if not is_tied:
        layer.weight.data = layer.weight.new_empty(0)  # keep the Parameter, for vLLM's loaders


def unpack_weights(model: nn.Module) -> bool:
    """Returns whether any was packed."""
    layers: list[Any] = [layer for layer in model.modules() if "packed_weight" in vars(layer)]
    for layer in layers:
        if not layer.weight.numel():
            layer.weight.data = layer.packed_weight.to_dense()
        layer.cpu_linear = F.linear
        del layer.packed_weight
    return bool(layers)


@contextmanager
def plain_weights(model: nn.Module) -> Iterator[None]:
    was_packed = unpack_weights(model)
    try:
        yield
    finally:
        if was_packed:
            pack_weights(model)
