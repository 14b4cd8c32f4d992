"""The published shapes, as configs for each of the three runners."""

from dataclasses import dataclass, replace
from typing import Any

OURS, CAUSAL, UPSTREAM = "vllm-dllm", "vLLM causal", "vLLM diffusion"


@dataclass(frozen=True)
class Shape:
    model_type: str
    architecture: str
    causal_architecture: str
    sizes: dict[str, Any]  # under Llama's names
    block_length: int
    tokens_per_step: int
    """Random weights are never confident, so this sets the tokens of a pass."""
    context: int = 4096
    looks_ahead: bool = True
    most_requests: int = 128

    @property
    def bidirectional(self) -> bool:
        return self.model_type == "llada"

    @property
    def runners(self) -> tuple[str, ...]:
        """vLLM's own diffusion path has no model with experts of this kind."""
        return (OURS, CAUSAL) if "num_experts" in self.sizes else (OURS, CAUSAL, UPSTREAM)

    @property
    def policies(self) -> tuple[str, ...]:
        """Those that are compared with `fixed`."""
        return ("threshold", "asrd", "dico", *(() if self.bidirectional else ("s2d2",)))

    def config(self, runner: str) -> dict[str, Any]:
        vocab = self.sizes["vocab_size"]
        config = self.sizes | {
            "model_type": self.model_type,
            "architectures": [self.architecture if runner == OURS else self.causal_architecture],
            "eos_token_id": vocab - 2,
            "mask_token_id": vocab - 1,
            "block_size": self.block_length,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": False,
        }
        if runner == UPSTREAM:
            config["model_type"] = "nemotron_labs_diffusion"
            config["architectures"] = ["NemotronLabsDiffusionModel"]
        elif self.model_type == "llada" and runner == CAUSAL:
            config["model_type"] = "llama"
        elif self.model_type == "llada":
            config |= {own: config[llama] for llama, own in _LLADA_NAMES.items()}
        return config

    def engine_args(self, runner: str) -> dict[str, Any]:
        if runner != UPSTREAM:
            return {}
        same_schedule = {
            "canvas_length": self.block_length,
            "max_denoising_steps": self.block_length // self.tokens_per_step,
            "model_options": {"selection_policy": "low_confidence"},
        }
        return {"diffusion_config": same_schedule}

    def keys(self, policy: str) -> dict[str, Any]:
        keys = {"decoding": policy, "tokens_per_step": self.tokens_per_step, "lookahead": 0}
        if self.bidirectional:
            keys |= {"block_length": self.block_length, "cache": "dual"}
        return keys | ({"max_remasks": 1} if policy == "asrd" else {})


class GemmaShape(Shape):
    """Its `sizes` count the dense MLP beside the experts as shared ones, of the same weight."""

    @property
    def runners(self) -> tuple[str, ...]:
        return OURS, UPSTREAM

    @property
    def policies(self) -> tuple[str, ...]:
        return "renoise", *super().policies

    def config(self, runner: str) -> dict[str, Any]:
        sizes = self.sizes
        text = sizes | {
            "global_head_dim": 2 * sizes["head_dim"],
            "num_global_key_value_heads": max(1, sizes["num_key_value_heads"] // 4),
            "top_k_experts": sizes["num_experts_per_tok"],
            "sliding_window": 4 * self.block_length,
            "max_position_embeddings": self.context,
            "use_bidirectional_attention": "vision",
            "eos_token_id": sizes["vocab_size"] - 2,
        }
        return {
            "model_type": self.model_type,
            "architectures": [self.architecture],
            "canvas_length": self.block_length,
            "text_config": text,
        }

    def engine_args(self, runner: str) -> dict[str, Any]:
        if runner != UPSTREAM:
            return {}
        steps = {"max_denoising_steps": self.block_length // self.tokens_per_step}
        return {"diffusion_config": steps, "language_model_only": True}

    def keys(self, policy: str) -> dict[str, Any]:
        if policy != "renoise":
            return super().keys(policy)
        return {
            "decoding": policy,
            "max_denoising_steps": self.block_length // self.tokens_per_step,
        }


_LLADA_NAMES = {
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "num_hidden_layers": "n_layers",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
}


def _sizes(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": vocab,
    }


_LLADA2_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "moe_intermediate_size": 512,
    "first_k_dense_replace": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "score_function": "sigmoid",
    "router_dtype": "fp32",
    "routed_scaling_factor": 2.5,
    "moe_router_enable_expert_bias": True,
    "partial_rotary_factor": 0.5,
    "use_qkv_bias": False,
}

_GEMMA_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_shared_experts": 3,
    "moe_intermediate_size": 704,
    "first_k_dense_replace": 0,
}

SHAPES = {
    "SDAR-4B": Shape(
        "sdar",
        "SDARForCausalLM",
        "Qwen3ForCausalLM",
        _sizes(layers=36, hidden=2560, mlp=9728, heads=32, kv_heads=8, vocab=151936),
        block_length=4,
        tokens_per_step=2,
    ),
    "LLaDA-8B": Shape(
        "llada",
        "LLaDAModelLM",
        "LlamaForCausalLM",
        _sizes(layers=32, hidden=4096, mlp=12288, heads=32, kv_heads=32, vocab=126464),
        block_length=32,
        tokens_per_step=4,
    ),
    "LLaDA2.0-mini": Shape(
        "llada2_moe",
        "LLaDA2MoeModelLM",
        "BailingMoeV2ForCausalLM",
        _sizes(layers=20, hidden=2048, mlp=5120, heads=16, kv_heads=4, vocab=157184)
        | _LLADA2_EXPERTS,
        block_length=32,
        tokens_per_step=4,
    ),
    "DiffusionGemma-26B": GemmaShape(
        "diffusion_gemma",
        "DiffusionGemmaForBlockDiffusion",
        "Gemma4ForCausalLM",
        _sizes(layers=30, hidden=2816, mlp=2112, heads=16, kv_heads=8, vocab=262144)
        | _GEMMA_EXPERTS
        | {"head_dim": 256},
        block_length=256,
        tokens_per_step=16,
        looks_ahead=False,
        most_requests=8,  # vLLM's own path runs no more by default
    ),
}

REHEARSED = {
    "SDAR-8B": replace(
        SHAPES["SDAR-4B"],
        sizes=_sizes(layers=36, hidden=4096, mlp=12288, heads=32, kv_heads=8, vocab=151936),
        context=32768,
    ),
    "LLaDA-8B": SHAPES["LLaDA-8B"],
    "LLaDA2.0-mini": replace(SHAPES["LLaDA2.0-mini"], context=32768),
    "DiffusionGemma-26B": replace(SHAPES["DiffusionGemma-26B"], context=32768),
}
"""Those that run on fake tensors, with the published contexts that their caches must hold."""
