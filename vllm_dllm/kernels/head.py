"""From a chunk of logits to what policies read. Each function may overwrite its logits.

A result is [rows, columns] in float32, with the columns of `Prediction` in order. The mask, and
ids with no token, are never drawn. A logit at `statistics.BANNED` is never drawn either. No row's
tokens depend on the other rows, or on their count.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import head_numpy, head_torch
from vllm_dllm.kernels.launches import one_launch
from vllm_dllm.kernels.statistics import Filters
from vllm_dllm.kernels.switches import enabled

__all__ = ["Filters", "predict", "resample"]

# All but the Triton kernels copy their logits, so they take this many at a time: 8 MiB.
SLICE_LOGITS = 1 << 21


@one_launch
def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    """[rows, 6]. With no filters, every row is greedy."""
    head = implementation(logits.device)
    return _in_slices(head.predict, [logits], filters, model)


@one_launch
def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    """[rows, 7], for a verify pass: the candidate is drawn from the residual.

    A temperature of 0 counts as 1, so `greedy_accept=ratio` compares the plain distributions. In
    the implementations, `p` is the verifier's distribution and `q` the drafter's.
    """
    head = implementation(logits.device)
    return _in_slices(head.resample, [logits, draft_logits, drafts], filters, model)


def implementation(device: torch.device) -> ModuleType:
    if not enabled("head"):
        return head_torch
    if device.type == "cpu":
        return head_numpy
    from vllm_dllm.kernels import head_triton

    return head_triton


def _in_slices(
    function: Callable[..., Tensor],
    tensors: list[Tensor],
    filters: Filters | None,
    model: ModelTraits,
) -> Tensor:
    rows, width = tensors[0].shape
    size = max(1, SLICE_LOGITS // width)
    if rows <= size or (tensors[0].is_cuda and enabled("head")):
        return function(*tensors, filters, model)
    results = []
    for first in range(0, rows, size):
        own = slice(first, first + size)
        own_filters = filters and Filters(*(column[own] for column in filters))
        results.append(function(*(tensor[own] for tensor in tensors), own_filters, model))
    return torch.cat(results)
