"""LLaDA2.0 and 2.1: Ling 2.0, name for name."""

from vllm.model_executor.models.bailing_moe import BailingMoeForCausalLM

from vllm_dllm.model_executor.models.base import DiffusionModel


class LLaDA2MoeModelLM(DiffusionModel, BailingMoeForCausalLM):
    pass
