"""What a request changes in its logits: biases, banned tokens, penalties and a grammar's mask."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.kernels.statistics import BANNED
from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.launcher import Launch, float_bits, floats
from vllm_dllm.model_executor.step.planes import (
    Blocks,
)
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.tables import (
    RequestTables,
)
from vllm_dllm.model_executor.step.turns import Turns
from vllm_dllm.model_executor.step.windows import (
    Windows,
    text_of,
)
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AHEAD, MOST_ADJUSTED

# One integer for each token says whether it is in the prompt, whether it stops the answer, and
# how often the answer's finished blocks hold it.
_IN_PROMPT, _STOPS, _ONCE = 1, 2, 4
_LOGIT_LIMIT = 1e10  # far above a banned logit, whatever a penalty makes of it


class Edits(NamedTuple):
    """Every field is [rows of logits]. The last three hold the bits of floats."""

    row: Tensor  # of `_bias` and `_seen`
    context: Tensor  # its window's row of `_recent`. The row after holds the step before's tokens
    to_the_left: Tensor  # how many of that row's tokens stand before its position
    too_early_to_stop: Tensor  # by `min_tokens`
    presence: Tensor
    frequency: Tensor
    repetition: Tensor


class Adjustments:
    def __init__(self, slots: Slots, buckets: Buckets, vocab_size: int, width: int) -> None:
        self._slots, self._buckets = slots, buckets
        self.adjusted = slots.array(dtype=np.bool_)
        self.penalised = slots.array(dtype=np.bool_)
        self.compares = slots.array(dtype=np.bool_)
        """Whether each step also needs the last step's logits, under that step's penalties."""
        self._penalties = slots.array(3, dtype=np.int64)
        self._penalties[slots.spare] = float_bits(np.array([0, 0, 1]))
        self._min_end = slots.array(dtype=np.int64)  # no stop may stand before this position
        self._counted = slots.array(dtype=np.int64)  # `_seen` counts the tokens before this
        self._prompt_length = slots.array(dtype=np.int64)
        self._sampling = slots.array(1, dtype=object)
        self.turns = Turns(min(slots.capacity, MOST_ADJUSTED), slots.capacity + 1)
        rows, spare = self.turns.spare + 1, self.turns.spare
        self._bias = torch.empty(rows, vocab_size, dtype=torch.float32, device=slots.device)
        self._seen = torch.empty_like(self._bias, dtype=torch.int32)
        self._bias[spare] = self._seen[spare] = 0
        # For one pass, `_recent` has each window's tokens from `_counted` on, with -1 for a mask.
        windows = slots.capacity + slots.lanes + 1
        shape = 2 * windows, width + AHEAD
        self._recent = torch.zeros(shape, dtype=torch.int32, device=slots.device)
        # The open block as the last step saw it, for the penalties on that step's logits.
        self._previous_block = slots.array(width, dtype=np.int32, used_by=self.adjusted.__getitem__)

    def add(self, slot: int, sampling: Sampling, prompt_length: int) -> None:
        self.adjusted[slot], self.penalised[slot] = sampling.adjusts_logits, sampling.penalises
        if not sampling.adjusts_logits:
            return
        penalties = (
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
        )
        self._penalties[slot] = float_bits(np.array(penalties))
        self._counted[slot] = self._prompt_length[slot] = prompt_length
        self._min_end[slot] = prompt_length + sampling.min_tokens
        self._sampling[slot, 0] = sampling

    def assign_rows(self, history: np.ndarray) -> list[int]:
        """Before each pass. Returns the slots that must sit it out, for want of a row."""
        for slot in self.turns.next_pass():
            self._fill_row(slot, history[slot, : self._counted[slot]])
        return self.turns.waiting

    def _fill_row(self, slot: int, tokens: np.ndarray) -> None:
        sampling, row, size = self._sampling[slot, 0], self.turns.row_of[slot], self._bias.size(1)
        prompt, answer = np.split(tokens, [self._prompt_length[slot]])
        bias, seen = np.zeros(size, np.float32), np.zeros(size, np.int32)
        bias[list(sampling.logit_bias)] = np.clip([*sampling.logit_bias.values()], -1e6, 1e6)
        bias[~sampling.allowed(size)] = BANNED
        seen[prompt[prompt < size]] = _IN_PROMPT
        seen[[token for token in sampling.stop_ids if 0 <= token < size]] |= _STOPS
        np.add.at(seen, answer, _ONCE)
        self._bias[row].copy_(torch.from_numpy(bias), non_blocking=True)
        self._seen[row].copy_(torch.from_numpy(seen), non_blocking=True)

    def plan_edits(self, step: Step, reads: np.ndarray) -> np.ndarray:
        """[fields of Edits, rows], for those of `step.reads` at `reads`."""
        window, windows = step.reads.window[reads], step.windows
        slot, position = step.slots[window], windows.sub_start[window] + step.reads.column[reads]
        slot = np.where(self.adjusted[slot], slot, self._slots.spare)
        to_the_left = np.minimum(position, windows.sub_end[window]) - self._counted[slot]
        too_early_to_stop = position < self._min_end[slot]
        row = self.turns.row_of[slot]
        own = [row, 2 * window, to_the_left * self.penalised[slot], too_early_to_stop]
        return np.concatenate([own, self._penalties[slot].T])

    def idle_edits(self) -> list[int]:
        return [self.turns.spare, 0, 0, 0, *self._penalties[self._slots.spare]]

    def apply(
        self, logits: Tensor, edits: Edits, penalised: bool, bitmask: Tensor | None
    ) -> Tensor:
        """Adjust [rows, vocab] `logits`, in vLLM's order. `bitmask` is [rows, words], as vLLM's
        grammar backends fill it."""
        logits = logits.float().nan_to_num(-_LOGIT_LIMIT).clamp_(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        bias, seen = self._bias[edits.row], self._seen[edits.row]
        logits += bias
        if penalised:
            logits = self._penalise(logits, seen, edits).clamp_(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        banned = bias == BANNED
        if bitmask is None:
            banned |= (edits.too_early_to_stop[:, None] > 0) & ((seen & _STOPS) > 0)
        else:  # the bitmask already takes min_tokens into account
            bits = bitmask.int()[..., None] >> torch.arange(32, device=logits.device).int()
            banned |= (bits.flatten(1)[:, : logits.size(1)] & 1) == 0
        return logits.masked_fill_(banned, BANNED)

    def _penalise(self, logits: Tensor, seen: Tensor, edits: Edits) -> Tensor:
        """A position counts the finished blocks, and the filled positions to its left."""
        recent = self._recent.index_select(0, edits.context).long()
        columns = torch.arange(recent.size(1), device=recent.device)
        to_the_left = (recent >= 0) & (columns < edits.to_the_left[:, None])
        counts = (seen // _ONCE).scatter_add_(1, recent.clamp(min=0), to_the_left.int())
        said, repetition = counts > 0, floats(edits.repetition)[:, None]
        lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(said | ((seen & _IN_PROMPT) > 0), lowered, logits)
        logits -= floats(edits.frequency)[:, None] * counts
        return logits.sub_(floats(edits.presence)[:, None] * said)

    def plan_counts(self, step: Step, tables: RequestTables) -> list[Launch]:
        """The launch that brings `_seen` and `_recent` up to date, if any request has penalties."""
        if not self.penalised[step.slots].any():
            return []
        rows = self.turns.row_of
        texts = tables.history, tables.assumed
        own = self.penalised, self.compares, rows, self._counted, self._previous_block
        sizes = self._seen.size(1), self._recent.size(1)
        counted, cells, tokens = _find_counts(step.records, step.blocks, *texts, *own, *sizes)
        launch = self.count_launch(self._buckets.read_rows(max(len(counted), len(cells), 1), True))
        launch.plan[0, : len(counted)], launch.plan[1, : len(counted)] = counted, _ONCE
        launch.plan[2, : len(cells)], launch.plan[3, : len(cells)] = cells, tokens
        return [launch]

    def keep_previous_blocks(self, step: Step, taken: np.ndarray) -> None:
        """Save the blocks that this step started from. The next pass may compute this step's logits
        again, to verify its drafts, and by then editing may have changed the block."""
        for index in np.flatnonzero(taken & self.penalised[step.slots]).tolist():
            filled = np.where(step.blocks.masked[index], -1, step.blocks.tokens[index])
            self._previous_block[step.slots[index], : len(filled)] = filled

    def count_launch(self, size: int) -> Launch:
        """The launch of `plan_counts`, with a plan that changes nothing."""
        idle = [[self.turns.spare * self._seen.size(1)], [0], [self._recent.numel() - 1], [-1]]
        program = partial(_count, self._seen.view(-1), self._recent.view(-1))
        return Launch(("count", size), program, np.array(idle).repeat(size, axis=1))


def _count(seen: Tensor, recent: Tensor, plan: Tensor) -> None:
    counted, increments, cells, tokens = plan
    seen.index_add_(0, counted, increments.int())
    recent.index_copy_(0, cells, tokens.int())


@compiled
def _find_counts(
    windows: Windows,
    blocks: Blocks[np.ndarray],
    history: np.ndarray,
    assumed: np.ndarray,
    penalised: np.ndarray,
    compares: np.ndarray,
    row_of: np.ndarray,
    counted: np.ndarray,
    previous_block: np.ndarray,
    vocab_size: int,
    span: int,
) -> tuple[np.ndarray, ...]:
    """Returns the flat indices of `_seen` whose count rises by one, some flat indices of `_recent`,
    and the tokens to write at those. It advances `counted`."""
    rising, cells, tokens = [0][:0], [0][:0], [0][:0]  # empty lists whose type Numba can infer
    for index, window in enumerate(windows):
        slot, text = window.slot, text_of(window, history, assumed)
        if not penalised[slot] or window.kind == Kind.WRITE:
            continue
        while not window.depth and counted[slot] < window.sub_start:
            rising.append(row_of[slot] * vocab_size + text[counted[slot]])
            counted[slot] += 1
        for position in range(counted[slot], window.sub_end):
            column, cell = position - window.sub_start, 2 * index * span + position - counted[slot]
            token = previous = text[position]
            if column >= 0:
                is_open = blocks.masked[index, column] > blocks.span[index, column]
                token = -1 if is_open else blocks.tokens[index, column]
                previous = previous_block[slot, column]
                if window.depth:
                    was_open = blocks.masked[index - 1, column]
                    previous = -1 if was_open else blocks.tokens[index - 1, column]
            cells.append(cell)
            tokens.append(token)
            if window.kind == Kind.VERIFY or compares[slot]:
                cells.append(cell + span)
                tokens.append(previous)
    return np.array(rising), np.array(cells), np.array(tokens)
