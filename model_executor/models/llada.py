"""LLaDA: Llama under other names."""

from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_dllm.model_executor.formats.weight_names import (
    LLADA_AS_LLAMA,
    llada_as_llama,
    llama_as_llada,
)
from vllm_dllm.model_executor.models.base import DiffusionModel

_AS_LLAMA = WeightsMapper(orig_to_new_regex=LLADA_AS_LLAMA)


class LLaDAModelLM(DiffusionModel, LlamaForCausalLM):
    hf_to_vllm_mapper = _AS_LLAMA | LlamaForCausalLM.hf_to_vllm_mapper

    def published_name(self, name: str) -> str:
        return llama_as_llada(name)

    def backbone_name(self, published_name: str) -> str:
        return llada_as_llama(published_name)
