"""Config classes for the published model types, so that no checkpoint's own code runs."""

from typing import Any

from transformers import LlamaConfig, PreTrainedConfig, Qwen3Config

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


def _expect(config: dict[str, Any], expected: dict[str, Any]) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise ValueError(f"config.json has {key}={config[key]!r}; only {value!r} is supported.")


class LLaDAConfig(LlamaConfig):
    model_type = "llada"

    @classmethod
    def from_dict(cls, config: dict[str, Any], **kwargs: Any) -> PreTrainedConfig:
        _expect(config, _LLADA_EXPECTS)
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
        return super().from_dict(config | as_llama, **kwargs)


class SDARConfig(Qwen3Config):
    model_type = "sdar"


CONFIG_CLASSES = (LLaDAConfig, SDARConfig)
