"""`s2d2`: self-speculative decoding (arXiv 2603.25702).

Block diffusion drafts. When the router says so, the next pass runs the same weights at
block size one over the first run of masks, and rejection sampling keeps a prefix of it.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_dllm.kernels.noise import Purpose, uniform
from vllm_dllm.policies.base import Block, Field, Passes, Prediction
from vllm_dllm.policies.options import Choice, Flag, Integer, Number, Options
from vllm_dllm.policies.select import pick
from vllm_dllm.policies.threshold import Threshold

MAX_BINS = 4
ARMS = 2 * MAX_BINS**3  # each context of the bandit has two: do not verify, and verify


class S2D2(Threshold):
    options = Threshold.options | {
        "router": Choice("always", "min_span", "score", "hysteresis", "bandit"),
        "min_span": Integer(2, 1),
        "score": Choice("static", "dynamic"),
        "cost": Number(1.0, 0),
        "score_threshold": Number(0.0),
        "score_on": Number(1.0),
        "score_off": Number(-5.0),
        "estimator": Choice("entropy", "margin"),
        "estimator_param": Number(1.0, 0),
        "bandit_explore": Number(1.0, 0),
        "bandit_bins": Integer(2, 1, MAX_BINS),
        "tempering": Number(1.0, 0, exclude_low=True),
        "greedy_accept": Choice("match", "ratio"),
        "causal_cache": Flag(False),
        "causal_draft": Flag(False),
    }
    fields = Threshold.fields | {
        "draft": Field(torch.long),
        "draft_confidence": Field(torch.float32),
        "arm": Field(torch.long, size=1),
        "switch": Field(torch.bool, size=1, outlives_block=True),  # the hysteresis router is on
        "tries": Field(torch.float32, size=ARMS, outlives_block=True),
        "rewards": Field(torch.float32, size=ARMS, outlives_block=True),
    }

    def reads(self, block: Block) -> Tensor:
        return torch.where(block.span.any(1, keepdim=True), block.span, super().reads(block))

    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        state, masks = block.state, block.masked
        verified = block.span.any(1, keepdim=True)
        state.draft = torch.where(verified, state.draft, prediction.candidate)
        state.draft_confidence = torch.where(
            verified, state.draft_confidence, prediction.confidence
        )
        settled = self.edit(block, block.pending & ~verified, prediction, options)
        kept = self._accept(block, prediction, options)

        span = masks & ((~masks & (masks.cumsum(1) > 0)).cumsum(1) == 0)  # the first run of masks
        deciding = ~verified & masks.any(1, keepdim=True)
        verify = deciding & self._route(block, span, deciding, prediction, options)
        block.span = span & verify
        block.tokens = torch.where(block.span, state.draft, block.tokens)

        owed = options.tokens_per_step - kept
        chosen = pick(state.draft_confidence, block.masked, owed, options)
        block.commit(chosen & ~verify & (owed > 0), state.draft)

        round_over = (verified | (deciding & ~verify)).float()
        reward = (masks & ~block.masked).sum(1, keepdim=True) / (1 + verified)
        state.tries = state.tries.scatter_add(1, state.arm, round_over)
        state.rewards = state.rewards.scatter_add(1, state.arm, round_over * reward)
        self.hold_for_editing(block, settled, options)

    def _accept(self, block: Block, prediction: Prediction, options: Options) -> Tensor:
        """Commit the accepted drafts and the first replacement. Returns how many."""
        chance = uniform(block.noise_key(Purpose.ACCEPT))
        accepted = torch.where(
            block.greedy & options.chose("greedy_accept", "match"),
            prediction.top == block.tokens,
            chance < prediction.draft_ratio**options.tempering,
        )
        rejected = block.span & ~accepted
        kept = block.span & (rejected.cumsum(1) == rejected)  # up to the first rejection, inclusive
        block.commit(kept, torch.where(rejected, prediction.candidate, block.tokens))
        return kept.sum(1, keepdim=True)

    def _route(
        self, block: Block, span: Tensor, deciding: Tensor, prediction: Prediction, options: Options
    ) -> Tensor:
        state = block.state
        entropy = prediction.entropy / math.log(self.model.vocab_size)
        score = self._score(block, span, entropy, prediction, options)
        switch = torch.where(state.switch, score >= options.score_off, score > options.score_on)
        state.switch = torch.where(deciding, switch, state.switch)
        says = {
            "min_span": span.sum(1, keepdim=True) >= options.min_span,
            "score": score >= options.score_threshold,
            "hysteresis": switch,
        }
        if options.any_chose("router", "bandit"):
            says["bandit"] = self._pull_arm(block, span, entropy, deciding, options)
        verify = options.chose("router", "always")
        for router, yes in says.items():
            verify = verify | (options.chose("router", router) & yes)
        return verify

    def _score(
        self, block: Block, span: Tensor, entropy: Tensor, prediction: Prediction, options: Options
    ) -> Tensor:
        """The expected length of the accepted prefix, less the price of verifying."""
        acceptance = torch.where(
            options.chose("estimator", "entropy"),
            torch.exp(-options.estimator_param * entropy),
            (prediction.margin > options.estimator_param).float(),
        )
        expected = (torch.where(span, acceptance, 1.0).cumprod(1) * span).sum(1, keepdim=True)
        confident = (block.masked & (prediction.confidence > options.threshold)).sum(1, True)
        return expected - options.cost * torch.where(options.chose("score", "static"), 1, confident)

    def _pull_arm(
        self, block: Block, span: Tensor, entropy: Tensor, deciding: Tensor, options: Options
    ) -> Tensor:
        """UCB, in a context of the span's length, the block's progress and the entropy."""
        state, bins = block.state, options.bandit_bins
        length = span.sum(1, keepdim=True)
        features = (
            bins * (length - 1) // (block.length - 1).clamp(min=1),
            bins * (block.length - block.masked.sum(1, keepdim=True)) // block.length,
            (bins * (entropy * span).sum(1, keepdim=True) / length.clamp(min=1)).long(),
        )
        context = torch.zeros_like(length)
        for feature in features:
            context = context * MAX_BINS + feature.clamp(min=0).minimum(bins - 1)
        arms = torch.cat([2 * context, 2 * context + 1], dim=1)
        tries, decisions = state.tries.gather(1, arms), state.tries.sum(1, keepdim=True) + 1
        bonus = options.bandit_explore * (decisions.log() / tries).sqrt()
        bound = torch.where(tries > 0, state.rewards.gather(1, arms) / tries + bonus, math.inf)
        verify = bound[:, 1:] >= bound[:, :1]
        state.arm = torch.where(deciding, 2 * context + verify, state.arm)
        return verify

    def defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        usual = {"estimator_param": 0.05} if given.get("estimator") == "margin" else {}
        return usual | {"causal_cache": self.model.pattern.is_causal_model}

    def check(self, values: Mapping[str, Any]) -> None:
        if self.model.bidirectional:
            raise ValueError(
                "s2d2 verifies drafts in a model's causal mode, and a bidirectional model "
                "has none. Use a block-causal model such as SDAR, or another policy."
            )
        if self.model.pattern.is_causal_model and not values["causal_cache"]:
            raise ValueError("causal_cache must be true: this model's finished tokens are causal.")
        if values["score_on"] <= values["score_off"]:
            raise ValueError("score_on must be greater than score_off.")

    def max_steps(self, values: Mapping[str, Any], length: int) -> int:
        return length + super().max_steps(values, length)

    def passes(self, values: Mapping[str, Any]) -> Passes:
        exact = {"router": "always", "causal_cache": True, "greedy_accept": "match"}
        exact |= {"tokens_per_step": 1, "tempering": 1, "edit_threshold": 1}
        return Passes(
            causal_output=all(values[name] == value for name, value in exact.items()),
            verifies=True,
            resamples_greedy=values["greedy_accept"] == "ratio",
            causal_cache=values["causal_cache"],
            causal_draft=values["causal_draft"],
        )
