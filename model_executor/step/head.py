"""From hidden states to predictions, a bounded chunk of logits at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import head as kernels
from vllm_dllm.kernels.noise import Purpose, noise_key
from vllm_dllm.kernels.statistics import allowed_logits
from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.adjustments import Adjustments, Edits
from vllm_dllm.model_executor.step.buckets import Buckets
from vllm_dllm.model_executor.step.conditioning import SelfConditioning
from vllm_dllm.model_executor.step.launcher import Launch, float_bits, floats
from vllm_dllm.model_executor.step.memories import Memories
from vllm_dllm.model_executor.step.planes import (
    BLOCK,
    LINK,
)
from vllm_dllm.model_executor.step.slots import Slots
from vllm_dllm.model_executor.step.step import (
    CERTAIN,
    FIRST_READ,
    PADDING,
    Reads,
    Step,
)
from vllm_dllm.model_executor.step.tables import (
    RequestTables,
)
from vllm_dllm.model_executor.step.windows import (
    Windows,
    length,
)
from vllm_dllm.policies.base import Policy
from vllm_dllm.scheduler.geometry import NONE, Kind

T = TypeVar("T")

# The logits that one call of `compute_logits` makes, in the model's dtype. Each call reads all the
# head's weights, so larger chunks are faster.
CHUNK_BYTES = {"cpu": 96 << 20, "cuda": 320 << 20}
# The same when the last step's logits are held beside this step's. A CPU halves the chunk to keep
# its peak memory. A GPU does not, since smaller products would slow it down.
PAIRED_CHUNK_BYTES = {"cpu": 48 << 20, "cuda": 320 << 20}
# Graphs keep their chunks in a pool of their own. Beside them, the seldom eager work takes these.
CHUNK_BYTES_BESIDE_GRAPHS = 64 << 20
# A self-conditioning model has its logits in float32, and then their probabilities. It takes this
# many bytes for each, which gives a GPU chunks of 256 rows at a vocabulary of 262,144.
CONDITIONING_BYTES = 5
# Adjustments and extras work on this many logits at a time, in about ten float32 copies.
SLICE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 23}
PREDICTION_FIELDS = 7  # those of `Prediction`, from `top` to `draft_ratio`
_CERTAINTY = 0, 0, 1, 0, 1, 20, 1  # those fields, for a prediction that leaves no doubt

# A row's *needs*, as bits. Rows with equal needs share a launch, which does no other work.
SAMPLED = 1  # its plan has `_Draws`
ADJUSTED = 2  # its plan has `Edits` too
BITMASKED = 4  # and then a grammar's bitmask
RESAMPLED = 8  # it verifies a draft by rejection sampling
# The *extras*, which a policy asks for with `wants_top_k`, `wants_token_probability` and
# `wants_divergence`.
TOP_TOKENS, TOKEN_PROBABILITY, DIVERGENCE = 16, 32, 64
_EXTRAS = TOP_TOKENS | TOKEN_PROBABILITY | DIVERGENCE
_PAIRED = RESAMPLED | DIVERGENCE  # these also need the last step's logits
# Set for a whole ADJUSTED launch if any row has a penalty, and always in a graph.
PENALISED = 128
TEMPERED = 256  # its policy has a temperature
CONDITIONS = 512  # its prediction goes into the next step
# These need `_Draws` even if the row is greedy.
_READS_DRAWS = TOKEN_PROBABILITY | DIVERGENCE | TEMPERED


class _Draws(NamedTuple):
    """What sampling needs. Every field is [rows], and the last seven hold the bits of floats."""

    seed: Tensor
    step: Tensor
    position: Tensor
    token: Tensor  # the one that stands at the position now
    previous_row: Tensor  # of `Memories.states`: the position in the last step, or NONE
    soft_cell: Tensor  # of `SelfConditioning`
    policy_temperature: Tensor
    previous_policy_temperature: Tensor
    temperature: Tensor
    min_p: Tensor
    top_k: Tensor
    top_p: Tensor
    confidence_from_p: Tensor


# A plan is [fields, rows]. Its first two fields are the row of `hidden` to read, and the entry of
# `predictions` to write.
_DRAWS = slice(2, 2 + len(_Draws._fields))
_FIRST_FILTER = _Draws._fields.index("temperature")
_ONE = int(float_bits(1.0))
_EDITS = slice(_DRAWS.stop, _DRAWS.stop + len(Edits._fields))


class Head:
    def __init__(
        self,
        model: ModelTraits,
        compute_logits: Callable[[Tensor], Tensor],
        inputs: Tensor,
        slots: Slots,
        buckets: Buckets,
        width: int,
        conditioning: SelfConditioning | None = None,
    ) -> None:
        """`inputs` is the backbone's input buffer. The hidden states take its shape and dtype."""
        self.model, self.compute_logits, self._conditioning = model, compute_logits, conditioning
        self._temperatures = slots.array(1, dtype=object)  # the policy's, by a block's step
        self.memories, hidden = Memories(inputs, slots, width), inputs
        self._resamples = slots.array(dtype=np.bool_)
        self._slots, self._buckets = slots, buckets
        self.slice_rows = max(1, SLICE_LOGITS[hidden.device.type] // model.vocab_size)
        entries = FIRST_READ + len(hidden)
        self.predictions = hidden.new_zeros(PREDICTION_FIELDS, entries, dtype=torch.float32)
        """[PREDICTION_FIELDS, entries]"""
        self.predictions[:, CERTAIN] = torch.tensor(_CERTAINTY)
        self.ranked = self.predictions.new_zeros(entries, 2, 0)
        """[entries, 2, k]: the likeliest tokens and their probabilities, if a policy asks."""
        self.extras = self.predictions.new_zeros(2, entries)
        """[2, entries]: the token's probability and the divergence, if a policy asks."""
        self.extras[0, CERTAIN] = 1
        self._extras_in_use = {0}
        self.adjustments = Adjustments(slots, buckets, model.vocab_size, width)
        self.seeds = slots.array(dtype=np.int64)
        self.greedy = slots.array(dtype=np.bool_)
        self._needs = slots.array(dtype=np.int64)
        self._filters = slots.array(5, dtype=np.int64)  # the last five fields of `_Draws`
        self._filters[slots.spare] = float_bits(np.array([0, 0, model.vocab_size, 1, 0]))

    @property
    def hidden(self) -> Tensor:
        """[rows, hidden size]: the backbone's output."""
        return self.memories.hidden

    def reserve_extras(self, extras: int, top_k: int) -> None:
        """Make room for a policy's `extras` and its `top_k` tokens. Call it before any capture."""
        self._extras_in_use.add(extras)
        if top_k > self.ranked.size(2):
            self.ranked = self.ranked.new_zeros(len(self.ranked), 2, top_k)

    def add(
        self,
        slot: int,
        sampling: Sampling,
        prompt_length: int,
        from_filtered: bool,
        resamples: bool,
        extras: int,
    ) -> None:
        vocab, greedy = self.model.vocab_size, sampling.temperature == 0
        applied = Sampling() if greedy else sampling  # a greedy request ignores its filters
        top_k = applied.top_k if 0 < applied.top_k < vocab else vocab
        filters = [applied.temperature, applied.min_p, top_k, applied.top_p, from_filtered]
        self._filters[slot] = float_bits(np.array(filters))
        self.seeds[slot] = (sampling.seed + 2**63) % 2**64 - 2**63  # wrapped into int64
        self.greedy[slot], self._resamples[slot] = greedy, resamples
        self.adjustments.add(slot, sampling, prompt_length)
        self.adjustments.compares[slot] = extras & DIVERGENCE
        needs = extras
        if resamples or not greedy or self._reads_draws(extras):
            needs |= SAMPLED
        if sampling.adjusts_logits:
            needs |= SAMPLED | ADJUSTED
        self._needs[slot] = needs

    def _reads_draws(self, extras: int) -> bool:
        """Whether even a greedy row with these extras needs `_Draws`."""
        return bool(extras & _READS_DRAWS or self._conditioning)

    def temper(self, slot: int, temperature: Callable[[int], float]) -> None:
        self._temperatures[slot, 0] = temperature

    def chunk_count(self, rows: int, needs: int = 0, captured: bool = False) -> int:
        return max(1, -(-rows // self._rows_per_chunk(needs, captured)))

    def _rows_per_chunk(self, needs: int, captured: bool = False) -> int:
        size = (PAIRED_CHUNK_BYTES if needs & _PAIRED else CHUNK_BYTES)[self.hidden.device.type]
        if self._buckets.padded and not captured:
            size = min(size, CHUNK_BYTES_BESIDE_GRAPHS)
        each = CONDITIONING_BYTES if self._conditioning else self.hidden.element_size()
        return max(1, size // (self.model.vocab_size * each))

    def sliced_logits(
        self, hidden: Tensor, beside: Tensor, reduce: Callable[[Tensor, Tensor], T]
    ) -> list[T]:
        """Outside any launch: `reduce` each slice of the logits, with its rows of `beside`."""

        def of_chunk(states: Tensor, own: Tensor) -> list[T]:  # its logits are freed on return
            logits = self.compute_logits(states)
            return [*map(reduce, logits.split(self.slice_rows), own.split(self.slice_rows))]

        count = self.chunk_count(len(hidden))
        chunks = map(of_chunk, hidden.tensor_split(count), beside.tensor_split(count))
        return [part for parts in chunks for part in parts]

    def plan(self, step: Step, tables: RequestTables) -> list[Launch]:
        """One launch for each set of needs among the step's reads."""
        needs, reads = self._needs.take(step.slots), step.reads
        if not len(reads.row):
            return []
        if not (needs.any() or step.bitmasks):
            return [self._plan_rows(step, 0, np.arange(len(reads.row)))]
        # Greedy rows join the sampled ones' launch, so that the head's weights are read once.
        if (needs == SAMPLED).any():
            needs[needs == 0] = SAMPLED
        needs[self._resamples[step.slots] & (step.windows.kind == Kind.VERIFY)] |= RESAMPLED
        if self._conditioning:
            needs[step.windows.kind == Kind.DENOISE] |= CONDITIONS
        needs = needs[reads.window]
        if step.bitmasks:
            frontier = np.full(len(step.slots), -1)
            repairing = list(step.bitmasks)
            frontier[repairing] = (step.windows.known - step.windows.sub_start)[repairing]
            needs[reads.column == frontier[reads.window]] |= SAMPLED | ADJUSTED | BITMASKED
        launches = self.adjustments.plan_counts(step, tables)
        for kind in np.flatnonzero(np.bincount(needs)).tolist():
            launches.append(self._plan_rows(step, kind, np.flatnonzero(needs == kind)))
        return launches

    def _plan_rows(self, step: Step, needs: int, index: np.ndarray) -> Launch:
        """The launch for those of `step.reads` at `index`."""
        parts = [np.array([step.reads.row.take(index), FIRST_READ + index])]
        if needs & SAMPLED:
            window = step.reads.window.take(index)
            tables = step.records, step.planes, step.reads
            parts.append(_plan_draws(*tables, index, self.seeds, self._filters))
            if self._conditioning:
                cells = step.slots[window] * self._conditioning.stride + step.reads.column[index]
                _Draws(*parts[-1]).soft_cell[:] = cells
            if needs & TEMPERED:
                self._plan_temperatures(_Draws(*parts[-1]), step, window)
        if needs & ADJUSTED:
            parts.append(self.adjustments.plan_edits(step, index))
            needs |= PENALISED if self.adjustments.penalised[step.slots[window]].any() else 0
        if needs & BITMASKED:
            parts.append(np.array([step.bitmasks[member] for member in window.tolist()]).T)
        if not self._buckets.padded:
            return Launch(None, partial(self._predict, needs, False), np.concatenate(parts))
        launch = self.idle_launch(needs, self._buckets.read_rows(len(index), _is_rare(needs)))
        np.concatenate(parts, out=launch.plan[:, : len(index)])
        return launch

    def _plan_temperatures(self, draws: Any, step: Step, window: np.ndarray) -> None:
        """Fill in the policy's, for this step and the last. `window` is that of each row."""
        own, which = np.unique(window, return_inverse=True)
        schedules, steps = self._temperatures[step.slots[own], 0], step.windows.block_step[own]
        now_and_before = [
            (temperature(at), temperature(max(0, at - 1)))
            for temperature, at in zip(schedules, steps.tolist(), strict=True)
        ]
        bits = float_bits(np.array(now_and_before))[which].T
        draws.policy_temperature[:], draws.previous_policy_temperature[:] = bits

    def idle_launch(self, needs: int, rows: int, captured: bool = False) -> Launch:
        """The launch that a graph holds for `needs`, with a plan that is all padding."""
        row = [0, PADDING]
        if needs & SAMPLED:
            soft_cell = self._conditioning.spare_cell if self._conditioning else 0
            row += [0, 0, 0, 0, 0, soft_cell, _ONE, _ONE, *self._filters[self._slots.spare]]
        if needs & ADJUSTED:
            row += self.adjustments.idle_edits()
            needs |= PENALISED
        plan = np.array(row, np.int64)
        if needs & BITMASKED:
            plan = np.append(plan, np.full(-(-self.model.vocab_size // 32), -1))
        key, program = ("head", needs, rows), partial(self._predict, needs, captured)
        return Launch(key, program, plan[:, None].repeat(rows, axis=1))

    def _every_need(self) -> list[int]:
        """Every set of needs that a row can have, under the policies in use."""
        sampled = [SAMPLED, SAMPLED | ADJUSTED, SAMPLED | ADJUSTED | BITMASKED]
        if not self.model.bidirectional:
            sampled += [needs | RESAMPLED for needs in sampled]
        if self._conditioning:
            sampled += [needs | CONDITIONS for needs in sampled if not needs & RESAMPLED]
        every: list[int] = []
        for extras in sorted(self._extras_in_use):
            every += [needs | extras for needs in sampled]
            if not self._reads_draws(extras):
                every.append(extras)
        return every

    def launches_to_capture(self) -> Iterator[Launch]:
        buckets = self._buckets
        for needs in self._every_need():
            sizes = buckets.rare_reads if _is_rare(needs) else buckets.reads
            most = buckets.read_rows(self._slots.capacity, True) if needs & BITMASKED else sizes[-1]
            yield from (self.idle_launch(needs, n, captured=True) for n in sizes[::-1] if n <= most)
        yield from map(self.adjustments.count_launch, buckets.rare_reads)

    def largest_launches(self) -> Iterator[Launch]:
        """For the memory profile: the launches that take the most memory outside graphs."""
        for needs in self._every_need():
            rows = self._slots.capacity if needs & BITMASKED else len(self.hidden)
            yield self.idle_launch(needs, min(rows, self._rows_per_chunk(needs)))

    def _predict(self, needs: int, captured: bool, plan: Tensor) -> None:
        for chunk in plan.tensor_split(self.chunk_count(plan.size(1), needs, captured), dim=1):
            self._predict_chunk(needs, chunk)

    def _predict_chunk(self, needs: int, plan: Tensor) -> None:
        logits = previous = self.compute_logits(self.hidden.index_select(0, plan[0]))
        if needs & _PAIRED:
            rows = _Draws(*plan[_DRAWS]).previous_row.clamp(min=0)
            previous = self.compute_logits(self.memories.states.index_select(0, rows))
        if needs & CONDITIONS and self._conditioning:
            draws = _Draws(*plan[_DRAWS])
            tempered = (
                logits / floats(draws.policy_temperature)[:, None] if needs & TEMPERED else logits
            )
            self._conditioning.keep(tempered, draws.soft_cell)
            del tempered
        size = self.slice_rows if needs & (ADJUSTED | _EXTRAS) else len(logits)
        for first in range(0, len(logits), size):
            own = slice(first, first + size)
            predicted = self._reduce(needs, logits[own], previous[own], plan[:, own])
            padded = F.pad(predicted, (0, PREDICTION_FIELDS - predicted.size(1)))
            self.predictions.index_copy_(1, plan[1, own], padded.T)

    def _reduce(self, needs: int, logits: Tensor, previous: Tensor, plan: Tensor) -> Tensor:
        """[rows, 6 or 7] predictions. `previous` has the last step's logits, if they are needed."""
        logits = self._adjust(needs, logits, plan)
        if needs & _PAIRED:
            previous = self._adjust(needs, previous, plan, as_previous=True)
        if needs & _EXTRAS:
            self._add_extras(needs, logits, previous, plan)
        if not needs & SAMPLED:
            return kernels.predict(logits, None, self.model)
        draws = _Draws(*plan[_DRAWS])
        purpose = Purpose.RESIDUAL if needs & RESAMPLED else Purpose.CANDIDATE
        key = noise_key(draws.seed, draws.step, draws.position, purpose)
        filters = kernels.Filters._make([*map(floats, draws[_FIRST_FILTER:]), key])
        if not needs & RESAMPLED:
            return kernels.predict(logits, filters, self.model)
        return kernels.resample(logits, previous, draws.token.contiguous(), filters, self.model)

    def _adjust(
        self, needs: int, logits: Tensor, plan: Tensor, as_previous: bool = False
    ) -> Tensor:
        if needs & ADJUSTED:
            edits = Edits(*plan[_EDITS])
            if as_previous:
                edits = edits._replace(context=edits.context + 1)
            bitmask = plan[_EDITS.stop :].T if needs & BITMASKED else None
            logits = self.adjustments.apply(logits, edits, bool(needs & PENALISED), bitmask)
        if needs & TEMPERED:
            draws = _Draws(*plan[_DRAWS])
            bits = draws.previous_policy_temperature if as_previous else draws.policy_temperature
            logits = logits.float().div_(floats(bits)[:, None])
        return logits

    def _add_extras(self, needs: int, logits: Tensor, previous: Tensor, plan: Tensor) -> None:
        logprobs, entries = self._logprobs(logits), plan[1]
        probabilities = logprobs.exp()
        if needs & TOP_TOKENS:
            ranked, tokens = probabilities.topk(self.ranked.size(2))
            self.ranked.index_copy_(0, entries, torch.stack([tokens.float(), ranked], dim=1))
        if needs & TOKEN_PROBABILITY:
            own = probabilities.gather(1, _Draws(*plan[_DRAWS]).token[:, None])
            self.extras[0].index_copy_(0, entries, own[:, 0])
        if needs & DIVERGENCE:
            divergence = (probabilities * (logprobs - self._logprobs(previous))).sum(1).clamp(min=0)
            is_first = _Draws(*plan[_DRAWS]).previous_row == NONE
            self.extras[1].index_copy_(0, entries, divergence.masked_fill(is_first, torch.inf))

    def _logprobs(self, logits: Tensor) -> Tensor:
        return allowed_logits(logits.to(torch.float32, copy=True), self.model).log_softmax(-1)


def extras_of(policy: Policy, tracing: bool) -> int:
    """The extras that a policy's rows need. A trace also shows a shadowed token's probability."""
    has_shadows = type(policy).shadow_rows is not Policy.shadow_rows
    extras = TOP_TOKENS if policy.wants_top_k else 0
    if policy.wants_token_probability or (tracing and has_shadows):
        extras |= TOKEN_PROBABILITY
    if policy.wants_divergence:
        extras |= DIVERGENCE
    if type(policy).step_temperature is not Policy.step_temperature:
        extras |= TEMPERED
    return extras


def _is_rare(needs: int) -> bool:
    """Whether few rows have these needs, so that fewer sizes of graph are captured for them."""
    return bool(needs & (ADJUSTED | RESAMPLED | _EXTRAS))


@compiled
def _plan_draws(
    windows: Windows,
    planes: np.ndarray,
    reads: Reads,
    chosen: np.ndarray,
    seeds: np.ndarray,
    filters: np.ndarray,
) -> np.ndarray:
    """[fields of _Draws, rows]. A peeked position takes the spare slot's filters, so is greedy."""
    draws = np.zeros((_FIRST_FILTER + filters.shape[1], len(chosen)), np.int64)
    for row, read in enumerate(chosen):
        index, column, draw = reads.window[read], reads.column[read], draws[:, row]
        window = windows[index]
        slot, position = window.slot, window.sub_start + column
        draw[0] = seeds[slot]
        draw[1] = window.step
        if window.kind == Kind.DRAFTING:  # with the noise of the step that will verify it
            draw[1] += position - window.known
        draw[2] = position
        if column < length(window):
            draw[3] = planes[BLOCK.tokens, index, column]
            draw[4] = planes[LINK.previous_row, index, column]
        for field, value in enumerate(filters[slot if column < length(window) else -1]):
            draw[_FIRST_FILTER + field] = value
    return draws
