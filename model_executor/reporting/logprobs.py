"""A token's logprobs are those of the pass that last wrote it. Fixed text is certain.

That pass can be long past when the token is sent, so its hidden state is kept until then:
on the CPU, where requests with long blocks cannot exhaust a GPU's memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.kernels import statistics
from vllm_dllm.kernels.logprobs import rank_tokens
from vllm_dllm.model_executor.step.denoiser import Denoiser
from vllm_dllm.model_executor.step.planes import (
    LINK,
)
from vllm_dllm.model_executor.step.step import Outcome, Step
from vllm_dllm.scheduler.geometry import Kind
from vllm_dllm.scheduler.limits import AHEAD

MAX_CHOSEN_IDS = 128  # vLLM's limit on logprob_token_ids
_NOT_WANTED = -1


class Logprobs(NamedTuple):
    token_ids: np.ndarray  # [tokens, 1 + count]: the token, then the top or the chosen ids
    logprobs: np.ndarray  # [tokens, 1 + count]
    ranks: np.ndarray  # [tokens]
    counts: np.ndarray  # [windows]: how many of the tokens each window emitted


class LogprobKeeper:
    def __init__(self, denoiser: Denoiser) -> None:
        self._head, slots = denoiser.head, denoiser.slots
        self._count = slots.array(dtype=np.int64)
        self._chosen = slots.array(MAX_CHOSEN_IDS, dtype=np.int64)  # logprob_token_ids, then -1
        hidden = self._head.hidden
        # For each slot, a ring indexed by position, which spans all that one pass writes.
        self._hidden = slots.tensor(
            denoiser.width + AHEAD,
            hidden.size(1),
            dtype=hidden.dtype,
            used_by=lambda slot: self._count[slot] != _NOT_WANTED,
            device="cpu",
        )

    def add(self, slot: int, count: int | None, chosen_ids: Sequence[int] | None) -> None:
        """A `count` of -1 asks for every token."""
        everything = self._head.model.vocab_size + 1
        self._count[slot] = _NOT_WANTED if count is None else count % everything
        self._chosen[slot] = -1
        self._chosen[slot, : len(chosen_ids or ())] = chosen_ids or ()

    def wanted(self, step: Step) -> np.ndarray:
        return self._count[step.slots] != _NOT_WANTED

    def collect(self, step: Step, outcome: Outcome) -> Logprobs | None:
        """The logprobs of the emitted tokens. Call it before the next pass, which overwrites the
        hidden states."""
        if not (wanted := self.wanted(step)[:, None]).any():
            return None
        self._keep(step, outcome, wanted)
        kept = wanted[outcome.emitted.window, 0]
        window, position, token, is_fixed = (field[kept] for field in outcome.emitted)
        if not len(window):
            return None
        slot, device = step.slots[window], self._head.hidden.device
        ring = position % self._hidden.size(1)
        hidden = self._hidden[torch.from_numpy(slot), torch.from_numpy(ring)].to(device)
        likeliest = min(int(self._count[slot].max()), self._head.model.tokenizer_size - 1)
        chosen = self._chosen[slot, : (self._chosen[slot] >= 0).sum(1).max()]
        asked = np.column_stack([is_fixed, token, chosen])
        rank = partial(self._rank, likeliest)
        parts = self._head.sliced_logits(hidden, torch.from_numpy(asked).to(device), rank)
        ids, logprobs, ranks = (torch.cat(part).numpy() for part in zip(*parts, strict=True))
        return Logprobs(ids, logprobs, ranks, np.bincount(window, minlength=len(step.slots)))

    def _keep(self, step: Step, outcome: Outcome, wanted: np.ndarray) -> None:
        """Save the hidden state that predicted each position written in this pass."""
        # Also those of a drafting pass's masks: after the verification, S2D2 can commit any of them
        # from that pass's candidates.
        read, after = step.blocks.reads > 0, outcome.blocks
        drafted = read & (after.masked > 0) & after.span.any(1, keepdims=True)
        predicted = read | (step.windows.kind != Kind.VERIFY)[:, None]
        wanted = wanted & outcome.taken[:, None]
        window, column = np.nonzero(wanted & (drafted | (outcome.written & predicted)))
        position = step.windows.sub_start[window] + column
        row = step.planes[LINK.predicting_row, window, column].astype(np.int64)
        # Several steps of one pass can write a position, and the last one counts.
        cell = step.slots[window] * self._hidden.size(1) + position % self._hidden.size(1)
        cell, last = np.unique(cell[::-1], return_index=True)
        hidden = self._head.hidden[torch.from_numpy(row[::-1][last]).to(self._head.hidden.device)]
        self._hidden.flatten(0, 1)[torch.from_numpy(cell)] = hidden.cpu()

    def _rank(self, likeliest: int, logits: Tensor, asked: Tensor) -> list[Tensor]:
        """A row of `asked` has whether its token is fixed, the token, and its chosen ids or -1."""
        is_fixed, token, chosen = asked.tensor_split([1, 2], dim=1)
        logits = statistics.allowed_logits(logits, self._head.model)
        logits.masked_fill_(is_fixed > 0, -torch.inf)
        logits.scatter_(1, token, logits.gather(1, token).masked_fill(is_fixed > 0, 0))
        return [table.cpu() for table in rank_tokens(logits, token, likeliest, chosen)]
