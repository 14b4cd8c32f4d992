"""The tokens that a left-to-right request assumes, so that one pass can verify many of them.

They come from a text that its answer repeats, or else from the masks of its last DRAFTING window. A
draft is right if it equals the token that the step draws, so no draft can change an answer.
"""

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy
from vllm_dllm.model_executor.step import texts
from vllm_dllm.model_executor.step.tables import Request, RequestProgress, RequestTables
from vllm_dllm.model_executor.step.windows import PassWindow
from vllm_dllm.scheduler import geometry


@compiled
def goes_in_order(tables: RequestTables, slot: int, text: np.ndarray) -> bool:
    """Whether the step after `text` predicts one token, left to right, and takes drafts."""
    request = tables.requests[slot]
    if not request.takes_drafts or tables.progress[slot].under_repair:
        return False
    return request.drafting_masks > 0 or len(texts.continuation(tables, slot, text)) > 0


@compiled
def in_hand(tables: RequestTables, slot: int) -> np.ndarray:
    """The drafts for the positions after the known ones."""
    at, own = tables.progress[slot], tables.drafts[slot]
    if not at.in_order:
        return own[:0]
    repeated = texts.continuation(tables, slot, tables.history[slot, : at.known])
    if len(repeated):
        return repeated[:-1]  # no step of the same pass would follow the last
    if not at.drafts_start <= at.known < at.drafts_end:
        return own[:0]
    for position in range(at.drafts_start, at.known):
        if own[position - at.drafts_start] != tables.history[slot, position]:
            return own[:0]
    return own[at.known - at.drafts_start : at.drafts_end - at.drafts_start]


@compiled
def move_past_one(at: RequestProgress) -> None:
    at.kept, at.known, at.steps_taken = at.known, at.known + 1, at.steps_taken + 1


@compiled
def wants_more(request: Request, drafts_in_hand: int) -> bool:
    """Whether to end the request's windows with a DRAFTING one, which is of use only if every draft
    in hand passes. That is likely for the few drafts of a model with causal blocks, and not for the
    many of a bidirectional block."""
    return request.drafting_masks > 0 and (request.causal_blocks > 0 or not drafts_in_hand)


@compiled
def place_drafting(
    window: PassWindow, tables: RequestTables, slot: int, at: RequestProgress
) -> None:
    """Make a blank `window` the DRAFTING one that follows `at`."""
    request = tables.requests[slot]
    geometry.place_drafting(window, request, at.known)
    window.slot, window.state_row, window.policy = slot, slot, request.policy
    window.step, window.rows = at.steps_taken, geometry.count_rows(window)


@compiled
def keep(tables: RequestTables, window: PassWindow, tokens: np.ndarray) -> None:
    """Store the `tokens` that a DRAFTING `window` gave, for the next pass to verify."""
    at = tables.progress[window.slot]
    at.drafts_start, at.drafts_end = window.sub_start, window.sub_end
    copy(tokens[: window.sub_end - window.sub_start], tables.drafts[window.slot])
