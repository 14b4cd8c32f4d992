"""The open blocks, on the CPU: how one begins, and what a step made of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy_row
from vllm_dllm.model_executor.step import drafts
from vllm_dllm.model_executor.step.step import (
    ANSWER,
    ASSUMED,
    FIRST_READ,
    MASKED,
    PENDING,
    PLACE,
    PLANES,
    PREDICTING_ROW,
    READS,
    SHADOWED,
    SPAN,
    TOKENS,
    Blocks,
    Reads,
    Step,
)
from vllm_dllm.model_executor.step.windows import Cursors, length
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, Kind


@compiled
def gather(
    windows: np.ndarray, table: np.ndarray, history: np.ndarray, width: int, mask_id: int
) -> np.ndarray:
    """The blocks that the windows start from, as [planes, windows, width]. An open block comes from
    `table`, and a new one is masked past the known tokens. A guess's block also goes in the ASSUMED
    planes of the window before it."""
    count = ASSUMED + (PLANES if windows["quota"].any() else 0)
    blocks = np.zeros((count, len(windows), width), np.int32)
    for index, window in enumerate(windows):
        for plane in range(PLANES if window.depth and window.quota else 0):
            to = ASSUMED + plane, index - 1
            copy_row(table, (window.state_row, plane), blocks, to, length(windows[index - 1]))
        if not window.fresh:
            for plane in range(PLANES):
                if plane != SHADOWED or window.shadow_rows:
                    own = plane, index
                    copy_row(table, (window.state_row, plane), blocks, own, length(window))
            continue
        for column in range(length(window)):
            if window.sub_start + column < window.known:
                blocks[TOKENS, index, column] = history[window.slot, window.sub_start + column]
            else:
                blocks[TOKENS, index, column] = mask_id
                for plane in (MASKED, ANSWER, READS):
                    blocks[plane, index, column] = 1
    return blocks


@compiled
def find_reads(windows: np.ndarray, blocks: np.ndarray) -> Reads:
    """The positions that need logits: those that the policies read, and those that a window peeks
    at. For the former it also fills in the planes PLACE and PREDICTING_ROW of `blocks`."""
    most = 0
    for window in windows:
        most += max(length(window), window.peek_end - window.sub_start)
    reads, count = np.empty((3, most), np.int64), 0
    for index, window in enumerate(windows):
        shadow = window.first_row + window.rows - window.shadow_rows
        for column in range(max(length(window), window.peek_end - window.sub_start)):
            is_peek = column >= length(window)
            is_shadowed = not is_peek and blocks[SHADOWED, index, column]
            if is_peek or blocks[READS, index, column]:
                row = window.first_row + geometry.predicting_row(window, window.sub_start + column)
                if is_shadowed:
                    row = shadow
                if not is_peek:
                    blocks[PLACE, index, column] = FIRST_READ + count
                    blocks[PREDICTING_ROW, index, column] = row
                reads[0, count] = index
                reads[1, count] = column
                reads[2, count] = row
                count += 1
            if is_shadowed or window.shadows_together:
                shadow += 1 + window.shift
    return Reads(reads[0, :count], reads[1, :count], reads[2, :count])


@compiled
def scatter(planes: np.ndarray, members: np.ndarray, result: np.ndarray) -> None:
    """Put one launch's `result` where its members are among the pass's windows."""
    for plane in range(len(result)):
        for member, index in enumerate(members):
            copy_row(result, (plane, member), planes, (plane, index), result.shape[2])


@compiled
def follow(cursors: Cursors, at: Any, window: Any, block: np.ndarray) -> None:
    """Move `at` past a step of `window` that gave `block`, and write its newly final tokens into
    the history. It serves a real step, and a guessed one on a copy of the progress."""
    slot, request = window.slot, cursors.requests[window.slot]
    geometry.advance(at, request, window)
    at.known, at.first_mask, at.shadowed, span = window.known, window.sub_end, 0, 0
    for column in range(length(window)):
        position, token = window.sub_start + column, block[TOKENS, column]
        at.shadowed += request.shadows * block[SHADOWED, column]
        if block[MASKED, column]:
            at.first_mask = min(at.first_mask, position)
            span += block[SPAN, column]
        elif position == at.known and not block[PENDING, column]:
            cursors.history[slot, position] = token
            at.known += 1
            # Under overlap the scheduler grants one more pass before it hears of the end. This
            # keeps the request out of that pass.
            at.ended |= cursors.ends_at[slot, token] or at.known >= request.answer_end
    at.span_end = at.first_mask + span
    at.stepped_sub_block = NONE if window.kind == Kind.NEXT_TOKEN else window.sub_start
    at.steps_taken += 1
    at.in_order = not span and drafts.goes_in_order(cursors, slot, at.known)


@compiled
def take_in(
    cursors: Cursors,
    windows: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    taken: np.ndarray,
    table: np.ndarray,
    mask_id: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each request past the windows whose assumptions held.

    On entry `taken` is false for the guesses that the device found wrong. Drafts are judged here,
    and `taken` is updated in place. Returns `written`, `emitted` and `tokens` of `Outcome`.
    """
    written = np.zeros(before.shape[1:], np.bool_)
    emitted, tokens, count = written.copy(), np.empty(written.size, np.int32), 0
    draft_held = False
    for index, window in enumerate(windows):
        slot, old, new = window.slot, before[:, index], after[:, index]
        at = cursors.progress[slot]
        if window.kind == Kind.DRAFT:
            if taken[index - 1]:
                drafts.keep(cursors, window, after[TOKENS, index])
            taken[index] = False
        elif window.depth and not window.quota:
            taken[index] = taken[index - 1] and draft_held
        if window.kind == Kind.WRITE:
            geometry.advance(at, cursors.requests[slot], window)
            taken[index] = False
        if not taken[index]:
            continue
        for column in range(length(window)):
            if new[MASKED, column] > new[SPAN, column]:  # masked, and holding no draft
                new[TOKENS, column] = mask_id
            is_new = old[MASKED, column] or new[TOKENS, column] != old[TOKENS, column]
            written[index, column] = is_new and not new[MASKED, column]
        for plane in range(PLANES):
            copy_row(after, (plane, index), table, (slot, plane), length(window))
        # Until `follow` overwrites it, the history has the draft that the next window assumed.
        draft_held = new[TOKENS, 0] == cursors.history[slot, window.sub_start]
        follow(cursors, at, window, new)
        at.approved_end = at.known
        for column in range(window.known - window.sub_start, at.known - window.sub_start):
            emitted[index, column] = True
            tokens[count] = new[TOKENS, column]
            count += 1
    return written, emitted, tokens[:count]


