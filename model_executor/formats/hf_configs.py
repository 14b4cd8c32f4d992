"""Config classes for the published model types, so that no checkpoint's own code runs."""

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
_EVERY_FAMILY_EXPECTS = {"use_sliding_window": False, "use_relay": False}
_ILLADA_EXPECTS = {"layer_norm_eps": None}  # a value selects LayerNorm
NEMOTRON_EXPECTS = {"dlm_paradigm": "bidirectional", "sliding_window": None}

# Where a config states none, Llama's ids 1 and 2 would be ordinary text in these vocabularies.
_NO_SPECIAL_IDS = {"bos_token_id": None, "eos_token_id": None}


def expect(config: dict[str, Any], expected: dict[str, Any]) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={config[key]!r}; only {value!r} is supported.")


_SHAPE = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_LLADA_SHAPE = ("d_model", "n_heads", "n_layers", "max_sequence_length", "weight_tying")


def _require(config: dict[str, Any], *keys: str) -> None:
    """Refuse a config without these keys, which transformers would take from another model."""
    if missing := [key for key in keys if config.get(key) is None]:
        raise ValueError(f"The checkpoint's config.json lacks {', '.join(missing)}.")


class _StatesItsShape:
    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        _require(config, *_SHAPE, "intermediate_size")
        expect(config, _EVERY_FAMILY_EXPECTS)
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise ValueError("config.json has sliding_attention in layer_types. It is unsupported.")
        base: Any = super()
        return base.from_dict(config, **kwargs)


class LLaDAConfig(LlamaConfig):
    model_type = "llada"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        if "num_experts" in config:  # two families share this model type
            return LLaDAMoEConfig.from_dict(config, **kwargs)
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
        return super().from_dict(_NO_SPECIAL_IDS | config | as_llama, **kwargs)


class LLaDAMoEConfig(Qwen3MoeConfig):
    model_type = "lladamoe"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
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
        return super().from_dict(config | as_qwen, **kwargs)


class LLaDA2Config(_StatesItsShape, LlamaConfig):
    model_type = "llada2_moe"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        if config.get("expert_capacity") is not None:
            raise FAMILIES["llada2.2"].refused("expert_capacity in its config")
        # vLLM's Ling backbone has other defaults, and uses any `sliding_window` that it finds.
        unstated = {"use_qk_norm": True, "embedding_dropout": 0.0, "use_bias": False}
        overridden = {"sliding_window": None, "use_rmsnorm": True}
        return super().from_dict(_NO_SPECIAL_IDS | unstated | config | overridden, **kwargs)


class DreamConfig(_StatesItsShape, Qwen2Config):
    model_type = "Dream"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        if "DreamForCausalLM" in (config.get("architectures") or ()):  # it shares this model type
            return DreamReasonerConfig.from_dict(config, **kwargs)
        return super().from_dict(config, **kwargs)


class DreamReasonerConfig(_StatesItsShape, Qwen3Config):
    model_type = "dream_reasoner"


class ILLaDAConfig(_StatesItsShape, LlamaConfig):
    model_type = "illada"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        expect(config, _ILLADA_EXPECTS)
        expect(config.get("rope_scaling") or {}, {"rope_type": "default", "factor": 1})
        return super().from_dict(config | {"rope_scaling": None}, **kwargs)


class RND1Config(_StatesItsShape, Qwen3MoeConfig):
    model_type = "rnd1"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        # RND1's own code sets these whatever the file says. Its config writes false for null.
        fixed = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
        expect(config, fixed)
        unset = {key: config.get(key) or None for key in ("rope_scaling", "sliding_window")}
        return super().from_dict(config | fixed | unset, **kwargs)


class A2DQwen3Config(_StatesItsShape, Qwen3Config):
    model_type = "a2d-qwen3"


class WeDLMConfig(PreTrainedConfig):
    model_type = "wedlm"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        raise FAMILIES["wedlm"].refused("the model type in its config")


class FastDLLMConfig(_StatesItsShape, Qwen2Config):
    model_type = "Fast_dLLM_Qwen"


class SDARConfig(_StatesItsShape, Qwen3Config):
    model_type = "sdar"


class SDARMoeConfig(_StatesItsShape, Qwen3MoeConfig):
    model_type = "sdar_moe"


class DreamTokenizer(Qwen2Tokenizer):
    """The checkpoint's class of this name is Qwen2's tokenizer."""


CONFIG_CLASSES = (
    LLaDAConfig,
    LLaDAMoEConfig,
    LLaDA2Config,
    DreamConfig,
    DreamReasonerConfig,
    ILLaDAConfig,
    RND1Config,
    A2DQwen3Config,
    WeDLMConfig,
    FastDLLMConfig,
    SDARConfig,
    SDARMoeConfig,
)


def register_tokenizers() -> None:
    AutoTokenizer.register(DreamConfig, DreamTokenizer, exist_ok=True)
