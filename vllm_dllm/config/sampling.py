"""The part of a request's sampling parameters that turns logits into candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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

    @classmethod
    def from_params(cls, params: Any, fallback_seed: int = 0) -> "Sampling":
        """`params` is one of vLLM's SamplingParams."""
        return cls(
            temperature=params.temperature,
            min_p=params.min_p,
            top_k=params.top_k,
            top_p=params.top_p,
            seed=fallback_seed if params.seed is None else params.seed,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens,
            stop_ids=tuple(params.all_stop_token_ids),
        )
