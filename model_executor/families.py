"""Each family of checkpoints, as a declaration. A backbone from vLLM does the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    model_class: str  # under vllm_dllm.model_executor.models
    bidirectional: bool
    shifted: bool
    block_length: int
    mask_token: str | None
    """Looked up in the tokenizer when the config has no `mask_token_id`."""
    end_tokens: tuple[str, ...]
    """Stops that the checkpoint's files may leave out."""
    decoding: Mapping[str, Any] = field(default_factory=dict)
    """The authors' decoding, and under a policy's name the family's options for it."""


_SDAR_DECODING = {
    "decoding": "threshold",
    "threshold": {"threshold": 0.85},
    "s2d2": {"threshold": 0.85, "causal_cache": True, "causal_draft": True},
}

FAMILIES = {
    "LLaDAModelLM": Family(
        "LLaDA",
        "llada:LLaDAModelLM",
        bidirectional=True,
        shifted=False,
        block_length=32,
        mask_token="<|mdm_mask|>",
        end_tokens=("<|eot_id|>",),
        decoding={"decoding": "fixed"},
    ),
    "SDARForCausalLM": Family(
        "SDAR",
        "sdar:SDARForCausalLM",
        bidirectional=False,
        shifted=False,
        block_length=4,
        mask_token="<|MASK|>",
        end_tokens=("<|im_end|>",),
        decoding=_SDAR_DECODING,
    ),
    "BlockDiffusionForCausalLM": Family(
        "converted causal model",
        "causal:BlockDiffusionForCausalLM",
        bidirectional=False,
        shifted=True,
        block_length=32,
        mask_token=None,
        end_tokens=(),
        decoding={"decoding": "threshold"},
    ),
}
