"""Config classes for the published model types, so that no checkpoint's own code runs."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from transformers import (
    AutoTokenizer,
    LlamaConfig,
    PreTrainedConfig,
    Qwen2Config,
    Qwen2Tokenizer,
    Qwen3Config,
    Qwen3MoeConfig,
)

from vllm_dllm.model_executor.formats.families import FAMILIES

file_edits: ContextVar[dict[str, Any]] = ContextVar("file_edits")
"""The user's `hf_overrides`. vLLM applies them only after we have translated the file's keys."""

# LLaDA's code has switches that no published checkpoint uses, and that Llama lacks.
_LLADA_EXPECTS = {
    "activation_type": "silu",
    "alibi": False,
    "attention_layer_norm": False,
    "block_group_size": 1,
    "block_type": "llama",
    "include_bias": False,
    "input_emb_norm": False,
    "layer_norm_type": "rms",
    "rope": True,
    "scale_logits": False,
}
_LLADA_MOE_EXPECTS = {
    "clip_qkv": None,
    "moe_router_enable_expert_bias": False,
    "partial_rotary_factor": 1,
    "qk_layernorm": True,
    "shared_expert_intermediate_size": None,
}
_EVERY_FAMILY_EXPECTS = {
    "use_sliding_window": False,
    "use_relay": False,
    # QwenDLM's trainer saves SDAR's architecture, for a model that starts from random tokens.
    "noise_strategy": "mask",
    "noisy_block_bidirectional": False,
    "self_conditioning_prob": 0,
}
_ILLADA_EXPECTS = {"layer_norm_eps": None}  # a value selects LayerNorm

# Where a config states none, Llama's ids 1 and 2 would be ordinary text in these vocabularies.
_NO_SPECIAL_IDS = {"bos_token_id": None, "eos_token_id": None}


def expect(config: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={config[key]!r}; only {value!r} is supported.")


_SHAPE = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_LLADA_SHAPE = ("d_model", "n_heads", "n_layers", "max_sequence_length", "weight_tying")


def _require(config: dict[str, Any], *keys: str) -> None:
    """Refuse a config without these keys, which transformers would take from another model."""
    if missing := [key for key in keys if config.get(key) is None]:
        raise ValueError(f"The checkpoint's config.json lacks {', '.join(missing)}.")


class _Published:
    """It comes before the config class of the backbone."""

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        config = config | file_edits.get({})
        expect(config, _EVERY_FAMILY_EXPECTS)
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise ValueError("config.json has sliding_attention in layer_types. It is unsupported.")
        own = cls.class_for(config)
        backbone: Any = super(_Published, own)
        return backbone.from_dict(own.for_the_backbone(config), **kwargs)

    @classmethod
    def class_for(cls, config: dict[str, Any]) -> type["_Published"]:
        """Two families may share a model type."""
        return cls

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        _require(config, *_SHAPE, "intermediate_size")
        return config


class LLaDAConfig(_Published, LlamaConfig):
    model_type = "llada"

    @classmethod
    def class_for(cls, config: dict[str, Any]) -> type[_Published]:
        return LLaDAMoEConfig if "num_experts" in config else cls

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        expect(config, _LLADA_EXPECTS)
        _require(
            config,
            *_LLADA_SHAPE,
            "mlp_ratio" if config.get("mlp_ratio") else "mlp_hidden_size",
            "embedding_size" if config.get("embedding_size") else "vocab_size",
        )
        hidden, heads = config["d_model"], config["n_heads"]
        as_llama = {
            "hidden_size": hidden,
            "intermediate_size": config.get("mlp_hidden_size") or config["mlp_ratio"] * hidden,
            "max_position_embeddings": config["max_sequence_length"],
            "num_attention_heads": heads,
            "num_hidden_layers": config["n_layers"],
            "num_key_value_heads": config.get("n_kv_heads") or heads,
            "qkv_bias": config.get("include_qkv_bias", False),
            "tie_word_embeddings": config["weight_tying"],
            "vocab_size": config.get("embedding_size") or config["vocab_size"],
        }
        return _NO_SPECIAL_IDS | config | as_llama


class LLaDAMoEConfig(_Published, Qwen3MoeConfig):
    model_type = "lladamoe"

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        expect(config, _LLADA_MOE_EXPECTS)
        _require(config, *_SHAPE, "dense_intermediate_size", "expert_intermediate_size")
        dense = [i for i, sparse in enumerate(config.get("moe_layer_freq", ())) if not sparse]
        as_qwen = {
            "intermediate_size": config["dense_intermediate_size"],
            "mlp_only_layers": dense,
            "moe_intermediate_size": config["expert_intermediate_size"],
            "norm_topk_prob": False,
            "shared_expert_intermediate_size": 0,
        }
        return config | as_qwen


class LLaDA2Config(_Published, LlamaConfig):
    model_type = "llada2_moe"

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("expert_capacity") is not None:
            raise FAMILIES["llada2.2"].refused("expert_capacity in its config")
        # vLLM's Ling backbone has other defaults, and uses any `sliding_window` that it finds.
        unstated = {"use_qk_norm": True, "embedding_dropout": 0.0, "use_bias": False}
        overridden = {"sliding_window": None, "use_rmsnorm": True}
        return super().for_the_backbone(_NO_SPECIAL_IDS | unstated | config | overridden)


class LLaDA2TrainerConfig(LLaDA2Config):
    model_type = "llada2_moe_veomni"


class DreamConfig(_Published, Qwen2Config):
    model_type = "Dream"

    @classmethod
    def class_for(cls, config: dict[str, Any]) -> type[_Published]:
        is_reasoner = "DreamForCausalLM" in (config.get("architectures") or ())
        return DreamReasonerConfig if is_reasoner else cls


class DreamReasonerConfig(_Published, Qwen3Config):
    model_type = "dream_reasoner"


class ILLaDAConfig(_Published, LlamaConfig):
    model_type = "illada"

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        expect(config, _ILLADA_EXPECTS)
        expect(config.get("rope_scaling") or {}, {"rope_type": "default", "factor": 1})
        return super().for_the_backbone(config | {"rope_scaling": None})


class RND1Config(_Published, Qwen3MoeConfig):
    model_type = "rnd1"

    @classmethod
    def for_the_backbone(cls, config: dict[str, Any]) -> dict[str, Any]:
        # RND1's own code sets these whatever the file says. Its config writes false for null.
        fixed = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
        expect(config, fixed)
        unset = {key: config.get(key) or None for key in ("rope_scaling", "sliding_window")}
        return super().for_the_backbone(config | fixed | unset)


class A2DQwen2Config(_Published, Qwen2Config):
    model_type = "a2d-qwen2"


class A2DQwen3Config(_Published, Qwen3Config):
    model_type = "a2d-qwen3"


class WeDLMConfig(PreTrainedConfig):
    model_type = "wedlm"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        raise FAMILIES["wedlm"].refused("the model type in its config")


class FastDLLMConfig(_Published, Qwen2Config):
    model_type = "Fast_dLLM_Qwen"


class SDARConfig(_Published, Qwen3Config):
    model_type = "sdar"


class SDARMoeConfig(_Published, Qwen3MoeConfig):
    model_type = "sdar_moe"


class DreamTokenizer(Qwen2Tokenizer):
    """The checkpoint's class of this name is Qwen2's tokenizer."""


CONFIG_CLASSES = (
    LLaDAConfig,
    LLaDAMoEConfig,
    LLaDA2Config,
    LLaDA2TrainerConfig,
    DreamConfig,
    DreamReasonerConfig,
    ILLaDAConfig,
    RND1Config,
    A2DQwen2Config,
    A2DQwen3Config,
    WeDLMConfig,
    FastDLLMConfig,
    SDARConfig,
    SDARMoeConfig,
)


def register_tokenizers() -> None:
    AutoTokenizer.register(DreamConfig, DreamTokenizer, exist_ok=True)
