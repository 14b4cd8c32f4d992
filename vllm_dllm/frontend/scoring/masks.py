"""The masks whose weighted logprobs sum to the bound of Nie et al. (arXiv 2502.09992).

For `L` tokens the bound is a mean over `k` from 1 to `L`, and over the masks of `k` tokens, of
`L / k` times the summed logprobs of the masked tokens.
"""

import math
from collections import defaultdict
from itertools import combinations

import numpy as np

Masks = dict[tuple[int, ...], float]
"""The weight of each set of masked positions."""


def mask_count(length: int, samples: int) -> int:
    """The most masks that `draw_masks` gives."""
    return min(samples, 2**length - 1)


def draw_masks(span: range, samples: int, rng: np.random.Generator) -> Masks:
    """Every mask if there are at most `samples`. Else a sample, whose sizes are evenly spread."""
    length = len(span)
    if 2**length - 1 <= samples:
        weights = {size: 1 / (size * math.comb(length, size)) for size in range(1, length + 1)}
        return {mask: weights[size] for size in weights for mask in combinations(span, size)}
    masks: Masks = defaultdict(float)
    sizes = (np.arange(samples) * length + rng.integers(length)) // samples + 1
    for size in sizes.tolist():
        chosen = span.start + np.sort(rng.choice(length, size, replace=False))
        masks[tuple(chosen.tolist())] += length / (size * samples)
    return masks
