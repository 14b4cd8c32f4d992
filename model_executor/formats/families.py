"""Each family of checkpoints, as a declaration. A backbone from vLLM does the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_dllm.config.traits import Pattern


@dataclass(frozen=True)
class Signs:
    """What tells a family from the others that declare its architecture."""

    name: str | None = None  # a regular expression, for a part of the checkpoint's name or path
    config: Mapping[str, Any] = field(default_factory=dict)
    token: str | None = None
    template: str | None = None  # a part of its chat template
    is_assumed: bool = True
    """Whether it is taken when nothing points to any family. Only an architecture's first is."""


@dataclass(frozen=True)
class Family:
    name: str
    architectures: Mapping[str, str]  # each with its class, under vllm_dllm.model_executor.models
    pattern: Pattern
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
    block_keys: tuple[str, ...] = ()
    """The keys under which a config may state another block length."""
    block_in_name: bool = False
    """If the config states no block length, a name such as `-b16` does."""
    closing_tokens: tuple[str, ...] = ()  # this field and the next are those of `ModelTraits`
    end_texts: tuple[str, ...] = ()
    states_its_options: bool = False
    """Its generation_config.json has the options of its authors' policy, under the same names."""
    takes_media_in_vllm: bool = False
    signs: Signs = Signs()
    drafting_adapter: Signs | None = None
    """What tells the authors' LoRA adapter that must act only on the rows that draft."""
    refusal: str | None = None
    """Why it cannot be decoded."""

    def refused(self, evidence: str) -> ValueError:
        return ValueError(
            f"This checkpoint is {self.name}, by {evidence}. vllm-dllm cannot decode that "
            f"family, since {self.refusal}."
        )


_CANVAS = Pattern.of(bidirectional=True, shifted=False)
_SHIFTED_CANVAS = Pattern.of(bidirectional=True, shifted=True)
_BLOCKS = Pattern.of(bidirectional=False, shifted=False)
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")
_LING_TOKENS: dict[str, Any] = {
    "mask_token": "<|mask|>",
    "end_tokens": ("<|role_end|>", "<|endoftext|>"),
}
_BY_ENTROPY = {"order": "entropy", "confidence_from": "sampling", "block_length": "whole"}


def _at_threshold(threshold: float, **s2d2: Any) -> dict[str, Any]:
    own = {"threshold": threshold}
    return {"decoding": "threshold", "threshold": own, "s2d2": own | s2d2}


