"""The policy interface.

A policy is a tensor program over all requests that chose it. Shapes are [requests, width]
unless noted, where width is the longest block among them. It must not read the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels.noise import Purpose, noise_key, nth_uniform
from vllm_dllm.policies.options import Option, Options


@dataclass(frozen=True)
class Field:
    """A piece of state that the engine keeps on the device for each request."""

    dtype: torch.dtype
    initial: float = 0
    size: int | tuple[int | None, ...] | None = None
    """Columns. None gives one for each position of the block. A tuple adds more dimensions."""
    outlives_block: bool = False

    @property
    def columns(self) -> int | None:
        return self.size[0] if isinstance(self.size, tuple) else self.size

    def shape(self, width: int) -> tuple[int, ...]:
        """For one request whose block is `width` wide."""
        deeper = self.size[1:] if isinstance(self.size, tuple) else ()
        return tuple(size or width for size in (self.columns, *deeper))


@dataclass
class Block:
    """The positions being decoded. A position is masked, pending or final."""

    tokens: Tensor
    masked: Tensor
    pending: Tensor  # filled, but not streamed yet: the policy may still change it
    answer: Tensor  # false on the prompt's tail, and on padding past `length`
    span: Tensor  # masked positions that hold a draft for the next pass to verify
    state: SimpleNamespace  # the policy's `fields`, by name
    # The rest is [requests, 1].
    start: Tensor  # the position of column 0 in the sequence
    length: Tensor
    filled_before: Tensor  # canvas positions before this block
    canvas_length: Tensor
    greedy: Tensor
    seed: Tensor
    step: Tensor  # steps that the request has taken
    shadowed: Tensor = None  # type: ignore[assignment]
    """[requests, width]: filled positions that are predicted from a mask, blind to their token."""

    def __post_init__(self) -> None:
        if self.shadowed is None:
            self.shadowed = torch.zeros_like(self.masked)

    @property
    def columns(self) -> Tensor:
        """[1, width]"""
        return torch.arange(self.tokens.size(1), device=self.tokens.device)[None]

    @property
    def filled(self) -> Tensor:
        return self.answer & ~self.masked

    def commit(self, where: Tensor, tokens: Tensor) -> None:
        self.tokens = torch.where(where, tokens, self.tokens)
        self.masked = self.masked & ~where

    def remask(self, where: Tensor) -> None:
        self.masked = self.masked | where

    def uniform(self, draw: int = 0) -> Tensor:
        """[requests, width] random numbers in (0, 1). Each depends only on the request's seed, its
        step, the position and `draw`, so give each use within a step a `draw` of its own."""
        return nth_uniform(self.noise_key(Purpose.POLICY), draw)

    def noise_key(self, purpose: Purpose) -> Tensor:
        return noise_key(self.seed, self.step, self.start + self.columns, purpose)


@dataclass
class Prediction:
    """One forward pass, at the positions that `Policy.reads` asked for. Elsewhere 0."""

    top: Tensor  # the token with the largest logit
    candidate: Tensor  # the drawn token; after a verify pass, what replaces a rejected draft
    confidence: Tensor  # the candidate's probability
    entropy: Tensor  # in nats
    margin: Tensor  # between the two largest probabilities
    logit_margin: Tensor
    draft_ratio: Tensor  # after a verify pass: P(draft) when verified / P(draft) when drafted
    # [requests, width, k], the likeliest first, for a policy that sets `wants_top_k`.
    top_tokens: Tensor | None = None
    top_probabilities: Tensor | None = None
    token_probability: Tensor | None = None  # of the token that stands there, if asked for
    divergence: Tensor | None = None  # KL(this step || the one before), in nats, if asked for


@dataclass(frozen=True)
class Passes:
    """What a request asks of the forward passes, beyond plain denoising."""

    verifies: bool = False  # its steps may set `Block.span`
    resamples_greedy: bool = False  # verify by rejection sampling at temperature 0 too
    causal_cache: bool = False  # finished tokens are cached with left-to-right attention
    causal_draft: bool = False  # while drafting, positions before the first mask see only leftwards
    causal_output: bool = False  # the answer is the causal model's own, whatever is drafted


class Policy(ABC):
    options: ClassVar[Mapping[str, Option]] = {}
    fields: ClassVar[Mapping[str, Field]] = {}
    phases: ClassVar[tuple[str, ...]] = ()
    """Names for the values of `phase`, which metrics and traces show."""
    wants_top_k: ClassVar[int] = 0
    """How many of each position's likeliest tokens the prediction should list."""
    wants_token_probability: ClassVar[bool] = False
    wants_divergence: ClassVar[bool] = False

    def __init__(self, model: ModelTraits) -> None:
        self.model = model

    @abstractmethod
    def step(self, block: Block, prediction: Prediction, options: Options) -> None:
        """Update `block`. The block is finished once no position is masked or pending."""

    def reads(self, block: Block) -> Tensor:
        """The positions whose logits the next step needs. A new block reads its masks."""
        return block.masked | block.pending

    def embed(
        self, block: Block, embeds: Tensor, lookup: Callable[[Tensor], Tensor], options: Options
    ) -> Tensor:
        """Alter the block's [requests, width, hidden] float32 input embeddings."""
        return embeds

    def phase(self, block: Block) -> Tensor:
        """[requests, 1]: the phase of the step just taken. Called only if there are `phases`."""
        raise NotImplementedError

    def marks(self, block: Block) -> Mapping[str, Tensor]:
        """Positions to highlight in a trace, by name. Called only while tracing."""
        return {}

    def defaults(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Defaults that depend on the options that one request was given."""
        return {}

    def check(self, values: Mapping[str, Any]) -> None:  # noqa: B027
        """Raise ValueError if one request's options do not fit each other or the model."""

    def max_steps(self, values: Mapping[str, Any], length: int) -> int:
        """The most steps that a block of `length` positions can take."""
        return length

    def step_temperature(self, values: Mapping[str, Any], step: int) -> float:
        """What the logits are divided by at a block's `step`, counted from 0. All of `Prediction`
        comes after that, and so does the request's own temperature."""
        return 1.0

    def shadow_rows(self, values: Mapping[str, Any]) -> Literal["apart", "together"] | None:
        """How a request's steps use `block.shadowed`, or None if they never set it. Shadows cost
        rows.

        `apart` gives each shadowed position a mask of its own, which no other row sees. `together`
        gives every position of the block one, and they see each other.
        """
        return None

    def passes(self, values: Mapping[str, Any]) -> Passes:
        return Passes()
