"""The estimator of the bound, on a made-up model whose exact bound is known."""

from collections import Counter
from itertools import permutations
from statistics import fmean, stdev

import numpy as np
import pytest

from vllm_dllm.frontend.scoring.masks import draw_masks, mask_count

SPAN = range(3, 9)


def logprob(position, mask):
    return -position * len(mask) ** 2 / 50 - (position + 1 in mask)


def estimate(samples, seed):
    masks = draw_masks(SPAN, samples, np.random.default_rng(seed))
    assert len(masks) <= mask_count(len(SPAN), samples)
    return sum(weight * logprob(i, mask) for mask, weight in masks.items() for i in mask)


def chain_rule(order):
    return sum(logprob(position, order[step:]) for step, position in enumerate(order))


EXACT = fmean(map(chain_rule, permutations(SPAN)))


def test_enough_samples_give_the_mean_over_every_order():
    assert estimate(63, seed=0) == pytest.approx(EXACT) == estimate(128, seed=1)


@pytest.mark.parametrize("samples", [1, 4, 7, 20])
def test_fewer_samples_are_unbiased(samples):
    estimates = [estimate(samples, seed) for seed in range(600)]
    assert 0 < abs(fmean(estimates) - EXACT) < 3 * stdev(estimates) / 600**0.5


def test_every_size_of_mask_gets_its_share_of_the_samples():
    shares = Counter()
    for mask, weight in draw_masks(range(10), 30, np.random.default_rng(0)).items():
        shares[len(mask)] += weight * len(mask) / 10
    assert shares == pytest.approx(dict.fromkeys(range(1, 11), 0.1))
