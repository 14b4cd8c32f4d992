"""A model of `transformers`, under the reference's own attention mask and cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from vllm_dllm.reference.passes import Keys


class TransformersModel:
    def __init__(self, causal_lm: Any) -> None:
        self.backbone, self.lm_head = causal_lm.model, causal_lm.lm_head
        self.embed_tokens = causal_lm.get_input_embeddings()

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]:
        cache, rows = DynamicCache(past), embeds.size(1)
        if mask is None:  # transformers would make it causal
            mask = torch.ones(1, 1, rows, cache.get_seq_length() + rows, dtype=torch.bool)
        output = self.backbone(
            inputs_embeds=embeds,
            position_ids=positions,
            attention_mask=mask,
            past_key_values=cache,
            use_cache=True,
        )
        own = [(layer.keys[:, :, -rows:], layer.values[:, :, -rows:]) for layer in cache.layers]
        return output.last_hidden_state, own
