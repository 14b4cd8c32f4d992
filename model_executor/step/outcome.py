"""Run a policy's step, and say what it did to each position."""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from vllm_dllm.policies.base import Block, Policy, Prediction
from vllm_dllm.policies.options import Options

T = TypeVar("T")


class Outcome(NamedTuple, Generic[T]):
    """Every field is [requests, width], and all but `phase` are flags."""

    reads: T  # the next step needs its logits
    masked: T
    pending: T
    span: T
    written: T  # committed, or edited
    remasked: T
    accepted: T  # a draft that verification kept
    phase: T


def advance(policy: Policy, block: Block, prediction: Prediction, options: Options) -> Tensor:
    """Update `block`. Returns an Outcome, stacked as [requests, fields, width]."""
    tokens, masked, span = block.tokens.clone(), block.masked.clone(), block.span.clone()
    policy.step(block, prediction, options)
    filled, kept = ~block.masked, block.tokens == tokens
    outcome = Outcome(
        reads=policy.reads(block) & block.answer,
        masked=block.masked,
        pending=block.pending,
        span=block.span,
        written=filled & (masked | ~kept),
        remasked=block.masked & ~masked,
        accepted=span & filled & kept,
        phase=policy.phase(block).expand_as(span) if policy.phases else torch.zeros_like(span),
    )
    return torch.stack(outcome, dim=1).to(torch.uint8)
