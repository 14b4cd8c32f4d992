"""Families that keep Qwen's weight names, which is most of them."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from vllm_dllm.model_executor.models.base import DiffusionModel


class Qwen2Diffusion(DiffusionModel, LlamaForCausalLM):
    def _init_model(self, vllm_config: VllmConfig, prefix: str = "", **kwargs: Any) -> nn.Module:
        # Qwen2 is Llama with a bias on q, k and v, unless its config turns that off.
        config = vllm_config.model_config.hf_config
        config.qkv_bias = getattr(config, "qkv_bias", getattr(config, "attention_bias", True))
        config.attention_bias = False  # or Llama would give o_proj a bias too
        return super()._init_model(vllm_config, prefix, **kwargs)


class Qwen3Diffusion(DiffusionModel, Qwen3ForCausalLM):
    pass


class Qwen3MoeDiffusion(DiffusionModel, Qwen3MoeForCausalLM):
    pass