_LLADA = Family(
    "LLaDA",
    {"LLaDAModelLM": "llada:LLaDAModelLM"},
    _CANVAS,
    block_length=32,
    mask_token="<|mdm_mask|>",
    end_tokens=("<|eot_id|>",),
    decoding={"decoding": "fixed"},
)
_DREAM = Family(
    "Dream",
    {"DreamModel": "qwen:Qwen2Diffusion"},
    _SHIFTED_CANVAS,
    block_length=32,
    mask_token="<|mask|>",
    end_tokens=_QWEN_ENDS,
    decoding={"decoding": "fixed", "fixed": _BY_ENTROPY},
    sampling={"temperature": 0.2, "top_p": 0.95},
    context=2048,
    signs=Signs("Dream-v0"),
)
_SDAR = Family(
    "SDAR",
    {"SDARForCausalLM": "qwen:Qwen3Diffusion"},
    _BLOCKS,
    block_length=4,
    mask_token="<|MASK|>",
    end_tokens=_QWEN_ENDS,
    decoding=_at_threshold(0.85, causal_cache=True, causal_draft=True),
    block_keys=("block_size",),
    block_in_name=True,
    signs=Signs("SDAR", config={"use_regular_causal": False}),
)
_LLADA2 = Family(
    "LLaDA2.0",
    {"LLaDA2MoeModelLM": "llada2:LLaDA2MoeModelLM"},
    _BLOCKS,
    block_length=32,
    decoding=_at_threshold(0.95),
    block_keys=("block_size",),
    signs=Signs(r"LLaDA-?2[._]0"),
    **_LING_TOKENS,
)
_EDITING = {"threshold": 0.7, "edit_threshold": 0.5}
_FAST_DLLM = Family(
    "Fast-dLLM v2",
    {"Fast_dLLM_QwenForCausalLM": "qwen:Qwen2Diffusion"},
    Pattern.of(bidirectional=False, shifted=True),
    block_length=32,
    mask_token="|<MASK>|",
    end_tokens=_QWEN_ENDS,
    decoding={"decoding": "threshold", "sub_block": 8},
    block_keys=("block_size", "bd_size"),
)
_MDLM = Family(
    "dllm-hub MDLM",
    {"A2DQwen3LMHeadModel": "qwen:Qwen3Diffusion", "A2DQwen2LMHeadModel": "qwen:Qwen2Diffusion"},
    _CANVAS,
    block_length=32,
    mask_token="<|mask|>",
    end_tokens=_QWEN_ENDS,
    decoding={"decoding": "fixed"},
    signs=Signs("mdlm", is_assumed=False),
)
_MODERNBERT = Family(
    "ModernBERT",
    {"ModernBertForDenoising": "modernbert:ModernBertForDenoising"},  # see startup/takeover.py
    _CANVAS,
    block_length=32,
    mask_token="[MASK]",
    end_tokens=("[SEP]",),
    decoding={"decoding": "fixed", "block_length": "whole"},
    closing_tokens=("[SEP]",),
)
_NEMOTRON = Family(
    "Nemotron-Labs-Diffusion",
    # Our name, since vLLM has the published one.
    {"NemotronLabsDiffusionForDenoising": "nemotron:NemotronLabsDiffusionForDenoising"},
    Pattern("causal", blocks_follow_prompt=True, shifts_tokens=True),
    block_length=32,
    mask_token=None,
    end_tokens=("<|im_end|>",),
    decoding=_at_threshold(0.9),
    block_keys=("block_size",),
    drafting_adapter=Signs(
        "linear_spec_lora", config={"r": 128, "lora_alpha": 512, "target_modules": ["o_proj"]}
    ),
)

