"""Families that keep Qwen's weight names: Dream, Fast-dLLM v2, SDAR and LLaDA-MoE."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

from vllm_dllm.model_executor.models.base import DiffusionModel


class Qwen2Diffusion(DiffusionModel, LlamaForCausalLM):
    def _init_model(self, vllm_config: VllmConfig, prefix: str = "", **kwargs: Any) -> nn.Module:
        vllm_config.model_config.hf_config.qkv_bias = True  # all that sets Qwen2 apart from Llama
        return super()._init_model(vllm_config, prefix, **kwargs)


class Qwen3Diffusion(DiffusionModel, Qwen3ForCausalLM):
    pass


class Qwen3MoeDiffusion(DiffusionModel, Qwen3MoeForCausalLM):
    pass
