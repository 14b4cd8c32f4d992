"""The open blocks, on the CPU: how one begins, and what a step made of it."""

from collections.abc import Mapping

import numpy as np

from vllm_dllm.model_executor.compiled import compiled, copy, copy_row
from vllm_dllm.model_executor.step import drafts
from vllm_dllm.model_executor.step.planes import (
    ASSUMED,
    BLOCK,
    BLOCK_PLANES,
    LINK,
    USUAL_PLANES,
    Blocks,
    open_position,
)
from vllm_dllm.model_executor.step.step import (
    FIRST_READ,
    Emitted,
    Reads,
    Step,
)
from vllm_dllm.model_executor.step.tables import (
    RequestProgress,
    RequestTables,
    next_open,
)
from vllm_dllm.model_executor.step.windows import (
    PassWindow,
    Source,
    Windows,
    by_column,
    length,
    text_of,
)
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import NONE, Kind


@compiled
def gather(
    windows: Windows,
    table: np.ndarray,
    history: np.ndarray,
    assumed: np.ndarray,
    is_fixed: np.ndarray,
    width: int,
    mask_id: int,
) -> np.ndarray:
    """The blocks that the windows start from, as [planes, windows, width]. An open block comes from
    `table`, and a new one is open past the known tokens, apart from fixed text. A guess's block
    also goes in the ASSUMED planes of the window before it."""
    count = USUAL_PLANES
    for window in windows:
        if window.source == Source.GUESSES:
            count = USUAL_PLANES + BLOCK_PLANES
    planes = np.zeros((count, len(windows), width), np.int32)
    for index, window in enumerate(windows):
        if window.depth and window.source == Source.GUESSES:
            for plane in BLOCK:
                to = ASSUMED[plane], index - 1
                copy_row(table, (window.state_row, plane), planes, to, length(windows[index - 1]))
        if not window.fresh:
            for plane in BLOCK:
                if plane != BLOCK.shadowed or window.shadow_rows:
                    own = plane, index
                    copy_row(table, (window.state_row, plane), planes, own, length(window))
            continue
        text = text_of(window, history, assumed)
        for column in range(length(window)):
            position = window.sub_start + column
            if position < window.known:
                planes[BLOCK.tokens, index, column] = text[position]
            elif is_fixed[window.slot, position]:
                planes[BLOCK.tokens, index, column] = history[window.slot, position]
            else:
                for plane, value in enumerate(open_position(mask_id)):
                    planes[plane, index, column] = value
    return planes


@compiled
def find_reads(
    windows: Windows, predicts: np.ndarray, planes: np.ndarray, self_conditions: bool
) -> Reads:
    """The positions that need logits: those that the policies read, that a window peeks at, or that
    condition the next step. It also fills in the planes `entry` and `predicting_row`. `predicts` is
    that of `Rows`."""
    most = 0
    for window in windows:
        most += max(length(window), window.peek_end - window.sub_start)
    reads, count = np.empty((3, most), np.int64), 0
    row_of = np.zeros(most, np.int64)  # by column, of one window at a time
    for index, window in enumerate(windows):
        columns = max(length(window), window.peek_end - window.sub_start)
        for row in range(window.first_row, window.first_row + window.rows):
            if 0 <= predicts[row] - window.sub_start < columns:
                row_of[predicts[row] - window.sub_start] = row
        for column in range(columns):
            if column < length(window):
                planes[LINK.predicting_row, index, column] = row_of[column]
                if planes[BLOCK.reads, index, column]:
                    planes[LINK.entry, index, column] = FIRST_READ + count
                elif not (self_conditions and window.kind == Kind.DENOISE):
                    continue
            reads[0, count] = index
            reads[1, count] = column
            reads[2, count] = row_of[column]
            count += 1
    return Reads(reads[0, :count], reads[1, :count], reads[2, :count])


@compiled
def scatter(planes: np.ndarray, members: np.ndarray, result: np.ndarray) -> None:
    """Put one launch's `result` where its members are among the pass's windows."""
    for plane in range(len(result)):
        for member, index in enumerate(members):
            copy_row(result, (plane, member), planes, (plane, index), result.shape[2])


