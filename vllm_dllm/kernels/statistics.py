"""Reduce rows of logits to the few numbers that policies read."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits

# Stands for minus infinity. It is finite, so that 0 * logit stays 0.
BANNED = -1e30
NO_TOKEN = 2 * BANNED  # ranks last even in a row that bans every token
LOGIT_LIMIT = 1e20
HOTTEST = 1e15  # at a higher temperature, a banned token would have some weight
NO_WEIGHT = -1e4  # its exponential is 0
RARE_DRAFT = 1e-12  # the least probability that a draft's ratio is divided by

Array = TypeVar("Array", Tensor, np.ndarray)


class Filters(NamedTuple):
    """Every field is [rows], contiguous, and float32 but for `key`."""

    temperature: Tensor  # 0 is greedy
    min_p: Tensor
    top_k: Tensor  # the vocabulary's size cuts nothing
    top_p: Tensor
    confidence_from_p: Tensor  # 1 reads confidence, entropy and margin after the filters
    key: Tensor  # of the noise


class Summary(NamedTuple):
    """Of one distribution for each row. Every field is [rows]."""

    top: Tensor  # the likeliest token; ties go to the lowest id
    top_probability: Tensor
    margin: Tensor  # between the two largest probabilities
    logit_margin: Tensor
    entropy: Tensor


def allowed_logits(logits: Tensor, model: ModelTraits) -> Tensor:
    """To float32, in place if it already is, less the mask and the ids that have no token.

    NaN must not reach a sort or a draw. Minus infinity is banned.
    """
    logits = logits.float().nan_to_num_(-LOGIT_LIMIT).clamp_(BANNED, LOGIT_LIMIT)
    logits[:, model.mask_id] = NO_TOKEN
    logits[:, model.tokenizer_size :] = NO_TOKEN
    return logits


def is_fused(logits: Tensor) -> bool:
    """Whether `summarise_allowed` needs no scratch memory."""
    return logits.is_cuda


def summarise_allowed(logits: Tensor, model: ModelTraits) -> Summary:
    """`summarise(allowed_logits(...))`, in one pass over the logits on a GPU."""
    if logits.is_cuda:
        from vllm_dllm.kernels import statistics_triton

        return statistics_triton.summarise_allowed(logits, model)
    return summarise(allowed_logits(logits, model))


def _top_two(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two largest values, and the first's id. Only a maximum with no index is fast."""
    size = math.gcd(logits.size(-1), 128)
    buckets, rows = (
        logits.unflatten(-1, (-1, size)),
        torch.arange(len(logits), device=logits.device),
    )
    peaks = buckets.amax(-1)
    bucket = peaks.argmax(-1)
    inside = buckets[rows, bucket]
    largest, place = inside.max(-1)
    peaks[rows, bucket] = inside.scatter_(-1, place[:, None], BANNED).amax(-1)
    return largest, peaks.amax(-1), bucket * size + place


def summarise(logits: Tensor) -> Summary:
    """Summarise softmax(logits). Leaves `logits` less their maximum, in place."""
    largest, second, top = _top_two(logits)
    second = second - largest
    weights = (logits.sub_(largest[:, None]) * math.log2(math.e)).exp2_()  # exp is slower
    total = weights.sum(-1)
    return Summary(
        top=top,
        top_probability=1 / total,
        margin=(1 - second.exp()) / total,
        logit_margin=-second,
        entropy=total.log() - weights.mul_(logits).sum(-1) / total,
    )


def sampling_logits(
    logits: Tensor,  # [rows, vocab], with a maximum of 0 in each row
    temperature: Tensor,  # [rows, 1], like the three filters
    min_p: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    sort_depth: int,  # the largest top_k among rows with a top-k or top-p cut, or 0
) -> Tensor:
    """Apply temperature, min-p, top-k and top-p, in vLLM's order."""
    scaled = (logits / temperature).masked_fill_(logits <= BANNED / 2, BANNED).clamp_(min=BANNED)
    floor = min_p.log()
    if sort_depth:
        ranked = scaled.topk(sort_depth).values
        kth = ranked.gather(-1, top_k.clamp(max=sort_depth) - 1)
        floor = torch.where(top_k <= sort_depth, torch.maximum(floor, kth), floor)
        shares = ranked.masked_fill(ranked < floor, -math.inf).softmax(-1)
        needed = (shares.cumsum(-1) - shares < top_p).sum(-1, keepdim=True)
        nucleus_floor = ranked.gather(-1, needed.clamp(min=1) - 1)
        floor = torch.where(top_p < 1, torch.maximum(floor, nucleus_floor), floor)
    return scaled.masked_fill_(scaled < floor, BANNED)


def never_greedy(temperature: Array) -> Array:
    """For rows that are filtered whatever their temperature, such as a chunk's padding."""
    return temperature + (temperature == 0)


def residual(verifier: Array, drafter: Array) -> Array:
    """What to draw from after a rejection: the verifier's excess, or with none, the verifier."""
    excess = (verifier - drafter).clip(min=0)
    return excess + verifier * (excess.sum(-1) == 0)[:, None]
