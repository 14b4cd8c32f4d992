"""The open blocks, on the CPU: how one begins, and what a step made of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.step import Blocks, Reads, Step
from vllm_dllm.model_executor.step.windows import record_step
from vllm_dllm.scheduler import geometry
from vllm_dllm.scheduler.geometry import Kind

# The fields of `Blocks`, as planes of one array.
TOKENS, MASKED, PENDING, ANSWER, SPAN, READS = range(PLANES := len(Blocks._fields))


@compiled
def length(window: Any) -> int:
    return 0 if window.kind == Kind.WRITE else window.sub_end - window.sub_start


@compiled
def gather(
    windows: np.ndarray, table: np.ndarray, history: np.ndarray, width: int, mask_id: int
) -> np.ndarray:
    """[planes, windows, width]. `table` is by slot, and a new block is masked past `known`."""
    blocks = np.zeros((PLANES, len(windows), width), np.int32)
    for index, window in enumerate(windows):
        block = blocks[:, index]
        for column in range(length(window)):
            if not window.fresh:
                for plane in range(PLANES):
                    block[plane, column] = table[window.slot, plane, column]
            elif window.sub_start + column < window.known:
                block[TOKENS, column] = history[window.slot, window.sub_start + column]
            else:
                block[TOKENS, column] = mask_id
                block[MASKED, column] = block[ANSWER, column] = block[READS, column] = 1
    return blocks


@compiled
def find_reads(windows: np.ndarray, wanted: np.ndarray) -> Reads:
    index, column, row = np.empty((3, wanted.size), np.int64)
    count = 0
    for own, window in enumerate(windows):
        for position in range(window.sub_start, window.sub_start + length(window)):
            if wanted[own, position - window.sub_start]:
                index[count], column[count] = own, position - window.sub_start
                row[count] = window.first_row + geometry.predicting_row(window, position)
                count += 1
    return Reads(index[:count], column[:count], row[:count])


@compiled
def scatter(planes: np.ndarray, members: np.ndarray, result: np.ndarray) -> None:
    """Put one launch's `result` where its members are among the pass's windows."""
    for plane in range(len(result)):
        for member, index in enumerate(members):
            source, target = result[plane, member], planes[plane, index]
            for column in range(len(source)):
                target[column] = source[column]


@compiled
def take_in(
    windows: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    table: np.ndarray,
    history: np.ndarray,
    ends_at: np.ndarray,
    layouts: np.ndarray,
    progress: np.ndarray,
    mask_id: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each request past its window. Returns `written`, `emitted` and `tokens` of `Outcome`."""
    written, emitted = np.zeros((2, *before.shape[1:]), np.bool_)
    tokens, count = np.empty(written.size, np.int32), 0
    for index, window in enumerate(windows):
        slot, old, new = window.slot, before[:, index], after[:, index]
        at, layout = progress[slot], layouts[slot]
        geometry.advance(at, layout, window)
        if window.kind == Kind.WRITE:
            continue
        known, first_mask, drafts = window.known, window.sub_end, 0
        for column in range(length(window)):
            position, masked = window.sub_start + column, new[MASKED, column]
            if masked:
                first_mask = min(first_mask, position)
                drafts += new[SPAN, column]
                if not new[SPAN, column]:
                    new[TOKENS, column] = mask_id
            token = new[TOKENS, column]
            is_new = old[MASKED, column] or token != old[TOKENS, column]
            written[index, column] = is_new and not masked
            if position == known and not masked and not new[PENDING, column]:
                emitted[index, column], history[slot, position], tokens[count] = True, token, token
                known, count = known + 1, count + 1
                # The scheduler may hear of an end one pass late, and that pass must not be wasted.
                at.ended |= ends_at[slot, token] or known >= layout.answer_end
            for plane in range(PLANES):
                table[slot, plane, column] = new[plane, column]
        record_step(at, window, known, first_mask, first_mask + drafts)
    return written, emitted, tokens[:count]


def read_frontiers(
    blocks: Blocks, windows: np.ndarray, by_slot: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Under repair, a block's first open position is read whatever the policy wants.
    Returns the bitmasks of the windows that take a step."""
    bitmasks = {}
    for index, slot in enumerate(windows["slot"].tolist() if by_slot else ()):
        if slot in by_slot and (window := windows[index])["kind"] != Kind.WRITE:
            bitmasks[index] = by_slot[slot]
            blocks.reads[index, window["known"] - window["sub_start"]] = 1
    return bitmasks


def commit_frontiers(step: Step, blocks: Blocks, candidates: np.ndarray) -> None:
    """A request under repair gains a valid token in each step, or in the verification after it.
    Then nothing before its first mask stays pending, so the constraint sees it at once."""
    guided = np.array(list(step.bitmasks))
    column = (step.windows.known - step.windows.sub_start)[guided]
    token = blocks.tokens[guided, column]
    words = [mask[t // 32] for mask, t in zip(step.bitmasks.values(), token, strict=True)]
    refused = (np.array(words) >> token % 32) & 1 == 0
    draws = ((blocks.masked[guided, column] > 0) | refused) & (blocks.span[guided, column] == 0)
    cell = guided[draws], column[draws]
    blocks.tokens[cell], blocks.masked[cell] = candidates[cell], 0

    still_open = blocks.masked[guided].cumsum(1) > 0
    for plane in (blocks.pending, blocks.answer, blocks.reads):
        plane[guided] *= still_open
