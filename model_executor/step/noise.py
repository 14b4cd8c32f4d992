"""For a model with noisy blocks: the random token that stands in each mask's place."""

import numpy as np

from vllm_dllm.kernels.noise import MULTIPLIERS, Purpose
from vllm_dllm.model_executor.compiled import compiled
from vllm_dllm.model_executor.step.planes import BLOCK
from vllm_dllm.model_executor.step.windows import Windows, length
from vllm_dllm.scheduler.geometry import NONE

_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(np.uint64, MULTIPLIERS)


@compiled
def fill_masks(
    windows: Windows,
    planes: np.ndarray,
    positions: np.ndarray,
    input_ids: np.ndarray,
    seeds: np.ndarray,
    tokens: int,
) -> None:
    """Replace each NONE among the rows' `input_ids`, and in the blocks that the policies see."""
    for index, window in enumerate(windows):
        seed, step = seeds[window.slot], window.step
        for row in range(window.first_row, window.first_row + window.rows):
            if input_ids[row] == NONE:
                input_ids[row] = _token(seed, step, positions[row], tokens)
        for column in range(length(window)):
            if planes[BLOCK.tokens, index, column] == NONE:
                noise = _token(seed, step, window.sub_start + column, tokens)
                planes[BLOCK.tokens, index, column] = noise


@compiled
def _token(seed: int, step: int, position: int, tokens: int) -> int:
    """`random_token` of `noise_key`, which take too many calls of torch for the host's loop."""
    place = (step << 32) + (position << 4) + Purpose.CANVAS.value
    key = _fold(_fold(np.uint64(seed), np.uint64(0)), np.uint64(place))
    return int(key >> np.uint64(33)) % tokens


@compiled
def _fold(key: np.uint64, value: np.uint64) -> np.uint64:
    x = (key + value + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _FIRST_MIX
    x = (x ^ (x >> np.uint64(27))) * _SECOND_MIX
    return x ^ (x >> np.uint64(31))