def read_frontiers(
    planes: np.ndarray, windows: np.ndarray, by_slot: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Have each window under repair read its *frontier*, the first open position, whatever its
    policy wants. Returns the bitmasks of `by_slot` by window, for those that take a step."""
    bitmasks = {}
    for index, slot in enumerate(windows["slot"].tolist() if by_slot else ()):
        if slot in by_slot and (window := windows[index])["kind"] != Kind.WRITE:
            bitmasks[index] = by_slot[slot]
            planes[READS, index, window["known"] - window["sub_start"]] = 1
    return bitmasks


def commit_frontiers(step: Step, blocks: Blocks, candidates: np.ndarray) -> None:
    """Give each window under repair a valid token at its frontier, unless the policy has, or has
    left a draft there to verify.

    Then make all before the first mask final, so that the constraint sees it at once.
    """
    repairing = np.array(list(step.bitmasks))
    column = (step.windows.known - step.windows.sub_start)[repairing]
    token = blocks.tokens[repairing, column]
    words = [mask[t // 32] for mask, t in zip(step.bitmasks.values(), token, strict=True)]
    refused = ((np.array(words) >> (token % 32)) & 1) == 0
    draws = ((blocks.masked[repairing, column] > 0) | refused) & (
        blocks.span[repairing, column] == 0
    )
    cell = repairing[draws], column[draws]
    blocks.tokens[cell], blocks.masked[cell] = candidates[cell], 0

    still_open = blocks.masked[repairing].cumsum(1) > 0
    for plane in (blocks.pending, blocks.answer, blocks.shadowed, blocks.reads):
        plane[repairing] *= still_open
