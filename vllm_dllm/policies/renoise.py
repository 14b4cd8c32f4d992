"""`renoise`: the sampler of DiffusionGemma's authors, under their names for its options.

Each step draws the whole block again, keeps the surest draws, and turns the rest back into noise.
The block ends as its likeliest tokens, once those hold still and leave little doubt.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_dllm.policies.base import Block, Field, Policy, Prediction
from vllm_dllm.policies.options import Integer, Number, Options
from vllm_dllm.policies.select import by_falling_score, invert


class Renoise(Policy):
    options = {
        "entropy_bound": Number(0.1, 0),
        "max_denoising_steps": Integer(48, 1, 1024),
        "t_max": Number(0.8, 0.01, 100),
        "t_min": Number(0.4, 0.01, 100),
        "confidence_threshold": Number(0.005, 0),
        "stability_threshold": Integer(1, 0, 1024),
    }
    fields = {
        "last_top": Field(torch.long, -1),
        "steady_steps": Field(torch.long, size=1),
        "steps": Field(torch.long, size=1),
    }

    def reads(self, block: Block) -> Tensor:
        return block.answer

    def step_temperature(self, values: Mapping[str, Any], step: int) -> float:
        share_left = max(0, 1 - step / values["max_denoising_steps"])
        return values["t_min"] + (values["t_max"] - values["t_min"]) * share_left

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        state, answer, entropy = block.state, block.answer, prediction.entropy * block.answer
        order = by_falling_score(-entropy, answer)
        ranked = entropy.gather(1, order)
        kept = (ranked.cumsum(1) - ranked <= options.entropy_bound).gather(1, invert(order))

        is_steady = ((prediction.top == state.last_top) | ~answer).all(1, keepdim=True)
        state.last_top, state.steps = prediction.top, state.steps + 1
        state.steady_steps = (state.steady_steps + 1) * is_steady
        mean_entropy = entropy.sum(1, keepdim=True) / answer.sum(1, keepdim=True).clamp(min=1)
        ends = state.steady_steps >= options.stability_threshold
        ends &= mean_entropy < options.confidence_threshold
        ends |= state.steps >= options.max_denoising_steps

        block.commit(answer, torch.where(ends, prediction.top, prediction.candidate))
        block.remask(answer & ~kept & ~ends)
        block.pending = block.filled & ~ends

    def check(self, values: Mapping[str, Any]) -> None:
        if not self.model.pattern.noisy_blocks:
            raise ValueError(
                "renoise needs a model that starts from random tokens, such as DiffusionGemma. "
                "This one starts from masks, and was not trained to correct a token."
            )

    def max_steps(self, values: Mapping[str, Any], length: int) -> int:
        return values["max_denoising_steps"]
