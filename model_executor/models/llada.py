"""LLaDA: Llama under other names."""

import re
from collections.abc import Iterable

from torch import Tensor
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_dllm.model_executor.models.base import DiffusionModel

_AS_LLAMA = WeightsMapper(
    orig_to_new_regex={
        re.compile(r"transformer\.blocks\.(\d+)\." + published): r"layers.\1." + llama
        for published, llama in {
            "attn_norm": "input_layernorm",
            "ff_norm": "post_attention_layernorm",
            "([qkv]_proj)": r"self_attn.\2",
            "attn_out": "self_attn.o_proj",
            "ff_proj": "mlp.gate_proj",
            "up_proj": "mlp.up_proj",
            "ff_out": "mlp.down_proj",
        }.items()
    },
    orig_to_new_prefix={
        "model.transformer.wte": "model.embed_tokens",
        "model.transformer.ln_f": "model.norm",
        "model.transformer.ff_out": "lm_head",
    },
)


class LLaDAModelLM(DiffusionModel, LlamaForCausalLM):
    hf_to_vllm_mapper = _AS_LLAMA | LlamaForCausalLM.hf_to_vllm_mapper

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(_AS_LLAMA.apply(weights))
