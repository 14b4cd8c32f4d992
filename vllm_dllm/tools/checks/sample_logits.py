"""A made-up chunk of logits, with every filter and the values that break careless kernels."""

import torch
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits
from vllm_dllm.kernels.noise import Purpose, noise_key
from vllm_dllm.kernels.statistics import BANNED, Filters

# Temperature, min-p, top-k, top-p, and whether confidence is read after those.
SETTINGS = [
    (0.0, 0.0, 0, 1.0, 1),
    (1.0, 0.0, 0, 1.0, 0),
    (0.7, 0.0, 0, 0.9, 1),
    (2.0, 0.0, 20, 1.0, 1),
    (1.0, 0.1, 0, 1.0, 1),
    (1.5, 0.001, 50, 0.8, 1),
    (1.0, 0.0, 0, 0.5, 0),
]
KINDS = "peaked", "flat", "tied", "negative", "banned", "undefined"


def sample_logits(rows: int, model: ModelTraits, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """The kinds take turns. Their count is coprime to that of the settings."""
    random = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(rows, model.vocab_size, generator=random)
    _, flat, tied, negative, banned, undefined = (logits[k :: len(KINDS)] for k in range(6))
    flat /= 6
    tied.round_().clamp_(max=4)
    negative -= 100
    negative[:, ::2] -= 1e4
    banned[:, : model.tokenizer_size - 9] = -torch.inf
    banned[:, model.tokenizer_size - 2] = BANNED
    undefined[:, ::3] = torch.nan
    logits[:, model.mask_column] = logits[:, model.tokenizer_size :] = 99
    return logits.to(dtype)


def sample_filters(rows: int, model: ModelTraits, seed: int = 0) -> Filters:
    """Each row's noise is that of `seed`, at step 0 and at the row's index as its position."""
    columns = torch.tensor([SETTINGS[row % len(SETTINGS)] for row in range(rows)]).T.contiguous()
    temperature, min_p, top_k, top_p, from_p = columns
    seeds, step = torch.tensor([[seed], [0]])
    key = noise_key(seeds, step, torch.arange(rows), Purpose.CANDIDATE)
    return Filters(temperature, min_p, top_k.where(top_k > 0, model.vocab_size), top_p, from_p, key)
