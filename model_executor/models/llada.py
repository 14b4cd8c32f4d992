"""LLaDA: Llama under other names."""

from collections.abc import Iterable

from torch import Tensor
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_dllm.model_executor.formats.weight_names import LLADA_AS_LLAMA, llama_as_llada
from vllm_dllm.model_executor.models.base import DiffusionModel

_AS_LLAMA = WeightsMapper(orig_to_new_regex=LLADA_AS_LLAMA)


class LLaDAModelLM(DiffusionModel, LlamaForCausalLM):
    hf_to_vllm_mapper = _AS_LLAMA | LlamaForCausalLM.hf_to_vllm_mapper

    def published_name(self, name: str) -> str:
        return llama_as_llada(name)

    def rename(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return _AS_LLAMA.apply(weights)
