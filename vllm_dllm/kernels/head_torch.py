"""The plain twin of the head's kernels: slow, on any device, and with no read by the host."""

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import statistics
from vllm_dllm.kernels.noise import draw
from vllm_dllm.kernels.statistics import Filters


def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    logits = statistics.allowed_logits(logits, model)
    candidate = top = logits.argmax(-1)
    p = logits.softmax(-1)
    if filters is not None:
        sampled, filtered = filters.temperature > 0, _filtered(logits, filters)
        candidate = draw(filtered, filters.key).where(sampled, top)
        p = filtered.where((sampled & (filters.confidence_from_p > 0))[:, None], p)
    figures = _at(p, candidate), torch.special.entr(p).sum(-1), _margin(p), _margin(logits)
    return torch.stack([top.float(), candidate.float(), *figures], dim=1)


def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    p = _filtered(statistics.allowed_logits(logits, model), filters)
    q = _filtered(statistics.allowed_logits(draft_logits, model), filters)
    result = predict(logits, None, model)
    result[:, 1] = draw(statistics.residual(p, q), filters.key)
    ratio = _at(p, drafts) / _at(q, drafts).clamp(min=statistics.RARE_DRAFT)
    return torch.cat([result, ratio[:, None]], dim=1)


def _filtered(logits: Tensor, filters: Filters) -> Tensor:
    """The distribution after temperature, min-p, top-k and top-p, in vLLM's order."""
    temperature, min_p, top_k, top_p = (column[:, None] for column in filters[:4])
    temperature = statistics.never_greedy(temperature).clamp(max=statistics.HOTTEST)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    ranked = weights.sort(descending=True).values
    floor = ranked.gather(-1, top_k.long().clamp(1, logits.size(1)) - 1).maximum(min_p)
    running = (ranked * (ranked >= floor)).cumsum(-1, dtype=torch.float64)
    last = (running < top_p * running[:, -1:]).sum(-1, keepdim=True)
    floor = floor.where(top_p >= 1, ranked.gather(-1, last))
    weights = weights * (weights >= floor)
    return weights / weights.sum(-1, keepdim=True)


def _margin(table: Tensor) -> Tensor:
    first, second = table.topk(2).values.unbind(1)
    return first - second


def _at(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[:, None])[:, 0]
