"""An index of a text by its runs of tokens, so that finding a match does not read the whole text.

Each position is filed under a hash of the `run` tokens before it. The index is two rows as long as
the text: the last position under each hash, and for each position the one before it under the same
hash. Position 0 has no tokens before it, so 0 ends such a list.
"""

import numpy as np

from vllm_dllm.model_executor.compiled import compiled

LONGEST_MATCH = 32
INDEX_ROWS = 2
_LAST, _BEFORE = range(INDEX_ROWS)


@compiled
def build(index: np.ndarray, text: np.ndarray, run: int) -> None:
    for bucket in range(len(text)):
        index[_LAST, bucket] = 0
    for at in range(run, len(text)):
        bucket = _hash(text, at, run) % len(text)
        index[_BEFORE, at], index[_LAST, bucket] = index[_LAST, bucket], at


@compiled
def best_match(
    index: np.ndarray, text: np.ndarray, run: int, answer: np.ndarray
) -> tuple[int, int]:
    """The position that follows the most of the answer's last tokens, and how many those are, or
    two zeros if they are fewer than `run`. Ties go to the position nearest the answer's own length,
    and then to the earlier one."""
    best = longest = 0
    if len(answer) < run or len(text) <= run:
        return best, longest
    at = int(index[_LAST, _hash(answer, len(answer), run) % len(text)])
    while at:
        matched, most = 0, min(at, len(answer), LONGEST_MATCH)
        while matched < most and text[at - 1 - matched] == answer[len(answer) - 1 - matched]:
            matched += 1
        as_near = abs(at - len(answer)) <= abs(best - len(answer))
        if matched >= run and (matched > longest or (matched == longest and as_near)):
            best, longest = at, matched
        at = int(index[_BEFORE, at])
    return best, longest


@compiled
def _hash(tokens: np.ndarray, end: int, run: int) -> int:
    hashed = 0
    for position in range(end - run, end):
        hashed = (hashed + tokens[position]) * 1_000_003 % 2_147_483_647
    return hashed
