"""A request's checked settings, as they travel from the front end to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_dllm.scheduler.layout import Layout
from vllm_dllm.scheduler.scoring import Scoring

_KEY = "vllm_dllm"


@dataclass(frozen=True)
class DecodingParams:
    layout: Layout
    values: Mapping[str, Any]
    """Every decoding option. The scheduler carries them for the worker."""
    suffix: Sequence[int] = ()
    blanks: Sequence[int] = ()
    """If it has the key `blanks`: each position's fixed token, or NONE where it is open."""
    live: bool = False
    """Its report carries the open block after every pass."""
    customer: str = ""
    """The same for all the answers of one client's request, which the scheduler treats as one."""
    alias: str = ""
    """The alias that the request named as its model, if any."""
    scoring: Scoring | None = None
    """The given text that the request scores, before it generates or in place of that."""
    lookahead: int = 0
    """The most guesses that the request gets in a pass, or AUTO."""
    prediction: Sequence[int] = ()
    """The text that the client expects as the answer: OpenAI's `prediction`."""
    takes_drafts: bool = False
    """Its output is the causal model's own whatever is drafted, and it has a source of drafts: its
    prediction, its prompt, or masks that were trained to draft."""
    repeats_prompt: bool = False
    """Drafts may be copied from its prompt."""
    constrained: bool = False
    """It has a grammar, or a bad word of several tokens."""
    slow_grammar: bool = False
    """Its grammar takes long to compile, so it must not hold up the compiling of others."""

    @property
    def looks_ahead(self) -> bool:
        return bool(self.lookahead or self.takes_drafts)

    @property
    def stats_key(self) -> str:
        """What the request's events are counted under: `policy`, or `policy@alias`."""
        policy = self.values["decoding"]
        return f"{policy}@{self.alias}" if self.alias else policy

    def as_extra_args(self) -> dict[str, Any]:
        scoring = self.scoring and dict(vars(self.scoring))
        return {_KEY: {**vars(self), "layout": dict(vars(self.layout)), "scoring": scoring}}

    @staticmethod
    def suffix_of(sampling_params: Any) -> list[int]:
        """Empty for a request to any other model."""
        stored = (sampling_params.extra_args or {}).get(_KEY)
        return list(stored.get("suffix", ())) if isinstance(stored, dict) else []

    @classmethod
    def of(cls, sampling_params: Any) -> "DecodingParams":
        stored = sampling_params.extra_args[_KEY]
        scoring = stored["scoring"] and Scoring(**stored["scoring"])
        return cls(**{**stored, "layout": Layout(**stored["layout"]), "scoring": scoring})
