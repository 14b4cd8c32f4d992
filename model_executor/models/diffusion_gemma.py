"""DiffusionGemma's text model: Gemma 4, with self-conditioning."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models import gemma4
from vllm.model_executor.models.diffusion_gemma import (
    DiffusionGemmaSelfConditioning,
    softcap_logits,
)
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from vllm_dllm.kernels.attention import Radius
from vllm_dllm.model_executor.formats.weight_names import with_prefixes
from vllm_dllm.model_executor.models.base import DiffusionModel, Weights
from vllm_dllm.model_executor.models.sliding import our_attention

_AS_GEMMA = {"model.decoder.self_conditioning.": "self_conditioning.", "model.decoder.": "model."}
_AS_PUBLISHED = {gemma: published for published, gemma in _AS_GEMMA.items()}
_STACKED = {
    f"self_conditioning.{part}.": ("self_conditioning.gate_up_proj.", shard)
    for shard, part in enumerate(("gate_proj", "up_proj"))
}
_ENCODER, _CAUSAL_LAYERS = "model.encoder.", "model.encoder.language_model."


class DiffusionGemmaForDenoising(DiffusionModel, gemma4.Gemma4ForCausalLM):
    config: Any
    model: Any
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix=_AS_GEMMA, orig_to_new_stacked=_STACKED)

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        config.attention_k_eq_v = True  # the published config leaves it out
        with our_attention(gemma4, "Attention"):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.logits_processor = LogitsProcessor(config.vocab_size)  # it would cap in 16 bits
        self.self_conditioning = DiffusionGemmaSelfConditioning(
            config.hidden_size,
            config.intermediate_size,
            config.rms_norm_eps,
            prefix=maybe_prefix(prefix, "self_conditioning"),
        )
        context = vllm_config.model_config.max_model_len
        self.radius = Radius(config.sliding_window - 1, context, from_canvas=True)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits, cap = super().compute_logits(hidden_states), self.config.final_logit_softcapping
        if logits.is_cuda:
            return softcap_logits(logits, cap)
        return logits.float().div_(cap).tanh_().mul_(cap)

    def soft_embeddings(self, logits: Tensor) -> Tensor:
        table = self.model.embed_tokens
        shard = table.shard_indices
        first, end = shard.org_vocab_start_index, shard.org_vocab_end_index
        probabilities = logits.softmax(-1)[:, first:end].to(table.weight.dtype)
        mean = tensor_model_parallel_all_reduce(probabilities @ table.weight[: end - first])
        return mean * self.model.normalizer

    def published_name(self, name: str) -> str:
        return with_prefixes(name, _AS_PUBLISHED)

    def backbone_name(self, published_name: str) -> str:
        return with_prefixes(published_name, _AS_GEMMA)

    def _checkpoint_names(self) -> Iterator[str]:
        layers = {f"model.layers.{n}": kind for n, kind in enumerate(self.config.layer_types)}
        for name in super()._checkpoint_names():
            # A global layer's values come from its keys' projection.
            if layers.get(name.partition(".self_attn.v_proj")[0]) != "full_attention":
                yield name
        yield from (f"{layer}.layer_scalar" for layer in layers)

    def _served_weights(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Leaves out the vision tower. The causal mode shares every weight of the canvas's but a
        scalar in each layer, and one pass can hold rows of both only if those are equal."""
        scalars: dict[str, Tensor] = {}
        for name, tensor in super()._served_weights(weights):
            if name.endswith(".layer_scalar"):
                canvas_name = name.replace(_CAUSAL_LAYERS, "model.decoder.")
                if not torch.equal(scalars.setdefault(canvas_name, tensor), tensor):
                    raise ValueError(f"{canvas_name} differs from the encoder's layer_scalar.")
            if not name.startswith(_ENCODER):
                yield name, tensor
