"""SDAR: Qwen3, name for name."""

from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from vllm_dllm.model_executor.models.base import DiffusionModel


class SDARForCausalLM(DiffusionModel, Qwen3ForCausalLM):
    pass
