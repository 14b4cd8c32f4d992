"""Decode one request, block by block."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.reference.asrd import ASRD
from vllm_dllm.reference.baselines import Fixed, ReferencePolicy, Threshold
from vllm_dllm.reference.block import Block
from vllm_dllm.reference.dico import DiCo
from vllm_dllm.reference.guess import Guesser
from vllm_dllm.reference.passes import Backbone, BidirectionalPasses, BlockCausalPasses
from vllm_dllm.reference.s2d2 import S2D2

POLICIES: dict[str, type[ReferencePolicy]] = {
    "fixed": Fixed,
    "threshold": Threshold,
    "asrd": ASRD,
    "dico": DiCo,
    "s2d2": S2D2,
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
) -> Decoded:
    """`options` has a value for every option, as `DecodingDefaults.resolve` gives them."""
    guesser = Guesser(model, sampling, len(prompt), options["confidence_from"])
    if suffix:  # the canvas is exactly the gap before it
        context, options = len(prompt) + max_tokens, {**options, "canvas": max_tokens}
    steps = []
    for snapshot in _denoise(network, guesser, prompt, options, max_tokens, context, suffix):
        steps.append(snapshot)
        guesser.step += 1
        final = [t for t in snapshot.tokens[len(prompt) : snapshot.final] if t is not None]
        for count, token in enumerate(final, start=1):
            if token in stop_ids or count == max_tokens:
                return Decoded(final[:count], steps)
    raise ValueError("The prompt and max_tokens do not fit the context.")


def _denoise(
    network: Backbone,
    guesser: Guesser,
    prompt: list[int],
    options: Mapping[str, Any],
    max_tokens: int,
    context: int,
    suffix: Sequence[int],
) -> Iterator[Snapshot]:
    model, size, known = guesser.model, options["block_length"], list(prompt)
    policy = POLICIES[options["decoding"]](options)
    passes = (BidirectionalPasses if model.bidirectional else BlockCausalPasses)(
        network, model, options
    )
    passes.suffix = list(suffix)
    first = len(prompt) if model.bidirectional else len(prompt) // size * size
    starts = range(first, len(prompt) + max_tokens, size)
    for start in starts:
        end = min(start + size, context)
        canvas = range(start, end)
        if model.bidirectional:
            reach = min(starts[-1] + size, start + max(options["canvas"], size), context)
            canvas = range(len(prompt), reach)
        passes.begin_block(known, start, canvas.stop)
        if isinstance(passes, BlockCausalPasses) and model.shifted and len(known) == start:
            known.append(guesser.guess(network.lm_head(passes.last_written), start).candidate)
            yield Snapshot(list(known), len(known))
        for sub_start in range(start, end, options["sub_block"]):
            span = range(sub_start, min(sub_start + options["sub_block"], end))
            if span.stop <= len(known):
                continue
            block = Block(passes, guesser, known, span, end, canvas)
            for _ in policy.decode(block):
                shown = [None if i in block.masked else t for i, t in enumerate(block.tokens)]
                final = min(block.masked | block.pending, default=block.length)
                yield Snapshot([*known[:sub_start], *shown], sub_start + final)
            known = known[:sub_start] + block.tokens
