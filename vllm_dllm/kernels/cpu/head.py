"""What a greedy row needs of its logits, in two passes over them and with no copy."""

import math

import numpy as np
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels.cpu.threads import DTYPES, Floats, Values, inlined, launch, own_share
from vllm_dllm.kernels.cpu.vectors import (
    LANES,
    Vector,
    at,
    exp,
    filled,
    lane_numbers,
    load,
    max_of,
    maximum,
    minimum,
    sum_of,
    where,
)
from vllm_dllm.kernels.statistics import BANNED, LOGIT_LIMIT, NO_TOKEN

SPAN = 1024  # logits that are summed in float32. A longer sum would lose its small terms.


def greedy(logits: Tensor, model: ModelTraits, columns: int) -> np.ndarray:
    """[rows, columns], of which the first six are `head.predict`'s with no filters."""
    if logits.dtype not in DTYPES or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    (rows, width), stride = logits.shape, logits.stride(0)
    result = np.empty((rows, columns), np.float32)
    sizes = rows, stride, columns, min(width, model.tokenizer_size), model.mask_id
    launch(_greedy, logits.dtype, rows * width, logits.data_ptr(), result.ctypes.data, *sizes)
    return result


@inlined
def _greedy(
    logits: Values, result: Floats, rows: int, stride: int, columns: int, tokens: int, mask_id: int
) -> None:
    for row in own_share(rows):
        own, figures = at(logits, row * stride), at(result, row * columns)
        top_id, top, second = _top_two(own, tokens, mask_id)
        total = moment = 0.0
        for start in range(0, tokens, SPAN):
            weights = moments = filled(0)
            for i in range(start, min(start + SPAN, tokens), LANES):
                z = _allowed(own, i, tokens, mask_id) - top
                weight = exp(z)
                weights += weight
                moments += weight * z
            total += sum_of(weights)
            moment += sum_of(moments)
        figures[0] = figures[1] = top_id
        figures[2] = 1 / total
        figures[3] = math.log(total) - moment / total
        figures[4] = (1 - math.exp(second - top)) / total
        figures[5] = top - second


@inlined
def _allowed(logits: Values, start: int, tokens: int, mask_id: int) -> Vector:
    """`statistics.allowed_logits`, for one vector."""
    z = load(logits, start, tokens)
    z = where(z == z, minimum(maximum(z, BANNED), LOGIT_LIMIT), -LOGIT_LIMIT)
    if start + LANES > tokens or start <= mask_id < start + LANES:
        ids = lane_numbers() + start
        z = where((ids == mask_id) | (ids >= tokens), NO_TOKEN, z)
    return z


@inlined
def _top_two(logits: Values, tokens: int, mask_id: int) -> tuple[float, float, float]:
    """The first id with the highest logit, that logit, and the highest of the others."""
    tops = seconds = filled(NO_TOKEN)
    ids = top_ids = lane_numbers()
    for i in range(0, tokens, LANES):
        z = _allowed(logits, i, tokens, mask_id)
        top_ids = where(tops < z, ids, top_ids)
        seconds, tops = maximum(seconds, minimum(tops, z)), maximum(tops, z)
        ids += LANES
    top = max_of(tops)
    top_id = -max_of(where(tops == top, 0 - top_ids, -math.inf))
    return abs(top_id), top, max_of(where(top_ids == top_id, seconds, tops))
