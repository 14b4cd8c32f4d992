"""`asrd`: Anchor Supervised Revocable Decoding (arXiv 2606.16847).

Tokens whose prediction holds still become anchors. Their mean embedding guides the masks
and probes the other tokens, which are masked again if the model then disagrees with them.
With `verify_from=mask`, which is our own rule, that verdict comes from a shadow row instead.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from vllm_dllm.kernels.embedding import guide_and_probe, split_centroid
from vllm_dllm.kernels.noise import Purpose, gaussian
from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options
from vllm_dllm.policies.select import PICK_OPTIONS, pick

MAX_ANCHORS = 256
ANCHORS_AT_ONCE = 16  # bounds the scratch memory of their mean


class ASRD(Policy):
    options = PICK_OPTIONS | {
        "threshold": Number(0.8, 0, 1),
        "window": Integer(2, 1, 16),
        "anchors": Integer(16, 0, MAX_ANCHORS),
        "guidance": Number(0.2, 0, 1),
        "probe": Number(0.2, 0, 4),
        "verify": Flag(True),
        "verify_from": Choice("token", "mask"),
        "probe_direction": Choice("orthogonal", "parallel", "random"),
        "streak_from": Choice("mask", "commit"),
        "max_remasks": Integer(2, 0, 8),
        "final_check": Flag(False),
    }
    fields = {
        "last_top": Field(torch.long, -1),
        "streak": Field(torch.long),
        "remasks": Field(torch.long),
        "last_entropy": Field(torch.float32),
        "is_anchor": Field(torch.bool),
        # A ring of the last `anchors` token ids. Its last column takes the writes that are dropped.
        "ring": Field(torch.long, size=MAX_ANCHORS + 1, outlives_block=True),
        "pushed": Field(torch.long, size=1, outlives_block=True),  # anchors so far
    }

    def reads(self, block: Block) -> Tensor:
        return block.answer & ~block.state.is_anchor

    def marks(self, block: Block) -> Mapping[str, Tensor]:
        return {"anchor": block.state.is_anchor}

    def embed(
        self, block: Block, embeds: Tensor, lookup: Callable[[Tensor], Tensor], options: Options
    ) -> Tensor:
        capacity = int(options.largest("anchors"))
        if capacity == 0:
            return embeds
        count = torch.minimum(block.state.pushed, options.anchors)
        held = torch.arange(capacity, device=count.device) < count
        ring = block.state.ring[:, :capacity]
        parts = zip(ring.split(ANCHORS_AT_ONCE, 1), held.split(ANCHORS_AT_ONCE, 1), strict=True)
        total = sum((lookup(tokens) * counts[..., None]).sum(1) for tokens, counts in parts)
        centroid = (total / count.clamp(min=1))[:, None]  # [requests, 1, hidden]

        blend = options.guidance * block.state.last_entropy * (block.masked & (count > 0))
        push = options.probe * (block.pending & ~block.shadowed)
        usual = options.chose("probe_direction", "orthogonal")
        altered = guide_and_probe(embeds, centroid, blend, push * usual)
        if any(options.any_chose("probe_direction", other) for other in ("parallel", "random")):
            direction = self._ablated_direction(block, embeds, centroid, options)
            altered += (push * ~usual)[..., None] * direction
        return altered

    def _ablated_direction(
        self, block: Block, embeds: Tensor, centroid: Tensor, options: Options
    ) -> Tensor:
        parallel, orthogonal = split_centroid(embeds, centroid)
        noise = gaussian(block.noise_key(Purpose.PROBE), embeds.size(-1))
        noise *= orthogonal.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
        return torch.where(options.chose("probe_direction", "random")[..., None], noise, parallel)

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        state = block.state
        state.last_entropy = prediction.entropy / math.log(self.model.vocab_size)
        streak = torch.where(prediction.top == state.last_top, state.streak + 1, 1)

        rejected = block.pending & (prediction.top != block.tokens)
        chosen = pick(prediction.confidence, block.masked, options.tokens_per_step, options)
        block.commit(chosen, prediction.candidate)
        block.remask(rejected)
        state.remasks = state.remasks + rejected

        restarts = (prediction.candidate != prediction.top) | options.chose("streak_from", "commit")
        state.streak = torch.where(chosen & restarts, 1, torch.where(rejected, 0, streak))
        state.last_top = torch.where(chosen, prediction.candidate, prediction.top)

        doubtful = block.filled & ~state.is_anchor
        promoted = doubtful & (state.last_top == block.tokens) & (state.streak >= options.window)
        state.is_anchor = state.is_anchor | promoted
        self._push_anchors(block, promoted, options)

        checking = options.verify & (block.masked.any(1, keepdim=True) | options.final_check)
        block.pending = doubtful & ~promoted & checking & (state.remasks < options.max_remasks)
        block.shadowed = block.pending & options.chose("verify_from", "mask")

    def _push_anchors(self, block: Block, promoted: Tensor, options: Options) -> None:
        for end_id in self.model.end_ids:  # padding must not crowd out real anchors
            promoted = promoted & (block.tokens != end_id)
        state = block.state
        serial = state.pushed + promoted.cumsum(1) - 1
        state.pushed = state.pushed + promoted.sum(1, keepdim=True)
        survives = promoted & (serial >= state.pushed - options.anchors)
        column = torch.where(survives, serial % options.anchors.clamp(min=1), MAX_ANCHORS)
        state.ring = state.ring.scatter(1, column, block.tokens)

    def shadow_rows(self, values: Mapping[str, Any]) -> Literal["apart"] | None:
        return "apart" if values["verify"] and values["verify_from"] == "mask" else None

    def max_steps(self, values: Mapping[str, Any], length: int) -> int:
        rounds = 1 + values["max_remasks"] if values["verify"] else 1
        return length * rounds * (values["window"] if values["final_check"] else 1)
