"""From a chunk of logits to what policies read. Each function may overwrite its logits.

A result is [rows, columns] in float32, with the columns of `Prediction` in order. The mask, and
ids with no token, are never drawn. A logit at `statistics.BANNED` is never drawn either.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import statistics
from vllm_dllm.kernels.noise import draw
from vllm_dllm.kernels.recorder import one_launch

# A slice is 8 MiB in float32, which suits a CPU's cache.
SLICE_LOGITS = 1 << 21


class Filters(NamedTuple):
    """Every field is [rows], contiguous, and float32 but for `key`."""

    temperature: Tensor  # 0 is greedy
    min_p: Tensor
    top_k: Tensor  # the vocabulary's size cuts nothing
    top_p: Tensor
    confidence_from_p: Tensor  # 1 reads confidence, entropy and margin after the filters
    key: Tensor  # of the noise


@one_launch
def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    """[rows, 6]. With no filters, every row is greedy."""
    return torch.cat([_predict(logits[s], _cut(filters, s), model) for s in _slices(logits)])


@one_launch
def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    """[rows, 7], for a verify pass: the candidate is drawn from the residual. No row is greedy."""
    parts = []
    for rows in _slices(logits):
        own, allowed = _cut(filters, rows), statistics.allowed_logits(logits[rows], model)
        assert own is not None
        raw = statistics.summarise(allowed)
        drafter = statistics.allowed_logits(draft_logits[rows], model)
        drafter = _filter(drafter.sub_(drafter.amax(-1, keepdim=True)), own).softmax(-1)
        p = _filter(allowed, own).softmax(-1)
        ratio = _at(p, drafts[rows]) / _at(drafter, drafts[rows]).clamp(min=1e-12)
        candidate = draw(statistics.residual(p, drafter), own.key)
        figures = raw.top_probability, raw.entropy, raw.margin, raw.logit_margin, ratio
        parts.append(torch.stack([raw.top, candidate, *figures], dim=1))
    return torch.cat(parts)


def _slices(logits: Tensor) -> list[slice]:
    size = max(1, SLICE_LOGITS // logits.size(1))
    return [slice(first, first + size) for first in range(0, len(logits), size)]


def _cut(filters: Filters | None, rows: slice) -> Filters | None:
    return filters and Filters(*(column[rows] for column in filters))


def _predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    raw = statistics.summarise(logits := statistics.allowed_logits(logits, model))
    candidate, confidence, entropy, margin = raw.top, raw.top_probability, raw.entropy, raw.margin
    if filters is not None:
        filtered, sampled = _filter(logits, filters), filters.temperature > 0
        p = filtered.softmax(-1)
        candidate = draw(p, filters.key).where(sampled, raw.top)
        confidence = _at(logits, candidate).exp() * raw.top_probability
        after, from_p = statistics.summarise(filtered), sampled & (filters.confidence_from_p > 0)
        confidence = _at(p, candidate).where(from_p, confidence)
        entropy, margin = after.entropy.where(from_p, entropy), after.margin.where(from_p, margin)
    return torch.stack([raw.top, candidate, confidence, entropy, margin, raw.logit_margin], dim=1)


def _filter(logits: Tensor, filters: Filters) -> Tensor:
    temperature, min_p, top_k, top_p = (column[:, None] for column in filters[:4])
    cuts = (top_k < logits.size(1)) | (top_p < 1)
    temperature, depth = temperature.where(temperature > 0, 1.0), int((top_k * cuts).max())
    return statistics.sampling_logits(logits, temperature, min_p, top_k.long(), top_p, depth)


def _at(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[:, None])[:, 0]
