"""`transformers`' backbones with sliding layers, under the reference's masks and its own keys."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from vllm_dllm.reference.passes import Keys

_NO_MASKS = {"full_attention": None, "sliding_attention": None}


@dataclass
class _Pass:
    """What a layer's attention needs, and the keys that the layers have made so far."""

    past: Keys | None
    masks: dict[str, Tensor]
    written: Keys = field(default_factory=list)


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, _: None, *, own: _Pass, **given: Any
) -> tuple[Tensor, None]:
    own.written.append((key, value))
    if own.past:
        past_key, past_value = own.past[layer.layer_idx]
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    mask = own.masks[layer.config.layer_types[layer.layer_idx]]
    attended = F.scaled_dot_product_attention(
        query, key, value, mask, scale=given["scaling"], enable_gqa=True
    )
    return attended.transpose(1, 2), None


transformers.AttentionInterface.register("vllm_dllm_reference", _attend)


class SlidingModel:
    """Its keys end with one more layer, which holds their positions."""

    def __init__(self, backbone: Any) -> None:
        self.backbone, self.embed_tokens = backbone, backbone.get_input_embeddings()
        backbone.config._attn_implementation = "vllm_dllm_reference"

    def is_near(self, anchors: Tensor, keys: Tensor) -> Tensor:
        """Whether a sliding layer lets rows see the keys at those positions. A row's anchor is its
        own position, unless `attend` was given another."""
        raise NotImplementedError

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]:
        return self.attend(embeds, positions, mask, past, positions)

    def attend(
        self,
        embeds: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        past: Keys | None,
        anchors: Tensor,
    ) -> tuple[Tensor, Keys]:
        rows = positions[:, None, :, None]
        keys = torch.cat([past[-1][0], rows], 2) if past else rows
        near = self.is_near(anchors[:, None, :, None], keys.transpose(2, 3))
        mask = torch.ones_like(near) if mask is None else mask
        own = _Pass(past, {"full_attention": mask, "sliding_attention": mask & near})
        output = self.backbone(
            inputs_embeds=embeds, position_ids=positions, attention_mask=_NO_MASKS, own=own
        )
        return output.last_hidden_state, [*own.written, (rows, rows)]


class ModernBert(SlidingModel):
    def __init__(self, masked_lm: Any) -> None:
        super().__init__(masked_lm.model)
        self.lm_head = torch.nn.Sequential(masked_lm.head, masked_lm.decoder)

    def is_near(self, anchors: Tensor, keys: Tensor) -> Tensor:
        return (anchors - keys).abs() <= self.backbone.config.local_attention // 2


class DiffusionGemma(SlidingModel):
    """Its encoder's layers serve the canvas too, since the two share their weights."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.model.encoder.language_model)
        self._model = model

    def is_near(self, anchors: Tensor, keys: Tensor) -> Tensor:
        return keys > anchors - self.backbone.config.sliding_window

    def lm_head(self, hidden: Tensor) -> Tensor:
        cap = self._model.final_logit_softcapping
        return cap * (self._model.lm_head(hidden).float() / cap).tanh()

    def soft_embeddings(self, logits: Tensor) -> Tensor:
        table = self.embed_tokens
        return logits.softmax(-1).to(table.weight.dtype) @ table.weight * table.embed_scale

    def denoise(
        self,
        embeds: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        past: Keys | None,
        soft: Tensor,  # [batch, rows, hidden]
        canvas_start: int,
    ) -> tuple[Tensor, Keys]:
        """The rows from `canvas_start` on are the canvas's, and any before it are causal."""
        conditioned = self._model.model.decoder.self_conditioning(embeds, soft)
        embeds = conditioned.where(positions[..., None] >= canvas_start, embeds)
        return self.attend(embeds, positions, mask, past, positions.clamp(max=canvas_start))
