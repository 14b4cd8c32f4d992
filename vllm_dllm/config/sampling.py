"""The part of a request's sampling parameters that turns logits into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()  # banned until min_tokens
    ends_at: tuple[int, ...] = ()  # the stop ids that `ignore_eos` leaves in force
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    allowed_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()

    @classmethod
    def from_params(cls, params: Any, fallback_seed: int = 0) -> "Sampling":
        """`params` is one of vLLM's SamplingParams."""
        others = params.stop_token_ids if params.ignore_eos else sorted(params.all_stop_token_ids)
        ends_at = dict.fromkeys([params.eos_token_id, *others])
        return cls(
            temperature=params.temperature,
            min_p=params.min_p,
            top_k=params.top_k,
            top_p=params.top_p,
            seed=fallback_seed if params.seed is None else params.seed,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens,
            stop_ids=tuple(params.all_stop_token_ids),
            ends_at=tuple(token for token in ends_at if token is not None),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            allowed_ids=params.allowed_token_ids or None,
            bad_words=params.bad_words_token_ids or (),
        )

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def adjusts_logits(self) -> bool:
        bans = self.min_tokens or self.allowed_ids or self.bad_words
        return bool(self.logit_bias or bans or self.penalises)

    def allowed(self, vocab_size: int) -> np.ndarray:
        """[vocab_size]: the tokens that `allowed_ids` and the one-token bad words leave."""
        allowed = np.full(vocab_size, self.allowed_ids is None)
        allowed[[token for token in self.allowed_ids or () if 0 <= token < vocab_size]] = True
        allowed[[word[0] for word in self.bad_words if len(word) == 1]] = False
        return allowed


def is_constrained(params: Any) -> bool:
    """Whether a request's answer needs checking. A bad word of one token is simply banned."""
    structured, words = params.structured_outputs, params.bad_words_token_ids or ()
    has_grammar = structured is not None and not structured.all_constraints_none()
    return has_grammar or any(len(word) > 1 for word in words)
