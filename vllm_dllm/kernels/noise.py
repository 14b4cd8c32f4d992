"""Random numbers that are a pure function of where they are used.

A draw depends on the request's seed, its step count, the position and the purpose. So a
request gets the same draws alone, in a batch and after preemption, on any device.
"""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

# SplitMix64's constants. Torch cannot multiply uint64, so it takes them as int64.
MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_GOLDEN, _FIRST_MIX, _SECOND_MIX = (multiplier - 2**64 for multiplier in MULTIPLIERS)
BUCKET = 256


class Purpose(IntEnum):
    CANDIDATE = 1
    ACCEPT = 2
    RESIDUAL = 3
    PROBE = 4
    POLICY = 5  # `Block.uniform`
    CANVAS = 6  # the token of an open position, on a model with noisy blocks


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _fold(key: Tensor, value: Tensor | int) -> Tensor:
    """SplitMix64's output function, on int64 with wrapping products."""
    x = (key + value + 1) * _GOLDEN
    x = (x ^ _shift(x, 30)) * _FIRST_MIX
    x = (x ^ _shift(x, 27)) * _SECOND_MIX
    return x ^ _shift(x, 31)


def noise_key(seed: Tensor, step: Tensor, position: Tensor, purpose: Purpose) -> Tensor:
    return _fold(_fold(seed, 0), (step << 32) + (position << 4) + int(purpose))


def uniform(key: Tensor) -> Tensor:
    """One float32 in (0, 1) for each key."""
    return (_shift(key, 41).float() + 0.5) / 2**23


def _uniforms(key: Tensor, first: int, count: int) -> Tensor:
    return uniform(_fold(key[..., None], torch.arange(first, first + count, device=key.device)))


def nth_uniform(key: Tensor, index: int) -> Tensor:
    return uniform(_fold(key, index))


def random_token(key: Tensor, tokens: int) -> Tensor:
    return _shift(key, 33) % tokens


def gaussian(key: Tensor, size: int) -> Tensor:
    """[...] keys -> [..., size] standard normal values."""
    return torch.special.ndtri(_uniforms(key, 0, size))


def draw(weights: Tensor, key: Tensor) -> Tensor:
    """Sample one index of each row of [rows, vocab] weights, which need not sum to 1.

    Each index gets an exponential clock, and the largest weight over clock wins. Unlike an inverse
    CDF, this race hardly depends on rounding. Racing buckets first, and then the winner's tokens,
    takes about a thousand random numbers a row, not 150,000.
    """
    buckets = F.pad(weights, (0, -weights.size(-1) % BUCKET)).unflatten(-1, (-1, BUCKET))
    clocks = -_uniforms(key, 0, BUCKET + buckets.size(1)).log()
    bucket = (buckets.sum(-1) / clocks[:, BUCKET:]).argmax(-1)
    inside = buckets[torch.arange(len(bucket), device=bucket.device), bucket]
    return bucket * BUCKET + (inside / clocks[:, :BUCKET]).argmax(-1)
