"""From hidden states to predictions, a bounded chunk of logits at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import head as kernels
from vllm_dllm.kernels.noise import Purpose, noise_key
from vllm_dllm.kernels.statistics import allowed_logits
from vllm_dllm.model_executor.step.adjustments import Adjustments, Edits
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.launcher import Launch, float_bits, floats
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import Step
from vllm_dllm.model_executor.step.windows import Kind

# The head's product wants many rows at once, and stays in the model's precision.
CHUNK_BYTES = {"cpu": 96 << 20, "cuda": 320 << 20}
# Work done in torch takes a slice of the chunk. About ten float32 tensors of its size live at once.
SLICE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 24}
PREDICTION_FIELDS = 7
UNREAD, PADDING, FIRST_READ = 0, 1, 2  # places in the table of predictions

# What a row needs. Rows with equal needs share a launch, and pay for nothing else.
SAMPLED, ADJUSTED, MASKED, RESAMPLED, RANKED = 1, 2, 4, 8, 16
# What a launch adds if any of its rows needs it. A graph always does.
PENALISED, KEEPS_DRAFTS = 32, 64


class _Draws(NamedTuple):
    """For each row that may be sampled. The last five hold the bits of floats."""

    seed: Tensor
    step: Tensor
    position: Tensor
    draft: Tensor
    draft_place: Tensor
    temperature: Tensor
    min_p: Tensor
    top_k: Tensor
    top_p: Tensor
    confidence_from_p: Tensor


_DRAWS = slice(2, 2 + len(_Draws._fields))  # after each row's hidden state and prediction
_EDITS = slice(_DRAWS.stop, _DRAWS.stop + len(Edits._fields))


class Head:
    def __init__(
        self,
        model: ModelTraits,
        compute_logits: Callable[[Tensor], Tensor],
        hidden: Tensor,
        slots: Slots,
        buckets: Buckets,
        width: int,
    ) -> None:
        self.model, self.compute_logits = model, compute_logits
        self.hidden = hidden
        """[rows, hidden size]: the backbone's output."""
        self._slots, self._buckets, self._width = slots, buckets, width
        device = hidden.device.type
        self.chunk_rows = max(1, CHUNK_BYTES[device] // (model.vocab_size * hidden.element_size()))
        self.slice_rows = max(1, SLICE_LOGITS[device] // model.vocab_size)
        self.predictions = hidden.new_zeros(PREDICTION_FIELDS, FIRST_READ + len(hidden)).float()
        self.ranked = self.predictions.new_zeros(self.predictions.size(1), 2, 0)
        """[places, 2, k]: the likeliest tokens and their probabilities, if a policy asks."""
        self.adjustments = Adjustments(slots, buckets, model.vocab_size, width)
        self.seeds = slots.array(dtype=np.int64)
        self.greedy = slots.array(dtype=np.bool_)
        self._needs = slots.array(dtype=np.int64)
        self._resamples = slots.array(dtype=np.bool_)
        self._filters = slots.array(5, dtype=np.int64)
        self._filters[slots.spare] = float_bits(np.array([0, 0, model.vocab_size, 1, 0]))
        # The residual needs all of a draft's distribution. Its hidden state gives that again.
        shape = 0 if model.bidirectional else width, hidden.size(1)
        drafts = slots.tensor(*shape, dtype=hidden.dtype, used_by=self._resamples.__getitem__)
        self._draft_hidden = drafts.flatten(0, 1)

    def rank_at_least(self, top_k: int) -> None:
        """Call it before any capture."""
        if top_k > self.ranked.size(2):
            self.ranked = self.ranked.new_zeros(len(self.ranked), 2, top_k)

    def add(
        self,
        slot: int,
        sampling: Sampling,
        prompt: np.ndarray,
        from_p: bool,
        resamples: bool,
        ranks: bool,
    ) -> None:
        vocab, greedy = self.model.vocab_size, sampling.temperature == 0
        kept = Sampling() if greedy else sampling
        top_k = kept.top_k if 0 < kept.top_k < vocab else vocab
        filters = [kept.temperature, kept.min_p, top_k, kept.top_p, from_p]
        self._filters[slot] = float_bits(np.array(filters))
        self.seeds[slot] = (sampling.seed + 2**63) % 2**64 - 2**63
        self.greedy[slot], self._resamples[slot] = greedy, resamples
        self.adjustments.add(slot, sampling, prompt)
        needs = SAMPLED if resamples or not greedy else 0
        needs |= SAMPLED | ADJUSTED if sampling.adjusts_logits else 0
        self._needs[slot] = needs | (RANKED if ranks else 0)

    def chunk_count(self, rows: int) -> int:
        return max(1, -(-rows // self.chunk_rows))

    def plan(self, step: Step) -> list[Launch]:
        needs = self._needs[step.slots]
        if (needs == SAMPLED).any():  # greedy rows come along, to read the head's weights once
            needs[needs == 0] = SAMPLED
        needs[self._resamples[step.slots] & (step.windows.kind == Kind.VERIFY)] |= RESAMPLED
        needs = needs[step.reads.request]
        if step.bitmasks:
            frontier = np.full(len(step.slots), -1)
            guided = list(step.bitmasks)
            frontier[guided] = (step.windows.known - step.windows.sub_start)[guided]
            needs[step.reads.column == frontier[step.reads.request]] |= SAMPLED | ADJUSTED | MASKED
        return [
            self._plan_rows(step, int(kind), np.flatnonzero(needs == kind))
            for kind in np.flatnonzero(np.bincount(needs))
        ]

    def _plan_rows(self, step: Step, needs: int, index: np.ndarray) -> Launch:
        request, column = step.reads.request[index], step.reads.column[index]
        slot = step.slots[request]
        parts = [np.array([step.reads.row[index], FIRST_READ + index])]
        if needs & SAMPLED:
            position = step.windows.sub_start[request] + column
            resamples = self._resamples[slot]
            draft_place = np.where(resamples, slot, self._slots.spare) * self._width + column
            draft = step.blocks.tokens[request, column]
            parts += [np.array([self.seeds[slot], step.windows.step[request], position])]
            parts += [np.array([draft, draft_place]), self._filters[slot].T]
            needs |= KEEPS_DRAFTS if not needs & RESAMPLED and resamples.any() else 0
        if needs & ADJUSTED:
            verifying = step.windows.kind[request] == Kind.VERIFY
            parts.append(self.adjustments.plan_edits(slot, position, column, verifying))
            needs |= PENALISED if self.adjustments.penalised[slot].any() else 0
        if needs & MASKED:
            parts.append(np.array([step.bitmasks[member] for member in request.tolist()]).T)
        if not self._buckets.padded:
            return Launch(None, partial(self._predict, needs), np.concatenate(parts))
        launch = self._idle_launch(needs, self._buckets.read_rows(len(index), _is_rare(needs)))
        np.concatenate(parts, out=launch.plan[:, : len(index)])
        return launch

    def _idle_launch(self, needs: int, rows: int) -> Launch:
        """The general program for `needs`, with a plan that is all padding."""
        spare, row = self._slots.spare, [0, PADDING]
        if needs & SAMPLED:
            row += [0, 0, 0, 0, spare * self._width, *self._filters[spare]]
            needs |= 0 if needs & RESAMPLED or self.model.bidirectional else KEEPS_DRAFTS
        if needs & ADJUSTED:
            zero = np.zeros(1, np.int64)
            row += self.adjustments.plan_edits(zero + spare, zero, zero, zero)[:, 0].tolist()
            needs |= PENALISED
        plan = np.array(row, np.int64)
        if needs & MASKED:
            plan = np.append(plan, np.full(-(-self.model.vocab_size // 32), -1))
        key = "head", needs, rows
        return Launch(key, partial(self._predict, needs), plan[:, None].repeat(rows, axis=1))

    def _every_need(self) -> list[int]:
        kinds = [SAMPLED, SAMPLED | ADJUSTED, SAMPLED | ADJUSTED | MASKED]
        kinds += [] if self.model.bidirectional else [kind | RESAMPLED for kind in kinds]
        kinds.append(0)
        return kinds + [kind | RANKED for kind in kinds if self.ranked.size(2)]

    def launches_to_capture(self) -> Iterator[Launch]:
        buckets = self._buckets
        for needs in self._every_need():
            sizes = buckets.rare_reads if _is_rare(needs) else buckets.reads
            most = buckets.read_rows(self._slots.capacity, True) if needs & MASKED else sizes[-1]
            yield from (self._idle_launch(needs, rows) for rows in sizes[::-1] if rows <= most)
        yield from map(self.adjustments.count_launch, buckets.rare_reads)

    def largest_launches(self) -> Iterator[Launch]:
        """They reach the most scratch memory that a step's head can need."""
        for needs in self._every_need():
            rows = self._slots.capacity if needs & MASKED else len(self.hidden)
            yield self._idle_launch(needs, min(rows, self.chunk_rows))

    def _predict(self, needs: int, plan: Tensor) -> None:
        for chunk in plan.tensor_split(self.chunk_count(plan.size(1)), dim=1):
            self._predict_chunk(needs, chunk)

    def _predict_chunk(self, needs: int, plan: Tensor) -> None:
        hidden = self.hidden.index_select(0, plan[0])
        if needs & KEEPS_DRAFTS:
            self._draft_hidden.index_copy_(0, _Draws(*plan[_DRAWS]).draft_place, hidden)
        logits = self.compute_logits(hidden)
        size = self.slice_rows if _is_rare(needs) else len(logits)
        for first in range(0, len(logits), size):
            part = plan[:, first : first + size]
            predicted = self._reduce(needs, logits[first : first + size], part)
            padded = F.pad(predicted, (0, PREDICTION_FIELDS - predicted.size(1)))
            self.predictions.index_copy_(1, part[1], padded.T)

    def _reduce(self, needs: int, logits: Tensor, plan: Tensor) -> Tensor:
        logits = self._adjust(needs, logits, plan)
        if needs & RANKED:
            self._rank(logits, plan[1])
        if not needs & SAMPLED:
            return kernels.predict(logits, None, self.model)
        draws = _Draws(*plan[_DRAWS])
        purpose = Purpose.RESIDUAL if needs & RESAMPLED else Purpose.CANDIDATE
        key = noise_key(draws.seed, draws.step, draws.position, purpose)
        filters = kernels.Filters._make([*map(floats, draws[5:]), key])
        if not needs & RESAMPLED:
            return kernels.predict(logits, filters, self.model)
        drafted = self.compute_logits(self._draft_hidden.index_select(0, draws.draft_place))
        drafted = self._adjust(needs, drafted, plan, as_drafted=True)
        # With greedy_accept=ratio, a greedy request compares the plain distributions.
        filters = filters._replace(temperature=filters.temperature + (filters.temperature == 0))
        return kernels.resample(logits, drafted, draws.draft.contiguous(), filters, self.model)

    def _adjust(self, needs: int, logits: Tensor, plan: Tensor, as_drafted: bool = False) -> Tensor:
        if not needs & ADJUSTED:
            return logits
        edits = Edits(*plan[_EDITS])
        if as_drafted:
            edits = edits._replace(verifying=torch.zeros_like(edits.verifying))
        bitmask = plan[_EDITS.stop :].T if needs & MASKED else None
        return self.adjustments.apply(logits, edits, bool(needs & PENALISED), bitmask)

    def _rank(self, logits: Tensor, places: Tensor) -> None:
        allowed = allowed_logits(logits.to(torch.float32, copy=True), self.model)
        probabilities, tokens = allowed.softmax(-1).topk(self.ranked.size(2))
        self.ranked.index_copy_(0, places, torch.stack([tokens.float(), probabilities], dim=1))


def _is_rare(needs: int) -> bool:
    return bool(needs & (ADJUSTED | RESAMPLED | RANKED))
