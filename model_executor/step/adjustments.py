"""What a request changes in its logits: biases, banned tokens, penalties and a grammar's mask."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.kernels.statistics import BANNED
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.launcher import Launch, float_bits, floats
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.windows import Kind

# One integer for each token says whether it is in the prompt, whether it stops the answer, and
# how often the answer's finished blocks hold it.
_IN_PROMPT, _STOPS, _ONCE = 1, 2, 4
_LOGIT_LIMIT = 1e10  # far above a banned logit, whatever a penalty makes of it
_AS_DRAFTED, _AS_VERIFIED = 0, 1


class Edits(NamedTuple):
    """For each row of logits. The last three hold the bits of floats."""

    slot: Tensor
    column: Tensor
    verifying: Tensor
    too_early_to_stop: Tensor
    presence: Tensor
    frequency: Tensor
    repetition: Tensor


class Adjustments:
    def __init__(self, slots: Slots, buckets: Buckets, vocab_size: int, width: int) -> None:
        self._slots, self._buckets, self._width = slots, buckets, width
        self.adjusted = slots.array(dtype=np.bool_)
        self.penalised = slots.array(dtype=np.bool_)
        self._penalties = slots.array(3, dtype=np.int64)
        self._penalties[slots.spare] = float_bits(np.array([0, 0, 1]))
        self._answer_start = slots.array(dtype=np.int64)
        self._min_end = slots.array(dtype=np.int64)
        self._counted = slots.array(dtype=np.int64)
        adjusted = self.adjusted.__getitem__
        self._bias = slots.tensor(vocab_size, dtype=torch.float32, used_by=adjusted)
        self._seen = slots.tensor(vocab_size, dtype=torch.int32, used_by=adjusted)
        # The open block's tokens, or -1. A verify pass needs them as its drafts saw them too.
        self._open = slots.tensor(2, width, dtype=torch.long, used_by=adjusted)

    def add(self, slot: int, sampling: Sampling, prompt: np.ndarray) -> None:
        self.adjusted[slot], self.penalised[slot] = sampling.adjusts_logits, sampling.penalises
        if not sampling.adjusts_logits:
            return
        penalties = (
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
        )
        self._penalties[slot] = float_bits(np.array(penalties))
        self._answer_start[slot] = self._counted[slot] = len(prompt)
        self._min_end[slot] = len(prompt) + sampling.min_tokens

        size = self._bias.size(1)
        bias, seen = np.zeros(size, np.float32), np.zeros(size, np.int32)
        bias[list(sampling.logit_bias)] = np.clip([*sampling.logit_bias.values()], -1e6, 1e6)
        bias[~sampling.allowed(size)] = BANNED
        seen[prompt[prompt < size]] = _IN_PROMPT
        seen[[token for token in sampling.stop_ids if 0 <= token < size]] |= _STOPS
        self._bias[slot].copy_(torch.from_numpy(bias), non_blocking=True)
        self._seen[slot].copy_(torch.from_numpy(seen), non_blocking=True)
        self._open[slot] = -1

    def plan_edits(
        self, slot: np.ndarray, position: np.ndarray, column: np.ndarray, verifying: np.ndarray
    ) -> np.ndarray:
        """[fields of Edits, rows]"""
        slot = np.where(self.adjusted[slot], slot, self._slots.spare)
        early = position < self._min_end[slot]
        return np.concatenate([[slot, column, verifying, early], self._penalties[slot].T])

    def apply(
        self, logits: Tensor, edits: Edits, penalised: bool, bitmask: Tensor | None
    ) -> Tensor:
        """In vLLM's order. `bitmask` is [rows, words], as vLLM's grammar backends fill it."""
        logits = logits.float().nan_to_num(-_LOGIT_LIMIT).clamp_(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        bias, seen = self._bias[edits.slot], self._seen[edits.slot]
        logits += bias
        if penalised:
            logits = self._penalise(logits, seen, edits).clamp_(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        banned = bias == BANNED
        if bitmask is None:
            banned |= (edits.too_early_to_stop[:, None] > 0) & (seen & _STOPS > 0)
        else:  # it has taken min_tokens into account
            bits = bitmask.int()[..., None] >> torch.arange(32, device=logits.device).int()
            banned |= bits.flatten(1)[:, : logits.size(1)] & 1 == 0
        return logits.masked_fill_(banned, BANNED)

    def _penalise(self, logits: Tensor, seen: Tensor, edits: Edits) -> Tensor:
        """A position counts the finished blocks, and the filled positions to its left."""
        block = self._open[edits.slot, edits.verifying]
        columns = torch.arange(self._width, device=block.device)
        to_the_left = (block >= 0) & (columns < edits.column[:, None])
        counts = (seen // _ONCE).scatter_add_(1, block.clamp(min=0), to_the_left.int())
        said, repetition = counts > 0, floats(edits.repetition)[:, None]
        lowered = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(said | (seen & _IN_PROMPT > 0), lowered, logits)
        logits -= floats(edits.frequency)[:, None] * counts
        return logits.sub_(floats(edits.presence)[:, None] * said)

    def plan_counts(self, step: Step, history: np.ndarray) -> list[Launch]:
        """Tell the device of the tokens that penalties now count. Usually no request has any."""
        windows, blocks = step.windows, step.blocks
        members = np.flatnonzero(self.penalised[step.slots] & (windows.kind != Kind.WRITE))
        if not len(members):
            return []
        slots, start = step.slots[members], windows.sub_start[members]

        new = np.maximum(start - self._counted[slots], 0)
        owner = slots.repeat(new)
        position = np.arange(len(owner)) + (start - new.cumsum()).repeat(new)
        counted = owner * self._seen.size(1) + history[owner, position]
        self._counted[slots] += new

        columns = np.arange(blocks.tokens.shape[1])
        member, column = np.nonzero(columns < (windows.sub_end[members] - start)[:, None])
        cell = members[member], column
        filled = (blocks.masked[cell] == 0) | (blocks.span[cell] > 0)
        filled &= start[member] + column >= self._answer_start[slots[member]]
        version = np.where(windows.kind[cell[0]] == Kind.VERIFY, _AS_VERIFIED, _AS_DRAFTED)
        places = (2 * slots[member] + version) * self._width + column

        launch = self.count_launch(self._buckets.read_rows(max(len(counted), len(places)), True))
        launch.plan[0, : len(counted)], launch.plan[1, : len(counted)] = counted, _ONCE
        launch.plan[2, : len(places)] = places
        launch.plan[3, : len(places)] = np.where(filled, blocks.tokens[cell], -1)
        return [launch]

    def count_launch(self, size: int) -> Launch:
        """With a plan that changes nothing."""
        spare = self._slots.spare
        idle = [[spare * self._seen.size(1)], [0], [2 * spare * self._width], [-1]]
        program = partial(_count, self._seen.view(-1), self._open.view(-1))
        return Launch(("count", size), program, np.array(idle).repeat(size, axis=1))


def _count(seen: Tensor, open_tokens: Tensor, plan: Tensor) -> None:
    counted, increments, places, tokens = plan
    seen.index_add_(0, counted, increments.int())
    open_tokens.index_copy_(0, places, tokens)
