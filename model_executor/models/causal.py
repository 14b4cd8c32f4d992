"""A causal Llama, Qwen2 or Qwen3 checkpoint, run as a shifted block-diffusion model."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3Model

from vllm_dllm.model_executor.models.base import DiffusionModel


class BlockDiffusionForCausalLM(DiffusionModel, LlamaForCausalLM):
    def _init_model(self, vllm_config: VllmConfig, prefix: str = "", **kwargs: Any) -> nn.Module:
        config = vllm_config.model_config.hf_config
        if config.model_type == "qwen3":
            return Qwen3Model(vllm_config=vllm_config, prefix=prefix)
        if config.model_type == "qwen2":
            config.qkv_bias = True  # all that sets Qwen2 apart from Llama
        elif config.model_type != "llama":
            raise ValueError(
                f"BlockDiffusionForCausalLM takes llama, qwen2 or qwen3, not {config.model_type}."
            )
        return super()._init_model(vllm_config, prefix, **kwargs)
