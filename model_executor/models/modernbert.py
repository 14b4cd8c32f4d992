"""ModernBERT: vLLM's encoder, with the head of a masked language model."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import modernbert
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix

from vllm_dllm.kernels.attention import Radius
from vllm_dllm.model_executor.formats.weight_names import with_prefixes
from vllm_dllm.model_executor.models.base import DiffusionModel, Weights
from vllm_dllm.model_executor.models.sliding import our_attention

_AS_VLLMS = {"model.layers.": "model.encoder_layer.layers.", "decoder.": "lm_head."}
_AS_PUBLISHED = {vllms: published for published, vllms in _AS_VLLMS.items()}


class _MaskedLM(nn.Module, SupportsLoRA):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        if vllm_config.parallel_config.tensor_parallel_size > 1:
            raise ValueError(
                "ModernBERT does not support tensor parallelism, since vLLM's layers for it are "
                "not sharded. Use --data-parallel-size."
            )
        with our_attention(modernbert, "EncoderOnlyAttention"):
            self.model = modernbert.ModernBertModel(
                vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model")
            )
        self.head = modernbert.ModernBertPredictionHead(config)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, config.decoder_bias)
        if config.tie_word_embeddings:
            self.lm_head.tie_weights(self.model.embeddings.tok_embeddings)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        reach = config.local_attention // 2
        self.radius: Radius | None = Radius(reach, reach)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor, **_: Any
    ) -> Tensor:
        # The norm comes here, so that a policy's changes to the embeddings go before it.
        normed = self.model.embeddings.norm(inputs_embeds)
        return self.model(input_ids, positions, inputs_embeds=normed)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, self.head(hidden_states), self.lm_head.bias)

    def load_weights(self, weights: Weights) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights)


class ModernBertForDenoising(DiffusionModel, _MaskedLM):
    packed_modules_mapping = modernbert.ModernBertModel.packed_modules_mapping
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix=_AS_VLLMS)

    def published_name(self, name: str) -> str:
        return with_prefixes(name, _AS_PUBLISHED)

    def backbone_name(self, published_name: str) -> str:
        return with_prefixes(published_name, _AS_VLLMS)
