"""A Llama or Qwen3 layer as four products with our kernels between them, and little Python.

Each product streams its weights through the CPU's caches, and so evicts the interpreter. Python
then runs several times more slowly than usual, and vLLM's layer makes a few hundred calls. Other
kinds of layer stay vLLM's, and reach the same kernels through `layers.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3DecoderLayer, Qwen3MLP

from vllm_dllm.cpu.layers import CpuRotaryEmbedding
from vllm_dllm.kernels.cpu.layers import HeadNorms, Heads, rms_norm, rotate, swiglu
from vllm_dllm.kernels.switches import enabled
from vllm_dllm.model_executor.attention.cpu import KernelMetadata

# A layer, its attention and its MLP. A subclass of any may compute something else.
_KNOWN = (
    (LlamaDecoderLayer, LlamaAttention, LlamaMLP),
    (Qwen3DecoderLayer, Qwen3Attention, Qwen3MLP),
)
# Most scaled rotations change only their table of angles, and so keep one of these.
_ROTATIONS = RotaryEmbedding.forward_native, CpuRotaryEmbedding.forward_native


def fuse_layers(model: nn.Module, config: VllmConfig) -> None:
    is_compiled = config.compilation_config.mode != CompilationMode.NONE
    # A KV connector hooks into the call of vLLM's attention.
    if enabled("layers") and not is_compiled and config.kv_transfer_config is None:
        for layer in filter(_is_known, model.modules()):
            layer.forward = FusedLayer(layer).forward


def _is_known(layer: Any) -> bool:
    attention, mlp = getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
    if (type(layer), type(attention), type(mlp)) not in _KNOWN:
        return False
    rotation = layer.self_attn.rotary_emb
    return type(rotation).forward_native in _ROTATIONS and rotation.is_neox_style


def product_of(linear: Any) -> Callable[[Tensor], Tensor]:
    """The shortest way to a linear layer's output."""
    is_plain = (
        isinstance(linear, LinearBase) and type(linear.quant_method) is UnquantizedLinearMethod
    )
    if is_plain and linear.tp_size == 1:
        return partial(_plain_product, linear, linear._parameters)
    return lambda x: linear(x)[0]  # it has adapters, shards or quantised weights


def _plain_product(linear: Any, parameters: dict[str, Tensor], x: Tensor) -> Tensor:
    return linear.cpu_linear(x, parameters["weight"], parameters["bias"])


class FusedLayer:
    """It holds modules and never their weights, which a reload replaces."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._unfused = partial(type(layer).forward, layer)
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        linears = attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj
        self._products = tuple(map(product_of, linears))
        self._heads = Heads(attention.num_heads, attention.num_kv_heads, attention.head_dim)
        has_head_norms = getattr(attention, "qk_norm", False)
        self._head_norms = (attention.q_norm, attention.k_norm) if has_head_norms else None
        self._rotation, self._attention = attention.rotary_emb, attention.attn
        self._scale = attention.attn.impl.scale

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        by_layer = get_forward_context().attn_metadata
        metadata = by_layer and by_layer[self._attention.layer_name]
        if not (isinstance(metadata, KernelMetadata) and metadata.paged.rows == len(positions)):
            return self._unfused(positions, hidden_states, residual)
        (first, second), (qkv, out, gate_up, down) = self._norms, self._products
        x, residual = rms_norm(hidden_states, residual, first.weight, first.variance_epsilon)
        x = out(self._attend(qkv(x), positions, metadata))
        x, residual = rms_norm(x, residual, second.weight, second.variance_epsilon)
        return down(swiglu(gate_up(x))), residual

    def _attend(self, product: Tensor, positions: Tensor, metadata: KernelMetadata) -> Tensor:
        norms = None
        if self._head_norms:
            query, key = self._head_norms
            norms = HeadNorms(query.weight, key.weight, query.variance_epsilon)
        angles = self._rotation._match_cos_sin_cache_dtype(product)
        rotate(product, self._heads, positions, angles, norms)
        cache = self._attention.kv_cache.transpose(1, 2).view(
            -1, self._heads.keys, 2 * self._heads.size
        )
        return metadata.paged.attend_product(product, cache, self._scale)
