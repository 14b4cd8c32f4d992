"""End an infill where its gap is full.

The model gets a gap as long as `max_tokens`, which is usually too long. Once it has written what
was missing, it goes on with the suffix. So the suffix acts as a stop string.
"""

from typing import Any

MATCHED_TOKENS = 6
"""The answer has reached its suffix once it repeats this many of the suffix's first tokens. Fewer
count only where the answer ends, since a gap may well hold a bracket or a line's start."""


class GapDetokenizer:
    """Wraps one of vLLM's detokenizers. As with a stop string, only the text is cut."""

    def __init__(self, inner: Any, opening: str, is_whole: bool, max_tokens: int) -> None:
        """`opening` is the text of the suffix's first tokens. If it `is_whole`, they are few."""
        self._inner, self._opening, self._is_whole = inner, opening, is_whole
        self._max_tokens, self._own_buffer = max_tokens, inner.stop_buffer_length
        self._start = 0  # no repeat of the suffix can begin before this character

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        inner = self._inner
        for count, token in enumerate(new_token_ids, start=1):
            is_end = stop_terminated and count == len(new_token_ids)
            stop = inner.update([token], is_end)
            text = inner.output_text + (stop or "") * (not inner.include_stop_str_in_output)
            if inner.num_output_tokens() <= inner.min_tokens:
                self._start = len(text)
            while not self._may_repeat(text[self._start :]):
                self._start += 1
            repeated = text[self._start :]
            is_last = is_end or stop or inner.num_output_tokens() >= self._max_tokens
            is_certain = len(repeated) >= len(self._opening) and not self._is_whole
            if repeated and (is_last or is_certain):
                inner.output_text = inner.output_text[: self._start]
                return stop or repeated
            if stop:
                return stop
            inner.stop_buffer_length = max(self._own_buffer, len(repeated))
        return None

    def _may_repeat(self, tail: str) -> bool:
        if self._opening.startswith(tail):
            return True
        return tail.startswith(self._opening) and not self._is_whole


def cut_at_suffix(detokenizer: Any, tokenizer: Any, suffix: list[int], max_tokens: int) -> Any:
    """Blank tokens are not counted, since indentation repeats by itself."""
    matched = length = 0
    while length < len(suffix) and matched < MATCHED_TOKENS:
        matched += bool(tokenizer.decode(suffix[length : length + 1]).strip())
        length += 1
    opening = tokenizer.decode(suffix[:length]).rstrip("\ufffd")  # it may end inside a character
    return GapDetokenizer(detokenizer, opening, matched < MATCHED_TOKENS, max_tokens)
