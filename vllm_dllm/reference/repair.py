"""Constraints: check the final tokens left to right, and repair from the first refused one."""

from dataclasses import dataclass
from typing import Protocol

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits


class Grammar(Protocol):
    def next_tokens(self, answer: list[int]) -> set[int]:
        """Those that may follow `answer`, stop tokens included."""

    def forced_tokens(self, answer: list[int]) -> list[int]:
        """The text that must follow `answer`, as tokens."""


@dataclass
class Repair:
    model: ModelTraits
    sampling: Sampling
    max_tokens: int
    grammar: Grammar | None
    forces_text: bool
    begun: bool = False

    def allowed(self, answer: list[int]) -> set[int]:
        sampling = self.sampling
        allowed = set(sampling.allowed_ids or range(self.model.tokenizer_size))
        allowed -= {self.model.mask_id}
        if self.grammar:
            allowed &= self.grammar.next_tokens(answer)
        for *opening, last in sampling.bad_words:
            if not opening or answer[-len(opening) :] == opening:
                allowed.discard(last)
        if len(answer) < sampling.min_tokens:
            return allowed - set(sampling.stop_ids) or allowed
        return allowed

    def has_ended(self, answer: list[int]) -> bool:
        stopped = bool(answer) and answer[-1] in self.sampling.ends_at
        return stopped or len(answer) == self.max_tokens

    def extend(self, answer: list[int], proposed: list[int]) -> list[int]:
        """`answer`, the valid part of `proposed`, and under repair whatever is then forced."""
        if not proposed:
            return answer
        longer = self._with_valid(answer, proposed)
        self.begun |= len(longer) < len(answer) + len(proposed)
        while self.begun and not self.has_ended(longer) and (forced := self._forced(longer)):
            longer = self._with_valid(longer, forced)
        return longer

    def _with_valid(self, answer: list[int], proposed: list[int]) -> list[int]:
        constrained = self.grammar or self.sampling.bad_words
        for token in proposed:
            if self.has_ended(answer) or (constrained and token not in self.allowed(answer)):
                break
            answer = [*answer, token]
        return answer

    def _forced(self, answer: list[int]) -> list[int]:
        if self.grammar and self.forces_text and (text := self.grammar.forced_tokens(answer)[:-1]):
            return text
        allowed = self.allowed(answer)
        if not allowed:
            raise ValueError("No token can continue the answer.")
        if len(allowed) == 1 or allowed <= set(self.sampling.ends_at):
            return [next((end for end in self.sampling.ends_at if end in allowed), min(allowed))]
        return []
