"""`wino`: Wide-In, Narrow-Out (Feng-Hong/WINO-DLLM).

It drafts boldly, and masks a token again if a shadow of its position finds it unlikely.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from vllm_dllm.policies import Block, Field, Number, Options, Policy, Prediction, top

# A step drafts at most this share of the masks, within these bounds.
SHARE, FEWEST, MOST = 0.7, 5, 20


class WINO(Policy):
    options = {"threshold": Number(0.6, 0, 1), "threshold_back": Number(0.9, 0, 1)}
    fields = {"last_drafted": Field(torch.long, size=1)}
    wants_token_probability = True

    def shadow_rows(self, values: Mapping[str, Any]) -> Literal["together"]:
        return "together"

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        masks, confidence, support = (
            block.masked,
            prediction.confidence,
            prediction.token_probability,
        )
        assert support is not None
        limit = (masks.sum(1, keepdim=True) * SHARE).long().clamp(FEWEST, MOST)
        confident = (masks & (confidence > options.threshold)).sum(1, keepdim=True)
        drafted = top(confidence, masks, confident.minimum(limit).clamp(min=1))
        count = drafted.sum(1, keepdim=True)

        # It takes back fewer tokens than the last step drafted, so the block always ends.
        doubtful = block.shadowed & (support < options.threshold_back) & (count > 1)
        block.commit(drafted, prediction.candidate)
        block.remask(top(-support, doubtful, block.state.last_drafted - 1))
        block.state.last_drafted = count
        block.pending = block.shadowed = block.filled & block.masked.any(1, keepdim=True)
