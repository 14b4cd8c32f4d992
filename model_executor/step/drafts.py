"""The tokens that a left-to-right request assumes, so that one pass can verify many of them.

They come from a text that its answer repeats, or else from the masks of its last DRAFT window. A
draft is right if it equals the token that the step draws, so no draft can change an answer.
"""

from typing import Any

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy
from vllm_dllm.model_executor.step import texts
from vllm_dllm.model_executor.step.windows import Cursors


@compiled
def goes_in_order(cursors: Cursors, slot: int, known: int) -> bool:
    """Whether the step after `known` tokens predicts one token, left to right, and takes drafts."""
    request = cursors.requests[slot]
    if not request.follows_text or cursors.progress[slot].under_repair:
        return False
    return request.drafts > 0 or len(texts.continuation(cursors, slot, known)) > 0


@compiled
def in_hand(cursors: Cursors, slot: int, known: int) -> np.ndarray:
    """The drafts for the positions from `known` on."""
    text = texts.continuation(cursors, slot, known)
    if len(text):
        return text[:-1]  # no step of the same pass would follow the last
    at, own = cursors.progress[slot], cursors.drafts[slot]
    if not at.drafts_start <= known < at.drafts_end:
        return own[:0]
    for position in range(at.drafts_start, known):
        if own[position - at.drafts_start] != cursors.history[slot, position]:
            return own[:0]
    return own[known - at.drafts_start : at.drafts_end - at.drafts_start]


@compiled
def wants_more(request: Any, drafts_in_hand: int) -> bool:
    """Whether to end the request's windows with a DRAFT window, which is of use only if every draft
    in hand passes. That is likely for the few drafts of a model with causal blocks, and not for the
    many of a bidirectional block."""
    return request.drafts > 0 and (request.causal_blocks > 0 or not drafts_in_hand)


@compiled
def keep(cursors: Cursors, window: Any, tokens: np.ndarray) -> None:
    """Store the `tokens` that a DRAFT `window` gave, for the next pass to verify."""
    at = cursors.progress[window.slot]
    at.drafts_start, at.drafts_end = window.sub_start, window.sub_end
    copy(tokens[: window.sub_end - window.sub_start], cursors.drafts[window.slot])
