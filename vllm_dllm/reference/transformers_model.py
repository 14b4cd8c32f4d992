"""A published checkpoint in `transformers`' own backbone, under the reference's masks."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from vllm_dllm.model_executor.formats.hf_configs import CONFIG_CLASSES
from vllm_dllm.model_executor.formats.weight_names import (
    NEMOTRON_AS_LLAMA,
    llada_as_llama,
    with_prefixes,
)
from vllm_dllm.reference.passes import Backbone, Keys
from vllm_dllm.reference.sliding_model import DiffusionGemma, ModernBert

# Its new name does not exist in every release that vLLM accepts.
warnings.filterwarnings("ignore", "`past_key_values` is deprecated", FutureWarning)

_SLIDING: dict[str, tuple[Any, str]] = {
    "modernbert": (ModernBert, "ModernBertForMaskedLM"),
    "diffusion_gemma": (DiffusionGemma, "DiffusionGemmaForBlockDiffusion"),
}
_LLADA2_AS_GLM = {
    "word_embeddings": "embed_tokens",
    "attention.dense": "self_attn.o_proj",
    "attention.query_layernorm": "self_attn.q_norm",
    "attention.key_layernorm": "self_attn.k_norm",
    "expert_bias": "e_score_correction_bias",
}


class TransformersModel:
    def __init__(self, causal_lm: Any) -> None:
        self.backbone, self.lm_head = causal_lm.model, causal_lm.lm_head
        self.embed_tokens = causal_lm.get_input_embeddings()

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor | None, past: Keys | None
    ) -> tuple[Tensor, Keys]:
        cache, rows = transformers.DynamicCache(past), embeds.size(1)
        if mask is None:  # transformers would make it causal
            mask = embeds.new_ones(1, 1, rows, cache.get_seq_length() + rows, dtype=torch.bool)
        output = self.backbone(
            inputs_embeds=embeds,
            position_ids=positions,
            attention_mask=mask,
            past_key_values=cache,
            use_cache=True,
        )
        own = [(layer.keys[:, :, -rows:], layer.values[:, :, -rows:]) for layer in cache.layers]
        return output.last_hidden_state, own


def load_network(
    folder: Path, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> Backbone:
    if sliding := _SLIDING.get(json.loads((folder / "config.json").read_bytes())["model_type"]):
        wrapper, architecture = sliding
        model = getattr(transformers, architecture).from_pretrained(folder, dtype=dtype)
        return wrapper(model.requires_grad_(False).to(device))
    return TransformersModel(load_backbone(folder, dtype).to(device))


def load_backbone(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """The causal model of `transformers` that has the same layers as the checkpoint's family."""
    published = json.loads((folder / "config.json").read_bytes())
    ours = {config_class.model_type: config_class for config_class in CONFIG_CLASSES}
    if published["model_type"] == "nemotron_labs_diffusion":  # Ministral 3 is the same network
        keys, backbone_config = dict(published), transformers.Ministral3Config
    elif published["model_type"] in ours:
        config = ours[published["model_type"]].from_dict(published)
        keys, backbone_config = config.to_dict(), type(config).__bases__[-1]
    else:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    weights: dict[str, Tensor] = {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            weights[with_prefixes(llada_as_llama(name), NEMOTRON_AS_LLAMA)] = tensor
    if published["model_type"] == "llada2_moe":  # GLM-4.5 is the same network
        weights, backbone_config = _as_glm(weights, config), transformers.Glm4MoeConfig
        keys |= {"n_routed_experts": config.num_experts, "n_shared_experts": 1}
    for key in ("model_type", "auto_map", "architectures"):
        keys.pop(key, None)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[backbone_config]
    model, info = model_class.from_pretrained(
        None,
        config=backbone_config(**keys),
        state_dict=weights,
        dtype=dtype,
        output_loading_info=True,
    )
    if stray := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise ValueError(f"{model_class.__name__} and the checkpoint differ in {stray[:5]}.")
    return model.requires_grad_(False)


def _as_glm(weights: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    renamed = {}
    for name, tensor in weights.items():
        for llada2, glm in _LLADA2_AS_GLM.items():
            name = name.replace(llada2, glm)
        if "query_key_value" not in name:
            renamed[name] = tensor
            continue
        parts = tensor.split([count * config.head_dim for count in heads])
        for letter, part in zip("qkv", parts, strict=True):
            renamed[name.replace("attention.query_key_value", f"self_attn.{letter}_proj")] = part
    return renamed