@compiled
def follow(
    tables: RequestTables,
    at: RequestProgress,
    window: PassWindow,
    block: np.ndarray,
    text: np.ndarray,
) -> None:
    """Move `at` past a step of `window` that gave `block`, and write its newly final tokens into
    `text`. It serves a real step, and a guessed one on copies of the progress and the history."""
    slot, request = window.slot, tables.requests[window.slot]
    geometry.advance(at, request, window)
    at.known, at.first_mask, at.shadowed, span = window.known, window.sub_end, 0, 0
    for column in range(length(window)):
        position, token = window.sub_start + column, block[BLOCK.tokens, column]
        at.shadowed += request.shadows * block[BLOCK.shadowed, column]
        if block[BLOCK.masked, column]:
            at.first_mask = min(at.first_mask, position)
            span += block[BLOCK.span, column]
        elif position == at.known and not block[BLOCK.pending, column]:
            text[position] = token
            at.known += 1
            # Under overlap the scheduler grants one more pass before it hears of the end. This
            # keeps the request out of that pass.
            at.ended |= tables.ends_at[slot, token]
    written_end, at.known = at.known, next_open(tables, slot, at.known)
    copy(tables.history[slot, written_end : at.known], text[written_end:])
    at.ended |= at.known >= request.answer_end
    at.span_end = at.first_mask + span
    at.stepped_sub_block = NONE if window.kind == Kind.NEXT_TOKEN else window.sub_start
    at.steps_taken, at.block_steps = at.steps_taken + 1, window.block_step + 1
    at.in_order = not span and drafts.goes_in_order(tables, slot, text[: at.known])


@compiled
def take_in(
    tables: RequestTables,
    windows: Windows,
    before: np.ndarray,
    after: np.ndarray,
    taken: np.ndarray,
    table: np.ndarray,
    mask_id: int,
) -> tuple[np.ndarray, Emitted]:
    """Move each request past the windows whose assumptions held.

    On entry `taken` is false for the guesses that the device found wrong. Drafts are judged here,
    and `taken` is updated in place. Returns `written` and `emitted` of `Outcome`.
    """
    written = np.zeros(before.shape[1:], np.bool_)
    most = written.size
    for window in windows:
        most += 0 if window.depth else tables.requests[window.slot].fixed_length
    emitted, count, draft_held = np.empty((4, most), np.int64), 0, False
    for index, window in enumerate(windows):
        slot, old, new = window.slot, before[:, index], after[:, index]
        at = tables.progress[slot]
        if window.kind == Kind.DRAFTING:
            if taken[index - 1]:
                drafts.keep(tables, window, after[BLOCK.tokens, index])
            taken[index] = False
        elif window.depth and window.source == Source.DRAFTS:
            taken[index] = taken[index - 1] and draft_held
        if window.kind == Kind.WRITE:
            geometry.advance(at, tables.requests[slot], window)
            taken[index] = False
        if not taken[index]:
            continue
        for column in range(length(window)):
            if new[BLOCK.masked, column] > new[BLOCK.span, column]:  # masked, and holding no draft
                new[BLOCK.tokens, column] = mask_id
            is_new = (
                old[BLOCK.masked, column] or new[BLOCK.tokens, column] != old[BLOCK.tokens, column]
            )
            written[index, column] = is_new and not new[BLOCK.masked, column]
        for plane in range(BLOCK_PLANES):
            copy_row(after, (plane, index), table, (slot, plane), length(window))
        draft_held = new[BLOCK.tokens, 0] == tables.assumed[slot, window.sub_start]
        follow(tables, at, window, new, tables.history[slot])
        at.approved_end = at.known
        # A first step also emits the fixed text that opens the answer.
        first = window.known if window.step else tables.requests[slot].prompt_length
        for position in range(first, at.known):
            emitted[0, count], emitted[1, count] = index, position
            emitted[2, count] = tables.history[slot, position]
            emitted[3, count] = tables.is_fixed[slot, position]
            count += 1
    by_field = emitted[:, :count]
    return written, Emitted(by_field[0], by_field[1], by_field[2], by_field[3])


def read_frontiers(
    planes: np.ndarray, windows: Windows, by_slot: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Have each window under repair read its *frontier*, the first open position, whatever its
    policy wants. Returns the bitmasks of `by_slot` by window, for those that take a step."""
    bitmasks = {}
    for index, slot in enumerate(by_column(windows).slot.tolist() if by_slot else ()):
        if slot in by_slot and (window := windows[index]).kind != Kind.WRITE:
            bitmasks[index] = by_slot[slot]
            planes[BLOCK.reads, index, window.known - window.sub_start] = 1
    return bitmasks


def commit_frontiers(step: Step, blocks: Blocks[np.ndarray], candidates: np.ndarray) -> None:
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
