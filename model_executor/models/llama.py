"""Families that are Llama, name for name: iLLaDA and Stable-DiffCoder."""

from vllm.model_executor.models.llama import LlamaForCausalLM

from vllm_dllm.model_executor.models.base import DiffusionModel


class LlamaDiffusion(DiffusionModel, LlamaForCausalLM):
    pass
