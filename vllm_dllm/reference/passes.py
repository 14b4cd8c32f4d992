"""One request's forward passes, with dense attention and keys in plain tensors."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.reference.model import KeysValues

Keys = list[KeysValues]


class Backbone(Protocol):
    """`DenseModel`, or what `load_network` returns."""

    @property
    def embed_tokens(self) -> Callable[[Tensor], Tensor]: ...

    @property
    def lm_head(self) -> Callable[[Tensor], Tensor]: ...

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]: ...


def _select(keys: Keys, positions: list[int]) -> Keys:
    return [(k[:, :, positions], v[:, :, positions]) for k, v in keys]


def joined(past: Keys | None, written: Keys) -> Keys:
    if past is None:
        return written
    return [
        (torch.cat([old[0], new[0]], 2), torch.cat([old[1], new[1]], 2))
        for old, new in zip(past, written, strict=True)
    ]


class Passes:
    """`tokens` always runs from the prompt's start to the block's end, masks included."""

    def __init__(self, network: Backbone, model: ModelTraits, options: Mapping[str, Any]) -> None:
        self.network, self.model, self.options = network, model, options
        self.keys: Keys | None = None
        self.start = self.end = 0  # of the block, and of the canvas
        self.origin = 0  # blocks are counted from here
        self.suffix: list[int] = []
        self.fixed: Mapping[int, int] = {}  # the tokens that `blanks` gives, by position
        self.was_stale = False  # the last draft read a bidirectional model's cache
        # The last draft's keys, and their positions.
        self._attended: tuple[Keys, list[int]] = [], []

    def embed(self, tokens: list[int], first: int = 0) -> Tensor:
        """`first` is the position of the first of them."""
        return self.network.embed_tokens(torch.tensor(tokens))

    def up_to(self, tokens: list[int], end: int) -> list[int]:
        """`tokens`, and then masks or fixed text."""
        return tokens + [self.fixed.get(at, self.model.mask_id) for at in range(len(tokens), end)]

    def begin_block(self, tokens: list[int], start: int, canvas_end: int) -> None:
        self.start, self.end = start, canvas_end

    def draft(self, tokens: list[int], embeds: Mapping[int, Tensor], first_mask: int) -> Tensor:
        """Row i of the result is the hidden state that predicts the block's position i."""
        raise NotImplementedError

    def remember(self, hidden: Tensor | None) -> None:
        """What predicted the block in this step, or None when a block begins."""

    def shadow(self, tokens: list[int], position: int) -> Tensor:
        """After `draft`: the hidden state that predicts `position` if a mask stands there. Every
        other position keeps the keys that it had in that pass."""
        first, (keys, positions) = position - self.model.shifted, self._attended
        others = [i for i, other in enumerate(positions) if not first <= other <= position]
        rows = [*tokens[:position], self.model.mask_id]
        if self.model.pattern.causal_blocks:
            others, rows = list(range(first)), rows[: first + 1]
        return self._run(rows, first, _select(keys, others))[0][0]

    def _run(
        self,
        tokens: list[int],
        first: int,
        past: Keys | None,
        sees: Tensor | None = None,  # [rows, rows]; every row sees all of the past
        embeds: Mapping[int, Tensor] | None = None,
    ) -> tuple[Tensor, Keys]:
        """Run `tokens[first:]`."""
        inputs = self.embed(tokens[first:], first)
        for position, embedding in (embeds or {}).items():
            inputs[position - first] = embedding
        if sees is not None:
            kept = past[0][0].size(2) if past else 0
            sees = torch.cat([sees.new_ones(len(sees), kept), sees], dim=1)[None, None]
        positions = torch.arange(first, len(tokens))
        hidden, keys = self._forward(inputs[None], positions[None], sees, past)
        return hidden[0], keys

    def _forward(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]:
        return self.network(embeds, positions, mask, past)


class BidirectionalPasses(Passes):
    def begin_block(self, tokens: list[int], start: int, canvas_end: int) -> None:
        super().begin_block(tokens, start, canvas_end)
        self.keys = None

    def draft(self, tokens: list[int], embeds: Mapping[int, Tensor], first_mask: int) -> Tensor:
        canvas = self.up_to(tokens, self.end) + self.suffix
        first, cache = self.start - self.model.shifted, self.options["cache"]
        self.was_stale = cache != "none" and self.keys is not None
        if cache == "none" or self.keys is None:
            hidden, self.keys = self._run(canvas, 0, None, embeds=embeds)
            self._attended = self.keys, [*range(len(canvas))]
            return hidden[first:]
        stale = [*range(first), *(range(len(tokens), len(canvas)) if cache == "dual" else [])]
        rows = tokens if cache == "dual" else canvas
        hidden, keys = self._run(rows, first, past := _select(self.keys, stale), embeds=embeds)
        self._attended = joined(past, keys), [*stale, *range(first, len(rows))]
        return hidden


class BlockCausalPasses(Passes):
    last_written: Tensor  # on a shifted model, it predicts the block's first position

    def begin_block(self, tokens: list[int], start: int, canvas_end: int) -> None:
        """Write all that precedes the block, from its final tokens."""
        if start > self.start:
            is_causal = self.options.get("causal_cache") or self.model.pattern.is_causal_model
            size = 1 if is_causal else self.options["block_length"]
            block = (torch.arange(self.start, start) - self.origin) // size
            hidden, keys = self._run(tokens[:start], self.start, self.keys, block <= block[:, None])
            self.keys, self.last_written = joined(self.keys, keys), hidden[-1]
        super().begin_block(tokens, start, canvas_end)

    def draft(self, tokens: list[int], embeds: Mapping[int, Tensor], first_mask: int) -> Tensor:
        at, sees = torch.arange(self.start, len(tokens)), None
        if self.model.pattern.causal_blocks:
            sees = at <= at[:, None]
        elif self.options.get("causal_draft"):
            sees = (at <= at[:, None]) | (at[:, None] >= first_mask)
        hidden, keys = self._run(tokens, self.start, self.keys, sees, embeds)
        self._attended = joined(self.keys, keys), [*range(len(tokens))]
        return hidden.roll(1, 0) if self.model.shifted else hidden

    def next_token(self, tokens: list[int]) -> Tensor:
        """The hidden state with which the model, at block size one, continues `tokens`."""
        if self.model.pattern.shifts_tokens and len(tokens) == self.start:
            return self.last_written
        rows = tokens if self.model.pattern.shifts_tokens else [*tokens, self.model.mask_id]
        at = torch.arange(self.start, len(rows))
        return self._run(rows, self.start, self.keys, at <= at[:, None])[0][-1]
