"""The key `blanks`: an answer as a list of fixed texts and of counts of open positions."""

from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from vllm_dllm.scheduler.geometry import NONE
from vllm_dllm.scheduler.layout import Layout

BLANKS = "blanks"
_EXAMPLE = '[" Paris is in", 1, "."]'


@dataclass(frozen=True)
class Blanks:
    tokens: list[int]  # NONE at an open position
    item_ends: list[int]

    @classmethod
    def parse(cls, items: Any, tokenize: Callable[[str, str], list[int]], context: int) -> "Blanks":
        """`tokenize` takes a text's name, for its own errors, and the text."""
        if not isinstance(items, list | tuple):
            raise ValueError(f"blanks must be a list such as {_EXAMPLE}, not {items!r:.80}.")
        if len(items) > 2 * context:
            raise ValueError(f"blanks has {len(items)} items, and the context is {context} tokens.")
        tokens: list[int] = []
        item_ends = []
        for index, item in enumerate(items):
            name = f"blanks[{index}]"
            if isinstance(item, str):
                tokens += tokenize(name, item)
            else:
                tokens += [NONE] * min(_count(name, item), context + 1)
            if len(tokens) > context:
                raise ValueError(f"{name} goes past the context of {context} tokens.")
            item_ends.append(len(tokens))
        if NONE not in tokens:
            raise ValueError(f"blanks has no open position. Give a count, as in {_EXAMPLE}.")
        return cls(tokens, item_ends)

    @property
    def fixed_end(self) -> int:
        """The answer cannot end before this many tokens."""
        return max((i + 1 for i, token in enumerate(self.tokens) if token != NONE), default=0)

    def name_at(self, offset: int) -> str:
        return f"blanks[{bisect_right(self.item_ends, offset)}]"

    def check_room(self, room: int, context: int) -> None:
        if len(self.tokens) > room:
            raise ValueError(
                f"{self.name_at(max(0, room))} goes past the context of {context} tokens. The "
                f"answer has {len(self.tokens)}, and the prompt leaves room for {max(0, room)}."
            )

    def check_stops(self, stops: Collection[int]) -> None:
        for offset, token in enumerate(self.tokens[:-1]):
            if token in stops:
                raise ValueError(
                    f"{self.name_at(offset)} holds the stop token {token}, which would end the "
                    "answer there. Take it out, or send ignore_eos and no such stop_token_ids."
                )

    def laid_out(self, layout: Layout) -> Layout:
        fixed = len(self.tokens) - self.tokens.count(NONE)
        return replace(layout, fixed_length=fixed, fixed_opening=self.tokens.index(NONE))


def _count(name: str, item: Any) -> int:
    is_whole = type(item) is int or (type(item) is float and item.is_integer())
    if not is_whole or item < 0:
        raise ValueError(f"{name} must be text, or a whole number from 0 up, not {item!r:.80}.")
    return int(item)
