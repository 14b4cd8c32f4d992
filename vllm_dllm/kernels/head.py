"""From a chunk of logits to what policies read. Each function may overwrite its logits.

A result is [rows, columns] in float32, with the columns of `Prediction` in order. The mask, and
ids with no token, are never drawn. A logit at `statistics.BANNED` is never drawn either. No row's
result depends on the other rows, or on their count.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels import head_numpy, head_torch
from vllm_dllm.kernels.recorder import one_launch
from vllm_dllm.kernels.statistics import Filters
from vllm_dllm.kernels.switches import enabled

__all__ = ["Filters", "predict", "resample"]

# The logits taken at once where scratch memory grows with them. NumPy's suit a CPU's cache.
SLICE_LOGITS = {head_numpy: 1 << 18, head_torch: 1 << 21}


@one_launch
def predict(logits: Tensor, filters: Filters | None, model: ModelTraits) -> Tensor:
    """[rows, 6]. With no filters, every row is greedy."""
    head = implementation(logits.device)
    return _in_slices(head, head.predict, [logits], filters, model)


@one_launch
def resample(
    logits: Tensor, draft_logits: Tensor, drafts: Tensor, filters: Filters, model: ModelTraits
) -> Tensor:
    """[rows, 7], for a verify pass: the candidate is drawn from the residual. No row is greedy."""
    head = implementation(logits.device)
    return _in_slices(head, head.resample, [logits, draft_logits, drafts], filters, model)


def implementation(device: torch.device) -> ModuleType:
    if not enabled("head"):
        return head_torch
    if device.type == "cpu":
        return head_numpy
    from vllm_dllm.kernels import head_triton

    return head_triton


def _in_slices(
    head: ModuleType,
    function: Callable[..., Tensor],
    tensors: list[Tensor],
    filters: Filters | None,
    model: ModelTraits,
) -> Tensor:
    rows, width = tensors[0].shape
    size = max(1, SLICE_LOGITS.get(head, rows * width) // width)
    if rows <= size:
        return function(*tensors, filters, model)

    def reduce(first: int) -> Tensor:
        own = slice(first, first + size)
        own_filters = filters and Filters(*(column[own] for column in filters))
        return function(*(tensor[own] for tensor in tensors), own_filters, model)

    firsts = range(0, rows, size)
    if head is not head_numpy or width <= head_numpy.SORTED:
        return torch.cat([reduce(first) for first in firsts])
    # NumPy uses one core, but on wide rows it mostly runs without Python's lock.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return torch.cat(list(threads.map(reduce, firsts)))
