"""The passes of a model whose open positions hold noise, and which conditions on itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_dllm.reference.guess import Guesser
from vllm_dllm.reference.passes import BlockCausalPasses, Keys


class NoisyPasses(BlockCausalPasses):
    network: Any  # a `DiffusionGemma`

    def __init__(self, network: Any, guesser: Guesser, options: Mapping[str, Any]) -> None:
        super().__init__(network, guesser.model, options)
        self._guesser = guesser
        self._soft: Tensor | None = None  # for each position of the block
        self._canvas_start = 0
        self._taken_in: Tensor | float | None = None  # None while the rows are causal

    def embed(self, tokens: list[int], first: int = 0) -> Tensor:
        noise, mask = self._guesser.noise, self.model.mask_id
        return super().embed([noise(at) if t == mask else t for at, t in enumerate(tokens, first)])

    def draft(self, tokens: list[int], embeds: Mapping[int, Tensor], first_mask: int) -> Tensor:
        self._canvas_start = first_mask if self.options.get("causal_draft") else self.start
        self._taken_in = 0.0 if self._soft is None else self._soft
        hidden = super().draft(tokens, embeds, first_mask)
        self._taken_in = None
        return hidden

    def shadow(self, tokens: list[int], position: int) -> Tensor:
        self._taken_in = 0.0
        hidden = super().shadow(tokens, position)
        self._taken_in = None
        return hidden

    def remember(self, hidden: Tensor | None) -> None:
        self._soft = None
        if hidden is not None:
            logits = self.network.lm_head(hidden) / self._guesser.policy_temperature
            self._soft = self.network.soft_embeddings(logits)

    def _forward(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]:
        if self._taken_in is None:
            return super()._forward(embeds, positions, mask, past)
        soft = torch.zeros_like(embeds) + self._taken_in
        return self.network.denoise(embeds, positions, mask, past, soft, self._canvas_start)
