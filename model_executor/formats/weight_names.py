"""The weight names of LLaDA and Nemotron, and Llama's for the same tensors."""

import re
from collections.abc import Mapping

_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_AT_THE_TOP = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}

LLADA_AS_LLAMA = {
    re.compile(rf"transformer\.blocks\.(\d+)\.{llada}\b"): rf"layers.\1.{llama}"
    for llada, llama in _IN_A_LAYER.items()
} | {re.compile(rf"model\.transformer\.{llada}\b"): llama for llada, llama in _AT_THE_TOP.items()}


def llada_as_llama(name: str) -> str:
    for pattern, replacement in LLADA_AS_LLAMA.items():
        name = pattern.sub(replacement, name)
    return name


def llama_as_llada(name: str) -> str:
    for llada, llama in _IN_A_LAYER.items():
        name = re.sub(rf"layers\.(\d+)\.{llama}\b", rf"transformer.blocks.\1.{llada}", name)
    for llada, llama in _AT_THE_TOP.items():
        name = name.replace(llama, f"model.transformer.{llada}")
    return name


NEMOTRON_AS_LLAMA = {"encoder.": "model.", "diffusion_head.": "lm_head."}


def with_prefixes(name: str, new_by_old: Mapping[str, str]) -> str:
    for old, new in new_by_old.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
