"""Decode one request, block by block."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.reference.asrd import ASRD
from vllm_dllm.reference.baselines import Fixed, ReferencePolicy, Threshold
from vllm_dllm.reference.block import Block
from vllm_dllm.reference.dico import DiCo
from vllm_dllm.reference.guess import Guesser
from vllm_dllm.reference.noisy_passes import NoisyPasses
from vllm_dllm.reference.passes import Backbone, BidirectionalPasses, BlockCausalPasses, Passes
from vllm_dllm.reference.renoise import Renoise
from vllm_dllm.reference.repair import Grammar, Repair
from vllm_dllm.reference.s2d2 import S2D2, Texts, gives_causal_output

POLICIES: dict[str, type[ReferencePolicy]] = {
    "fixed": Fixed,
    "threshold": Threshold,
    "asrd": ASRD,
    "dico": DiCo,
    "s2d2": S2D2,
    "renoise": Renoise,
}


class Snapshot(NamedTuple):
    """The sequence after a forward pass, up to the end of the block being decoded."""

    tokens: list[int | None]  # None is a mask
    final: int  # the length of the prefix that can no longer change


class Decoded(NamedTuple):
    tokens: list[int]
    steps: list[Snapshot]


@torch.inference_mode()
def generate(
    network: Backbone,
    model: ModelTraits,
    prompt: list[int],
    options: Mapping[str, Any],
    sampling: Sampling,
    max_tokens: int,
    stop_ids: Collection[int] = (),
    context: int = 1 << 30,
    suffix: Sequence[int] = (),
    grammar: Grammar | None = None,
    texts: Texts | None = None,
    blanks: Sequence[int | None] = (),
) -> Decoded:
    """`options` has a value for every option, as `DecodingDefaults.resolve` gives them.
    `blanks` has each position's fixed token, or None."""
    sampling = replace(sampling, ends_at=tuple(stop_ids))
    guesser = Guesser(model, sampling, prompt, options["confidence_from"])
    suffix = [*suffix, *model.closing_ids]
    if suffix or (blanks and model.bidirectional):  # the canvas is exactly the answer
        context, options = len(prompt) + max_tokens, {**options, "canvas": max_tokens}
    if len(prompt) + max_tokens > context:
        raise ValueError("The prompt and max_tokens do not fit the context.")
    if model.pattern.is_causal_model and gives_causal_output(options):
        options = {**options, "block_length": 1, "sub_block": 1}  # drafts change no step
    repair = Repair(model, sampling, max_tokens, grammar, not options.get("causal_cache"))
    decoder = _Decoder(network, guesser, options, len(prompt) + max_tokens, context, suffix)
    fixed = {len(prompt) + i: token for i, token in enumerate(blanks) if token is not None}
    decoder.passes.fixed, steps = fixed, []

    def with_fixed_text(answer: list[int]) -> list[int]:
        while (position := len(prompt) + len(answer)) in fixed:
            answer = [*answer, fixed[position]]
        return answer

    answer = with_fixed_text([])

    def in_order() -> bool:
        return bool(texts and not repair.begun and texts.are_repeated_by(answer))

    while not repair.has_ended(answer):
        for snapshot in decoder.sub_block_after(prompt + answer, in_order()):
            steps.append(snapshot)
            guesser.step += 1
            final = [t for t in snapshot.tokens[len(prompt) : snapshot.final] if t is not None]
            answer = with_fixed_text(repair.extend(answer, final[len(answer) :]))
            if repair.has_ended(answer):
                break
            if repair.begun:
                guesser.frontier = len(prompt) + len(answer), repair.allowed(answer)
            if answer != final or in_order():  # the sub-block starts again from here
                break
    return Decoded(answer, steps)


class _Decoder:
    def __init__(
        self,
        network: Backbone,
        guesser: Guesser,
        options: Mapping[str, Any],
        answer_end: int,
        context: int,
        suffix: Sequence[int],
    ) -> None:
        self.guesser, self.model, self.options = guesser, guesser.model, options
        self.policy = POLICIES[options["decoding"]](options)
        kind = BidirectionalPasses if self.model.bidirectional else BlockCausalPasses
        self.passes: Passes = kind(network, self.model, options)
        if self.model.pattern.noisy_blocks:
            self.passes = NoisyPasses(network, guesser, options)
        self.passes.suffix = list(suffix)
        self.origin = len(guesser.prompt) if self.model.pattern.blocks_follow_prompt else 0
        self.passes.origin = self.origin
        size, self.answer_end = options["block_length"], answer_end
        self.end = min(self._floor(answer_end - 1, size) + size, context)
        if self.model.pattern.noisy_blocks:
            self.answer_end = self.end
        self.is_causal = self.model.pattern.is_causal_model and gives_causal_output(options)
        self.block_start: int | None = None

    def _floor(self, position: int, size: int) -> int:
        return position - (position - self.origin) % size

    def sub_block_after(self, known: list[int], in_order: bool) -> Iterator[Snapshot]:
        passes, guesser, size = self.passes, self.guesser, self.options["block_length"]
        start = self._floor(len(known), size)
        end = min(start + size, self.end)
        canvas = range(start, end)
        if self.model.bidirectional:
            canvas = range(self.origin, min(self.end, start + max(self.options["canvas"], size)))
        if start != self.block_start:
            self.block_start = start
            passes.begin_block(known, start, canvas.stop)
        opens_block = self.model.pattern.opens_blocks and len(known) == start
        if isinstance(passes, BlockCausalPasses) and (opens_block or in_order or self.is_causal):
            hidden, said = passes.next_token(known), known[len(guesser.prompt) :]
            token = guesser.guess(passes.network.lm_head(hidden), len(known), said).candidate
            yield Snapshot([*known, token], len(known) + 1)
            return

        sub_start = self._floor(len(known), self.options["sub_block"])
        span = range(sub_start, min(sub_start + self.options["sub_block"], end, self.answer_end))
        block = Block(passes, guesser, known, span, end, canvas)
        for _ in self.policy.decode(block):
            if guesser.frontier:
                block.commit_frontier(guesser.frontier[0] - sub_start)
            shown = [None if i in block.masked else t for i, t in enumerate(block.tokens)]
            final = min(block.masked | block.pending, default=block.length)
            yield Snapshot([*known[:sub_start], *shown], sub_start + final)
