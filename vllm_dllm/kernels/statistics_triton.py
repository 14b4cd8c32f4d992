"""`statistics.summarise_allowed` as one kernel that reads each logit once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels.statistics import BANNED, LOGIT_LIMIT, Summary

TILE = 4096


@triton.jit
def summarise_kernel(
    logits: tl.tensor,
    tops: tl.tensor,
    figures: tl.tensor,  # [rows, 4]
    row_stride: int,
    size: int,
    mask_id: int,
    TILE: tl.constexpr,
    BANNED: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full((), BANNED, tl.float32)
    second = tl.full((), BANNED, tl.float32)
    top = tl.full((), 0, tl.int32)
    # With d = logit - largest: the sums of exp(d) and of d exp(d), rescaled as largest rises.
    total = tl.full((), 0.0, tl.float32)
    moment = tl.full((), 0.0, tl.float32)
    for first in range(0, size, TILE):
        ids = first + tl.arange(0, TILE)
        z = tl.load(logits + row * row_stride + ids, ids < size, 0.0).to(tl.float32)
        z = tl.minimum(tl.maximum(tl.where(z == z, z, -LIMIT), -LIMIT), LIMIT)
        z = tl.where((ids < size) & (ids != mask_id), z, BANNED)
        best = tl.max(z)
        best_id = tl.min(tl.where(z == best, ids, size))
        runner_up = tl.max(tl.where(ids == best_id, BANNED, z))
        second = tl.maximum(tl.maximum(second, runner_up), tl.minimum(largest, best))
        top = tl.where(best > largest, best_id, top)
        shift = largest - tl.maximum(largest, best)
        largest = tl.maximum(largest, best)
        weights = tl.exp(z - largest)
        moment = tl.exp(shift) * (moment + shift * total) + tl.sum(weights * (z - largest))
        total = tl.exp(shift) * total + tl.sum(weights)
    tl.store(tops + row, top)
    tl.store(figures + 4 * row, 1 / total)
    tl.store(figures + 4 * row + 1, (1 - tl.exp(second - largest)) / total)
    tl.store(figures + 4 * row + 2, largest - second)
    tl.store(figures + 4 * row + 3, tl.log(total) - moment / total)


def summarise_allowed(logits: Tensor, model: ModelTraits) -> Summary:
    rows = len(logits)
    top, figures = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows, 4).float()
    bounds = logits.stride(0), model.tokenizer_size, model.mask_id
    summarise_kernel[(rows,)](logits, top, figures, *bounds, TILE, BANNED, LOGIT_LIMIT, num_warps=8)
    return Summary(top, *figures.unbind(1))
