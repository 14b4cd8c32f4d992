"""Each family of checkpoints, as a declaration. A backbone from vLLM does the rest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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
    decoding: Mapping[str, Any]
    """The authors' decoding, and under a policy's name the family's options for it."""
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0.0})
    context: int | None = None
    """The trained context, where the config claims a longer one."""


_LLADA = Family(
    "LLaDA",
    "llada:LLaDAModelLM",
    bidirectional=True,
    shifted=False,
    block_length=32,
    mask_token="<|mdm_mask|>",
    end_tokens=("<|eot_id|>",),
    decoding={"decoding": "fixed"},
)
_LING_TOKENS: dict[str, Any] = {
    "mask_token": "<|mask|>",
    "end_tokens": ("<|role_end|>", "<|endoftext|>"),
}
_LLADA_MOE = replace(
    _LLADA, name="LLaDA-MoE", model_class="qwen:Qwen3MoeDiffusion", block_length=64, **_LING_TOKENS
)
_DREAM = Family(
    "Dream",
    "qwen:Qwen2Diffusion",
    bidirectional=True,
    shifted=True,
    block_length=32,
    mask_token="<|mask|>",
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    decoding={
        "decoding": "fixed",
        "fixed": {
            "order": "entropy",
            "confidence_from": "sampling",
            "block_length": "whole",
            "cache": "none",
        },
    },
    sampling={"temperature": 0.2, "top_p": 0.95},
    context=2048,
)
_SDAR = Family(
    "SDAR",
    "qwen:Qwen3Diffusion",
    bidirectional=False,
    shifted=False,
    block_length=4,
    mask_token="<|MASK|>",
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    decoding={
        "decoding": "threshold",
        "threshold": {"threshold": 0.85},
        "s2d2": {"threshold": 0.85, "causal_cache": True, "causal_draft": True},
    },
)
_LLADA2 = Family(
    "LLaDA2.0",
    "llada2:LLaDA2MoeModelLM",
    bidirectional=False,
    shifted=False,
    block_length=32,
    decoding={"decoding": "threshold"} | {p: {"threshold": 0.95} for p in ("threshold", "s2d2")},
    **_LING_TOKENS,
)
_FAST_DLLM = Family(
    "Fast-dLLM v2",
    "qwen:Qwen2Diffusion",
    bidirectional=False,
    shifted=True,
    block_length=32,
    mask_token="|<MASK>|",
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    decoding={"decoding": "threshold", "sub_block": 8},
)

FAMILIES = {
    "LLaDAModelLM": _LLADA,
    "LLaDAMoEModel": _LLADA_MOE,
    "LLaDAMoEModelLM": _LLADA_MOE,
    "DreamModel": _DREAM,
    "SDARForCausalLM": _SDAR,
    "SDARMoeForCausalLM": replace(_SDAR, name="SDAR-MoE", model_class="qwen:Qwen3MoeDiffusion"),
    "LLaDA2MoeModelLM": _LLADA2,
    "Fast_dLLM_QwenForCausalLM": _FAST_DLLM,
    "BlockDiffusionForCausalLM": replace(
        _FAST_DLLM,
        name="converted causal model",
        model_class="causal:BlockDiffusionForCausalLM",
        mask_token=None,
        end_tokens=(),
        decoding={"decoding": "threshold"},
    ),
}


def family_of(architecture: str, model_name: str) -> Family:
    """Some variants share their whole config with another, so only the name tells."""
    family = FAMILIES[architecture]
    if family is _LLADA2 and re.search(r"LLaDA-?2[._]1", model_name, re.IGNORECASE):
        editing = {"threshold": 0.7, "edit_threshold": 0.5}
        decoding = {"decoding": "threshold", "threshold": editing, "s2d2": editing}
        return replace(family, name="LLaDA2.1", decoding=decoding)
    if family is _DREAM and re.search("Dream-Coder", model_name, re.IGNORECASE):
        return replace(family, name="Dream-Coder", sampling={**family.sampling, "temperature": 0.1})
    if block := re.search(r"SDAR[^/]*-b(\d+)(/|$)", model_name, re.IGNORECASE):
        return replace(family, block_length=int(block[1]))
    return family
