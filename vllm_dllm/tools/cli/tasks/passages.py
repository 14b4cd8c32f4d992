"""Cut a text file into passages, and blank a share of each."""

import random
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from vllm_dllm.tools.cli.answers import Passage

_LONGEST_RUN = 4  # of blanked words
_PHRASE = 8  # words in a row, which two passages hardly share by chance


def read_words(path: Path) -> list[str]:
    """How the lines were wrapped leaves no trace."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    text = text.replace("\ufeff", "")  # files that were joined keep their byte-order marks
    text = re.sub(r"(?<=\w-)[ \t]*\n[ \t]*(?=\w)", "", text)  # a line can end within "well-known"
    return unicodedata.normalize("NFC", text).split()


def passages_of(
    words: list[str], tokenizer: Any, most_tokens: int, share: float, seed: int
) -> Iterator[Passage]:
    """Leaves out those that the model could not restore, as when they spell a special token."""

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    length_of = cache(lambda piece: len(encode(piece)))
    for pieces in _unrepeated(_cut(words, length_of, most_tokens)):
        text = "".join(pieces)
        # A passage's blanks do not depend on which others were taken.
        hidden = _hidden(list(map(length_of, pieces)), share, random.Random(f"{seed} {text}"))
        parts: list[str | int] = []
        tokens: list[int] = []
        for is_blank, run in groupby(zip(hidden, pieces, strict=True), lambda pair: pair[0]):
            own = encode(part := "".join(piece for _, piece in run))
            parts.append(len(own) if is_blank else part)
            tokens += own
        read = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if tokens == encode(text) and read == text:
            yield Passage(text, parts, len(tokens))


def _cut(words: list[str], length_of: Callable[[str], int], most: int) -> Iterator[list[str]]:
    """Each word but a passage's first has its space before it, as tokens do."""
    pieces: list[str] = []
    length = 0
    for word in words:
        if pieces and length + length_of(f" {word}") > most:
            yield pieces
            pieces, length = [], 0
        pieces.append(f" {word}" if pieces else word)
        length += length_of(pieces[-1])
    if 2 * length >= most:
        yield pieces


def _unrepeated(passages: Iterator[list[str]]) -> Iterator[list[str]]:
    """Text that comes twice is seldom cut at the same words, so phrases are compared."""
    seen: set[int] = set()
    for pieces in passages:
        words = [piece.strip() for piece in pieces]
        starts = range(max(1, len(words) - _PHRASE + 1))
        phrases = {hash(tuple(words[start : start + _PHRASE])) for start in starts}
        if len(words) > 1 and 2 * len(phrases & seen) <= len(phrases):
            yield pieces
        seen |= phrases


def _hidden(lengths: list[int], share: float, rng: random.Random) -> list[bool]:
    """Which words to blank. Runs touch only if the share cannot be reached otherwise."""
    count, left = len(lengths), round(share * sum(lengths))
    hidden: set[int] = set()
    for may_touch in (False, True):
        for start in rng.sample(range(count), count):
            run: set[int] = set()
            for word in range(start, min(count, start + rng.randint(1, _LONGEST_RUN))):
                near = {word} if may_touch else {word - 1, word, word + 1}
                if near & hidden or ((hidden or run) and lengths[word] >= 2 * left):
                    break
                run.add(word)
                left -= lengths[word]
            hidden |= run
    return [word in hidden for word in range(count)]
