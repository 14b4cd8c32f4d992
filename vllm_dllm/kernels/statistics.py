"""What the implementations of the head share: its settings, its limits and its rules."""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vllm_dllm.config.traits import ModelTraits

# Stands for minus infinity. It is finite, so that 0 * logit stays 0.
BANNED = -1e30
NO_TOKEN = 2 * BANNED  # ranks last even in a row that bans every token
LOGIT_LIMIT = 1e20
HOTTEST = 1e15  # at a higher temperature, a banned token would have some weight
NO_WEIGHT = -1e4  # its exponential is 0
RARE_DRAFT = 1e-12  # the least probability that a draft's ratio is divided by

Array = TypeVar("Array", Tensor, np.ndarray)


class Filters(NamedTuple):
    """Every field is [rows], contiguous, and float32 but for `key`."""

    temperature: Tensor  # 0 is greedy
    min_p: Tensor
    top_k: Tensor  # the vocabulary's size turns it off
    top_p: Tensor
    confidence_from_p: Tensor  # 1 reads confidence, entropy and margin after the filters
    key: Tensor  # of the noise


def allowed_logits(logits: Tensor, model: ModelTraits) -> Tensor:
    """To float32, in place if it already is, less the mask and the ids that have no token.

    NaN must not reach a sort or a draw. Minus infinity is banned.
    """
    logits = logits.float().nan_to_num_(-LOGIT_LIMIT).clamp_(BANNED, LOGIT_LIMIT)
    logits[:, model.mask_column] = NO_TOKEN
    logits[:, model.tokenizer_size :] = NO_TOKEN
    return logits


def never_greedy(temperature: Array) -> Array:
    """Turns a temperature of 0 into 1, for rows that are divided by it regardless."""
    return temperature + (temperature == 0)


def residual(verifier: Array, drafter: Array) -> Array:
    """What to draw from after a rejection: the verifier's excess, or with none, the verifier."""
    excess = (verifier - drafter).clip(min=0)
    return excess + verifier * (excess.sum(-1) == 0)[:, None]
