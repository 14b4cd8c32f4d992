"""Likelihoods by their definitions, from one plain forward pass of `transformers` for each term."""

import random
from functools import cache
from itertools import permutations
from pathlib import Path
from statistics import fmean

import pytest
import torch

from vllm_dllm.decoding.defaults import decoding_defaults
from vllm_dllm.reference.transformers_model import load_network


def text(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def close_to(expected):
    return pytest.approx(expected, abs=2e-3)


class Definitions:
    def __init__(self, config):
        defaults = decoding_defaults(config)
        self.model, self.block = defaults.model, defaults.resolve({})["block_length"]
        self.network = load_network(Path(config.model_config.model))
        self.logits = cache(self._logits)

    @torch.inference_mode()
    def _logits(self, tokens, block, origin=0):
        """Row `i` predicts position `i`."""
        positions = torch.arange(len(tokens))
        blocks = (positions - origin) // block
        sees = blocks[:, None] >= blocks
        embeds = self.network.embed_tokens(torch.tensor([tokens]))
        hidden, _ = self.network(embeds, positions[None], sees[None, None], None)
        return self.network.lm_head(hidden[0]).roll(int(self.model.pattern.shifts_tokens), 0)

    def origin(self, prompt_length):
        offset = self.model.pattern.blocks_follow_prompt and not self.model.bidirectional
        return prompt_length % self.block if offset else 0

    def next_logprobs(self, before):
        unseen = max(0, self.model.mask_id)  # a model with no mask predicts from the row before
        return self.logits((*before, unseen), 1)[-1].log_softmax(-1)

    def left_to_right(self, prompt, continuation):
        text = prompt + continuation
        return sum(
            self.next_logprobs(text[:i])[text[i]].item() for i in range(len(prompt), len(text))
        )

    def masked_logprob(self, text, masked, position, guidance=0.0, prompt_length=0):
        """Earlier blocks are plain, and past the text a block holds masks."""
        block = len(text) if self.model.bidirectional else self.block
        origin, mask = self.origin(prompt_length), self.model.mask_id
        start = position - (position - origin) % block
        masked = [i for i in masked if start <= i < start + block]
        shown = [mask if i in masked or i >= len(text) else text[i] for i in range(start + block)]
        logits = self.logits(tuple(shown), block, origin)[position]
        if guidance:
            hidden = [mask] * prompt_length + shown[prompt_length:]
            logits = logits + guidance * (logits - self.logits(tuple(hidden), block)[position])
        return logits.log_softmax(-1)[text[position]].item()

    def bound(self, prompt, continuation, guidance=0.0):
        """The bound is the mean, over every order of filling a block, of the chain rule's sum."""
        text, total = prompt + continuation, 0.0
        block = len(text) if self.model.bidirectional else self.block
        for start in range(self.origin(len(prompt)), len(text), block):
            own = [i for i in range(start, start + block) if len(prompt) <= i < len(text)]
            opening = [start] if self.model.shifted and start in own else []
            orders = [[*opening, *rest] for rest in permutations(own[len(opening) :])]
            total += fmean(
                sum(
                    self.masked_logprob(text, order[step:], position, guidance, len(prompt))
                    for step, position in enumerate(order)
                )
                for order in orders
            )
        return total

    def greedy(self, prompt, length):
        """Left to right, or on a bidirectional model the most confident mask first."""
        shown, left = (
            prompt + [self.model.mask_id] * length,
            [len(prompt) + i for i in range(length)],
        )
        while left:
            logits = self.logits(tuple(shown), len(shown) if self.model.bidirectional else 1)
            confidence, tokens = logits.softmax(-1).max(-1)
            position = (
                max(left, key=confidence.__getitem__) if self.model.bidirectional else left[0]
            )
            shown[position] = tokens[position].item()
            left.remove(position)
        return shown[len(prompt) :]


def assert_prompt_logprobs(engine, cases, **asked):
    """Every other request asks. All must still answer as the reference does."""
    params = [case.params() for case in cases]
    for own in params[::2]:
        for name, value in {"prompt_logprobs": 2, **asked}.items():
            setattr(own, name, value)
    prompts = [{"prompt_token_ids": case.prompt} for case in cases]
    outputs = engine.llm.generate(prompts, params, use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        assert list(output.outputs[0].token_ids) == engine.reference(case).tokens
    first = 1 + asked.get("prompt_logprob_start", 0)
    for case, output in zip(cases[::2], outputs[::2], strict=True):
        assert output.prompt_logprobs[:first] == [None] * first
        assert len(output.prompt_logprobs) == len(case.prompt)
        for position in range(first, len(case.prompt)):
            expected = engine.definitions.next_logprobs(case.prompt[:position])
            entries, token = output.prompt_logprobs[position], case.prompt[position]
            assert set(entries) == {token, *expected.topk(2).indices.tolist()}
            assert [entry.logprob for entry in entries.values()] == close_to(
                expected[list(entries)].tolist()
            )
            assert entries[token].rank == 1 + (expected > expected[token]).sum()
