"""Nemotron-Labs-Diffusion: Llama under other names, with vLLM's layer that scales queries."""

from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.nemotron_dllm import NemotronLabsDiffusionDecoderLayer
from vllm.model_executor.models.utils import WeightsMapper

from vllm_dllm.model_executor.formats.weight_names import NEMOTRON_AS_LLAMA, with_prefixes
from vllm_dllm.model_executor.models.base import DiffusionModel

_AS_LLAMA = WeightsMapper(orig_to_new_prefix=NEMOTRON_AS_LLAMA)
_AS_NEMOTRON = {llama: nemotron for nemotron, llama in NEMOTRON_AS_LLAMA.items()}


class NemotronLabsDiffusionForDenoising(DiffusionModel, LlamaForCausalLM):
    hf_to_vllm_mapper = _AS_LLAMA | LlamaForCausalLM.hf_to_vllm_mapper

    def _init_model(self, vllm_config: VllmConfig, prefix: str = "", **_: Any) -> nn.Module:
        return super()._init_model(vllm_config, prefix, NemotronLabsDiffusionDecoderLayer)

    def published_name(self, name: str) -> str:
        return with_prefixes(name, _AS_NEMOTRON)

    def backbone_name(self, published_name: str) -> str:
        return with_prefixes(published_name, NEMOTRON_AS_LLAMA)
