"""The experts of vLLM's fused MoE layer, in torch. Routing and sharding stay vLLM's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@UnquantizedFusedMoEMethod.register_oot
class CpuExperts(UnquantizedFusedMoEMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM would repack the weights, with an op that only its CPU build has."""
        if layer.activation.value not in _ACTIVATIONS or self.moe.has_bias:
            raise ValueError("The CPU platform runs only SwiGLU and GeGLU experts with no bias.")

    def forward_native(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        experts = topk_ids.flatten().long()
        if layer.expert_map is not None:
            experts = layer.expert_map[experts].long()  # -1: another rank holds it
        experts, choices = experts.sort(stable=True)
        used, counts = (part.tolist() for part in experts.unique_consecutive(return_counts=True))
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert, choice in zip(used, choices.split(counts), strict=True):
            if expert >= 0:
                rows = choice // topk_ids.size(1)
                gate, up = F.linear(x[rows], layer.w13_weight[expert]).chunk(2, dim=-1)
                result = F.linear(
                    _ACTIVATIONS[layer.activation.value](gate) * up, layer.w2_weight[expert]
                )
                output.index_add_(0, rows, result * topk_weights.flatten()[choice, None].float())
        return output.to(x.dtype)
