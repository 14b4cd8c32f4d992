"""From hidden states to predictions, a bounded chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import statistics
from vllm_dllm.kernels.noise import Purpose, draw, noise_key
from vllm_dllm.model_executor.step.slots import grown, upload
from vllm_dllm.policies.base import Prediction

# The head's product wants many rows at once, and stays in the model's precision.
CHUNK_BYTES = 96 << 20
# A slice of that chunk is 8 MiB in float32. About ten tensors of its size live at once.
SLICE_LOGITS = 1 << 21
PLAIN, ADJUSTED, SAMPLED, RESAMPLED = range(4)  # the first two are greedy


class Reads(NamedTuple):
    """The positions that need logits. Every field is [positions], on the host."""

    slot: np.ndarray
    position: np.ndarray
    column: np.ndarray
    step: np.ndarray
    verifying: np.ndarray
    row: np.ndarray  # of the hidden states


_SETTINGS = np.dtype(
    [(name, np.float32) for name in ("temperature", "min_p", "top_p")]
    + [(name, np.int64) for name in ("top_k", "seed", "min_end")]
    + [(name, np.bool_) for name in ("greedy", "confidence_from_p", "resamples", "adjusted")]
)


class Head:
    def __init__(
        self,
        model: ModelTraits,
        compute_logits: Callable[[Tensor], Tensor],
        capacity: int,
        width: int,
        device: torch.device,
    ) -> None:
        self.model, self.compute_logits = model, compute_logits
        self.width, self.device = width, device
        self.settings = np.zeros(capacity, _SETTINGS)
        self.slice_rows = max(1, SLICE_LOGITS // model.vocab_size)
        self._adjustments: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        # The residual needs all of a draft's distribution. Its hidden state gives that again.
        self._draft_hidden: Tensor | None = None

    def grow(self, capacity: int) -> None:
        self.settings = grown(self.settings, capacity)

    def add(
        self, slot: int, sampling: Sampling, prompt_length: int, from_p: bool, resamples: bool
    ) -> None:
        vocab, greedy = self.model.vocab_size, sampling.temperature == 0
        adjusted = bool(sampling.logit_bias or sampling.min_tokens)
        filters = Sampling(temperature=1.0) if greedy else sampling
        self.settings[slot] = (
            filters.temperature,
            filters.min_p,
            filters.top_p,
            filters.top_k if 0 < filters.top_k < vocab else vocab,
            (sampling.seed + 2**63) % 2**64 - 2**63,
            prompt_length + sampling.min_tokens,
            greedy,
            from_p,
            resamples,
            adjusted,
        )
        self._adjustments.pop(slot, None)
        if adjusted:
            self._adjustments[slot] = (
                upload(np.array(list(sampling.logit_bias), np.int64), self.device),
                upload(np.clip([*sampling.logit_bias.values()], -1e6, 1e6), self.device).float(),
                upload(np.array(sampling.stop_ids, np.int64), self.device),
            )

    def predict(self, hidden: Tensor, reads: Reads, drafts: Tensor) -> Prediction:
        """Every field of the result is [positions], like `drafts`."""
        count = len(reads.slot)
        result = Prediction(
            *(torch.zeros(count, dtype=torch.long, device=self.device) for _ in range(2)),
            *(torch.zeros(count, device=self.device) for _ in fields(Prediction)[2:]),
        )
        settings = self.settings[reads.slot]
        mode = np.where(settings["greedy"], PLAIN + settings["adjusted"], SAMPLED)
        mode[settings["resamples"] & reads.verifying] = RESAMPLED
        self._keep_drafts(hidden, reads, settings["resamples"] & ~reads.verifying)
        by_mode = np.argsort(mode, kind="stable")
        for chunk in np.array_split(by_mode, self.chunk_count(count, hidden)):
            self._predict_chunk(hidden, reads, drafts, chunk, mode[chunk], result)
        return result

    def chunk_count(self, rows: int, hidden: Tensor) -> int:
        return max(1, -(-rows // self._chunk_rows(hidden)))

    def _chunk_rows(self, hidden: Tensor) -> int:
        return max(1, CHUNK_BYTES // (self.model.vocab_size * hidden.element_size()))

    def _predict_chunk(
        self,
        hidden: Tensor,
        reads: Reads,
        drafts: Tensor,
        chunk: np.ndarray,
        modes: np.ndarray,  # sorted
        result: Prediction,
    ) -> None:
        places, source_rows = upload(np.stack([chunk, reads.row[chunk]]), self.device)
        logits, first = self.compute_logits(hidden[source_rows]), 0
        while first < len(chunk):
            mode = modes[first]
            end = int(np.searchsorted(modes, mode, side="right"))
            if mode != PLAIN or not statistics.is_fused(logits):
                end = min(end, first + self.slice_rows)
            part, index = Reads(*(column[chunk[first:end]] for column in reads)), places[first:end]
            for name, value in self._reduce(logits[first:end], part, mode, drafts[index]).items():
                getattr(result, name).index_copy_(0, index, value)
            first = end

    def profile(self, hidden: Tensor) -> None:
        """Reach the most scratch memory that a step can need, before the cache is sized."""
        count = min(self._chunk_rows(hidden), len(self.settings) * self.width)
        zeros = np.zeros(count, np.int64)
        self.add(0, Sampling(temperature=1.0, top_p=0.5), 0, True, not self.model.bidirectional)
        for verifying in (False,) if self.model.bidirectional else (False, True):
            reads = Reads(zeros, zeros, zeros, zeros, np.full(count, verifying), zeros)
            self.predict(hidden, reads, upload(zeros, self.device))

    def _keep_drafts(self, hidden: Tensor, reads: Reads, keep: np.ndarray) -> None:
        if not keep.any():
            return
        old, size = self._draft_hidden, len(self.settings) * self.width
        stored = old if old is not None else hidden.new_zeros(0, hidden.size(1))
        if len(stored) < size:
            stored = torch.cat([stored, stored.new_zeros(size - len(stored), hidden.size(1))])
        place = upload((reads.slot * self.width + reads.column)[keep], self.device)
        stored[place] = hidden[upload(reads.row[keep], self.device)]
        self._draft_hidden = stored

    def _adjusted(self, logits: Tensor, reads: Reads) -> Tensor:
        logits = statistics.allowed_logits(logits, self.model)
        settings = self.settings[reads.slot]
        for slot in np.unique(reads.slot[settings["adjusted"]]):
            bias_ids, biases, stop_ids = self._adjustments[slot]
            own = reads.slot == slot
            early = own & (reads.position < settings["min_end"])
            logits[upload(np.argwhere(own), self.device), bias_ids] += biases
            logits[upload(np.argwhere(early), self.device), stop_ids] = statistics.BANNED
        return logits

    def _reduce(self, logits: Tensor, reads: Reads, mode: int, drafts: Tensor) -> dict[str, Tensor]:
        if mode == PLAIN:
            raw = statistics.summarise_allowed(logits, self.model)
        else:
            raw = statistics.summarise(logits := self._adjusted(logits, reads))
        values = {
            "top": raw.top,
            "candidate": raw.top,
            "confidence": raw.top_probability,
            "entropy": raw.entropy,
            "margin": raw.margin,
            "logit_margin": raw.logit_margin,
        }
        if mode in (PLAIN, ADJUSTED):
            return values
        filtered = self._filter(logits, reads)
        p = filtered.softmax(-1)
        if mode == RESAMPLED:
            drafter = self._draft_distribution(reads)
            ratio = _at(p, drafts) / _at(drafter, drafts).clamp(min=1e-12)
            candidate = draw(statistics.residual(p, drafter), self._key(reads, Purpose.RESIDUAL))
            return values | {"candidate": candidate, "draft_ratio": ratio}

        candidate = draw(p, self._key(reads, Purpose.CANDIDATE))
        values["candidate"] = candidate
        values["confidence"] = _at(logits, candidate).exp() * raw.top_probability
        from_p = self.settings["confidence_from_p"][reads.slot]
        if from_p.any():
            sampled, chosen = statistics.summarise(filtered), upload(from_p, self.device)
            values["confidence"] = _at(p, candidate).where(chosen, values["confidence"])
            values["entropy"] = sampled.entropy.where(chosen, raw.entropy)
            values["margin"] = sampled.margin.where(chosen, raw.margin)
        return values

    def _draft_distribution(self, reads: Reads) -> Tensor:
        assert self._draft_hidden is not None
        place = upload(reads.slot * self.width + reads.column, self.device)
        logits = self._adjusted(self.compute_logits(self._draft_hidden[place]), reads)
        return self._filter(logits.sub_(logits.amax(-1, keepdim=True)), reads).softmax(-1)

    def _filter(self, logits: Tensor, reads: Reads) -> Tensor:
        settings = self.settings[reads.slot]
        cut = (settings["top_k"] < self.model.vocab_size) | (settings["top_p"] < 1)
        temperature, min_p, top_k, top_p = (
            upload(settings[name].copy(), self.device)[:, None]
            for name in ("temperature", "min_p", "top_k", "top_p")
        )
        depth = int(settings["top_k"][cut].max(initial=0))
        return statistics.sampling_logits(logits, temperature, min_p, top_k, top_p, depth)

    def _key(self, reads: Reads, purpose: Purpose) -> Tensor:
        counters = np.stack([self.settings["seed"][reads.slot], reads.step, reads.position])
        seed, step, position = upload(counters, self.device)
        return noise_key(seed, step, position, purpose)


def _at(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[:, None])[:, 0]