FAMILIES = {
    "llada": _LLADA,
    "llada-moe": replace(
        _LLADA,
        name="LLaDA-MoE",
        architectures={
            "LLaDAMoEModel": "qwen:Qwen3MoeDiffusion",
            "LLaDAMoEModelLM": "qwen:Qwen3MoeDiffusion",
        },
        block_length=64,
        **_LING_TOKENS,
    ),
    "illada": replace(
        _LLADA,
        name="iLLaDA",
        architectures={"ILLaDAForCausalLM": "llama:LlamaDiffusion"},
        mask_token="<[MASK]>",
        end_tokens=(),
    ),
    "dream": _DREAM,
    "dream-coder": replace(
        _DREAM,
        name="Dream-Coder",
        sampling={"temperature": 0.1, "top_p": 0.95},
        signs=Signs("Dream-Coder"),
    ),
    "diffucoder": replace(
        _DREAM,
        name="DiffuCoder",
        end_tokens=(*_QWEN_ENDS, "<|dlm_pad|>"),
        signs=Signs("DiffuCoder", token="<|dlm_pad|>"),
    ),
    "dreamon": replace(
        _DREAM,
        name="DreamOn",
        signs=Signs("DreamOn", token="<|expand|>"),
        refusal="its tokens <|expand|> and <|delete|> change the length of the canvas",
    ),
    "rnd1": Family(
        "RND1",
        {"RND1LM": "qwen:Qwen3MoeDiffusion", "RND1": "qwen:Qwen3MoeDiffusion"},
        _SHIFTED_CANVAS,
        block_length=32,
        mask_token=None,
        end_tokens=_QWEN_ENDS,
        decoding={"decoding": "fixed", "fixed": _BY_ENTROPY},
        sampling={"temperature": 0.01},
    ),
    "mdlm": _MDLM,
    "bd3lm": replace(
        _MDLM,
        name="dllm-hub BD3LM",
        pattern=Pattern("block", blocks_follow_prompt=True),
        signs=Signs("bd3lm"),
    ),
    "sdar": _SDAR,
    "trado": replace(
        _SDAR,
        name="TraDo",
        decoding=_at_threshold(0.9, causal_cache=True, causal_draft=True)
        | {"threshold": {"threshold": 0.9, "confidence_from": "sampling"}},
        sampling={"temperature": 1.0},
        signs=Signs("TraDo"),
    ),
    "i-dlm": replace(
        _SDAR,
        name="I-DLM",
        pattern=Pattern("causal", True, causal_blocks=True, shifts_tokens=True, shifts_masks=True),
        decoding={"decoding": "s2d2"},
        sampling={"temperature": 1.0, "top_k": 50, "top_p": 0.95},
        block_keys=(),  # its block_size is that of training, and not the stride
        block_in_name=False,
        signs=Signs(r"(?<![a-z])I[-_]?DLM", config={"use_regular_causal": True}),
        drafting_adapter=Signs(r"I-DLM-\d+B-lora-r\d+"),
    ),
    "sdar-moe": replace(
        _SDAR,
        name="SDAR-MoE",
        architectures={"SDARMoeForCausalLM": "qwen:Qwen3MoeDiffusion"},
    ),
    "dreamreasoner": replace(
        _SDAR,
        name="DreamReasoner",
        architectures={"DreamForCausalLM": "qwen:Qwen3Diffusion"},
        block_length=32,
        decoding=_at_threshold(0.9),
        block_in_name=False,
        signs=Signs(),
    ),
    "stable-diffcoder": Family(
        "Stable-DiffCoder",
        {"StableDiffcoderForCausalLM": "llama:LlamaDiffusion"},
        _BLOCKS,
        block_length=4,
        mask_token="<[MASK_TOKEN]>",
        end_tokens=(),
        decoding=_at_threshold(0.95) | {"decoding": "fixed"},
    ),
    "llada2.0": _LLADA2,
    "llada2.1": replace(
        _LLADA2,
        name="LLaDA2.1",
        decoding={"decoding": "threshold", "threshold": _EDITING, "s2d2": _EDITING},
        signs=Signs(r"LLaDA-?2[._]1"),
    ),
    "llada2.2": replace(
        _LLADA2,
        name="LLaDA2.2",
        signs=Signs(r"LLaDA-?2[._]2"),
        refusal="it routes experts by block, and its tokens insert and delete positions",
    ),
    "wedlm": replace(
        _SDAR,
        name="WeDLM",
        architectures={},  # its config class refuses it
        refusal="it moves the filled tokens of its window before the masks",
    ),
    "fast-dllm-v2": _FAST_DLLM,
    "nemotron": _NEMOTRON,
    "modernbert": _MODERNBERT,
    "modernbert-chat": replace(
        _MODERNBERT,
        name="dllm-hub ModernBERT chat",
        decoding={"decoding": "fixed"},
        closing_tokens=(),
        end_tokens=("[PAD]",),
        end_texts=("\n[/Answer]", "[/Answer]"),
        signs=Signs("ModernBERT-(base|large)-chat", template="[/Answer]"),
    ),
    "diffusiongemma": Family(
        "DiffusionGemma",
        {"DiffusionGemmaForDenoising": "diffusion_gemma:DiffusionGemmaForDenoising"},
        Pattern("causal", True, shifts_tokens=True, noisy_blocks=True, self_conditions=True),
        block_length=256,
        mask_token=None,
        end_tokens=("<turn|>", "<|tool_response>"),
        # One step from pure noise drafts only a few tokens well, so more would waste rows.
        decoding={"decoding": "renoise", "s2d2": {"sub_block": 32}},
        sampling={"temperature": 1.0},
        block_keys=("block_size",),
        states_its_options=True,
        takes_media_in_vllm=True,
    ),
    "converted": replace(
        _FAST_DLLM,
        name="converted causal model",
        architectures={"BlockDiffusionForCausalLM": "causal:BlockDiffusionForCausalLM"},
        mask_token=None,
        end_tokens=(),
        decoding={"decoding": "threshold"},
    ),
}
"""By the name that the key `family` takes."""

MODEL_CLASSES = {
    architecture: model_class
    for family in FAMILIES.values()
    for architecture, model_class in family.architectures.items()
}
