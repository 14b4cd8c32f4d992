"""The open blocks, on the CPU: how one begins, and what a step made of it."""

from collections.abc import Sequence

import numpy as np

from vllm_dllm.model_executor.step.step import Blocks, Outcome, Remarks, Step
from vllm_dllm.model_executor.step.windows import Kind, Windows


def leading_zeros(flags: np.ndarray) -> np.ndarray:
    return np.where(flags.any(1), flags.argmax(1), flags.shape[1])


def open_new(
    table: np.ndarray, history: np.ndarray, slots: np.ndarray, windows: Windows, mask_id: int
) -> None:
    """`table` is [fields of Blocks, slots, width]. A new block is masked past what is known."""
    fresh = np.flatnonzero(windows.fresh * (windows.kind != Kind.WRITE))
    if not len(fresh):
        return
    slots = slots[fresh]
    start, end = windows.sub_start[fresh, None], windows.sub_end[fresh, None]
    known = windows.known[fresh, None]
    position = start + np.arange((end - start).max())
    masks = (position >= known) & (position < end)
    tokens = np.where(masks, mask_id, history[slots[:, None], np.minimum(position, known - 1)])
    none = np.zeros_like(masks)
    table[:, slots] = 0
    table[:, slots, : masks.shape[1]] = Blocks(tokens, masks, none, masks, none, reads=masks)


def read_frontiers(
    blocks: Blocks, windows: Windows, bitmasks: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Under repair, a block's first open position is read whatever the policy wants.
    Returns the bitmasks of the requests that take a step."""
    stepping = {i: bitmask for i, bitmask in bitmasks.items() if windows.kind[i] != Kind.WRITE}
    if guided := list(stepping):
        blocks.reads[guided, (windows.known - windows.sub_start)[guided]] = 1
    return stepping


def outcome_of(step: Step, results: Sequence[np.ndarray], mask_id: int) -> Outcome:
    """`results` has one array for each group."""
    before, windows, fields = step.blocks, step.windows, len(Blocks._fields)
    count = len(results[0]) if results else fields + 2
    planes = np.zeros((count, *before.tokens.shape), np.int32)
    planes[:fields] = before  # a window that only writes keys leaves its block alone
    for group, result in zip(step.groups, results, strict=True):
        planes[:, group.members, : group.width] = result[:, : len(group.members)]
    after, remarks = Blocks(*planes[:fields]), Remarks(*planes[fields:])
    if step.bitmasks:
        _commit_frontiers(step, after, remarks.candidate)
    after.tokens[after.masked > after.span] = mask_id

    written = (after.masked == 0) & ((before.masked > 0) | (after.tokens != before.tokens))
    length = np.where(windows.kind == Kind.WRITE, 0, windows.sub_end - windows.sub_start)
    final = np.minimum(leading_zeros(after.masked | after.pending), length)
    columns, sent = np.arange(written.shape[1]), windows.known - windows.sub_start
    emitted = (columns >= sent[:, None]) & (columns < final[:, None])
    return Outcome(after, remarks, written, emitted, after.tokens[emitted])


def _commit_frontiers(step: Step, blocks: Blocks, candidates: np.ndarray) -> None:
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
