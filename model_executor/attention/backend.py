"""The attention backend of diffusion models, and of every model on the CPU platform."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_dllm.model_executor.attention import PLAIN_CACHE_DTYPES
from vllm_dllm.model_executor.attention.cpu import CpuAttentionBuilder
from vllm_dllm.model_executor.attention.gpu import GpuAttentionBuilder
from vllm_dllm.model_executor.attention.interface import WindowAttentionMetadata


class WindowAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes,
            "a sliding window": sliding_window,
            "a quantised KV cache": kv_cache_dtype not in PLAIN_CACHE_DTYPES,
            "a soft cap": logits_soft_cap,
            "an encoder": attn_type != "decoder",
            "a shared KV cache": kv_sharing_target_layer_name,
        } | {name: value is not None for name, value in extras.items()}
        if used := [name for name, value in features.items() if value]:
            raise ValueError(f"vllm-dllm's attention does not support {', '.join(used)}.")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,  # [pages, kv heads, page size, 2 * head size]
        attn_metadata: WindowAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # the memory profile's run
            return output.zero_()
        cells, whole = attn_metadata.slot_mapping, output
        if (rows := cells.shape[0]) < query.shape[0]:  # the plan leaves out the padding
            output[rows:] = 0
            query, key, value, output = query[:rows], key[:rows], value[:rows], output[:rows]
        cache = kv_cache.transpose(1, 2).view(-1, kv_cache.size(1), kv_cache.size(3))
        attn_metadata.write(key, value, cache, cells)
        attn_metadata.attend(query, key, value, cache, self.scale, output)
        return whole


class WindowAttentionBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes = list(PLAIN_CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[WindowAttentionImpl]:
        return WindowAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return CpuAttentionBuilder if current_platform.is_cpu() else GpuAttentionBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # so one index, a *cell*, addresses a position's keys


class SlidingAttentionBackend(WindowAttentionBackend):
    """That of the layers which see only within the model's `Radius`. vLLM groups layers by their
    backend, so these get a plan of their own."""
