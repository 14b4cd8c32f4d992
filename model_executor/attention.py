"""The attention backend of diffusion models, and of every model on the host platform."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_dllm.kernels.attention import Bucket, attend, plan_buckets


@dataclass
class WindowAttentionMetadata:
    slots: Tensor  # [rows]: where each row's key and value go
    buckets: list[Bucket]


class WindowAttentionBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        visible_end: np.ndarray | None = None,
    ) -> WindowAttentionMetadata:
        """Without `visible_end`, attention is causal."""
        common = common_attn_metadata
        bounds = common.query_start_loc_cpu.numpy().astype(np.int64)
        row_counts = np.diff(bounds)
        starts = common.seq_lens_cpu_upper_bound.numpy() - row_counts
        if visible_end is None:
            visible_end = np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], row_counts) + 1
        spec = self.kv_cache_spec
        buckets = plan_buckets(
            row_counts, starts, visible_end, common.block_table_tensor, spec.block_size, spec.dtype
        )
        # A dummy run's slots are -1. Page 0 is vLLM's null page, which no request reads.
        return WindowAttentionMetadata(common.slot_mapping[: bounds[-1]].clamp(min=0), buckets)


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
            "a quantised KV cache": kv_cache_dtype != "auto",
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
        slots = attn_metadata.slots
        cache = kv_cache.transpose(1, 2).view(-1, kv_cache.size(1), kv_cache.size(3))
        cache.index_copy_(0, slots, torch.cat([key, value], dim=-1)[: len(slots)])
        attend(query, cache, attn_metadata.buckets, self.scale, output)
        return output


class WindowAttentionBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[WindowAttentionImpl]:
        return WindowAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[WindowAttentionBuilder]:
        return WindowAttentionBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # one slot index then addresses a key in every head
