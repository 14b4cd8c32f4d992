"""`threshold`: commit every confident mask, with LLaDA2.1's token editing as an option."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Integer, Number, Options
from vllm_dllm.policies.select import PICK_OPTIONS, pick


class Threshold(Policy):
    options = PICK_OPTIONS | {
        "edit_threshold": Number(1.0, 0, 1),
        "edit_steps": Integer(16, 0, 256),
    }
    fields = {"maskless_steps": Field(torch.long, size=1)}

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        chosen = pick(prediction.confidence, block.masked, options.tokens_per_step, options)
        settled = self.edit(block, block.pending, prediction, options)
        block.commit(chosen, prediction.candidate)
        self.hold_for_editing(block, settled, options)

    def edit(self, block: Block, among: Tensor, prediction: Prediction, options: Options) -> Tensor:
        """Overwrite the tokens in `among` that the model now rejects. Returns [requests, 1]:
        whether the block had no mask and needed no edit."""
        edits = among & (prediction.candidate != block.tokens)
        edits &= prediction.confidence > options.edit_threshold
        block.commit(edits, prediction.candidate)
        maskless = ~block.masked.any(1, keepdim=True)
        block.state.maskless_steps = block.state.maskless_steps + maskless
        return maskless & ~edits.any(1, keepdim=True)

    def hold_for_editing(self, block: Block, settled: Tensor, options: Options) -> None:
        """With editing on, keep filled positions pending until the block settles or has used its
        `edit_steps`."""
        out_of_steps = block.state.maskless_steps >= options.edit_steps
        ended = ~block.masked.any(1, keepdim=True) & (settled | out_of_steps)
        block.pending = block.filled & (options.edit_threshold < 1) & ~ended

    def max_steps(self, values: Mapping[str, Any], length: int) -> int:
        return length + (values["edit_steps"] if values["edit_threshold"] < 1 else 0)
