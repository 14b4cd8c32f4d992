"""Rules that choose positions, shared by the policies. Ties go to the lowest position."""

import math

import torch
from torch import Tensor

from vllm_dllm.policies.base import Prediction
from vllm_dllm.policies.options import Choice, Integer, Number, Option, Options

TOKENS_PER_STEP = Integer(1, low=1)
ORDER = Choice("confidence", "entropy", "margin", "left_to_right")
PICK_OPTIONS: dict[str, Option] = {
    "tokens_per_step": TOKENS_PER_STEP,
    "threshold": Number(0.9, 0, 1),
    "unmask_rule": Choice("threshold", "factor"),
    "factor": Number(1.0, 0, exclude_low=True),
}


def priority(prediction: Prediction, options: Options) -> Tensor:
    """The score that the option `order` ranks by, highest first."""
    score = torch.where(options.chose("order", "confidence"), prediction.confidence, 0.0)
    score = torch.where(options.chose("order", "entropy"), -prediction.entropy, score)
    return torch.where(options.chose("order", "margin"), prediction.margin, score)


def invert(order: Tensor) -> Tensor:
    """Turn each row's list of positions into each position's place in that list."""
    places = torch.arange(order.size(1), device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places)


def by_falling_score(score: Tensor, among: Tensor) -> Tensor:
    return torch.where(among, score, -math.inf).argsort(dim=1, descending=True, stable=True)


def top(score: Tensor, among: Tensor, count: Tensor | int) -> Tensor:
    """The `count` positions of `among` with the highest score."""
    return among & (invert(by_falling_score(score, among)) < count)


def parallel_set(confidence: Tensor, rank: Tensor, options: Options) -> Tensor:
    """The threshold rule or the factor rule, given each position's rank by confidence."""
    # The top k fit if (k + 1)(1 - c) < factor, where c is the k-th confidence and k is rank + 1.
    # That product never falls as k grows, so the positions that fit are a prefix of the ranking.
    fits_factor = (rank + 2) * (1 - confidence) < options.factor
    by_factor = options.chose("unmask_rule", "factor")
    return torch.where(by_factor, fits_factor, confidence > options.threshold)


def pick(confidence: Tensor, among: Tensor, count: Tensor | int, options: Options) -> Tensor:
    """The parallel set of `among`, or its top `count` if that is larger. Reads PICK_OPTIONS."""
    rank = invert(by_falling_score(confidence, among))
    return among & (parallel_set(confidence, rank, options) | (rank < count))
