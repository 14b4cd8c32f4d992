"""The attention backend of diffusion models, and of every model on the CPU platform."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_dllm.kernels.attention import Batch, attend, plan_buckets
from vllm_dllm.model_executor.step.slots import upload

# Takes the query, the cache as [slots, kv heads, 2 * head size], the scale and the output.
Attend = Callable[[Tensor, Tensor, float, Tensor], None]


@dataclass
class WindowAttentionMetadata:
    slots: Tensor  # [rows]: where each row's key and value go
    attend: Attend


def _batch(common: CommonAttentionMetadata, visible_end: np.ndarray | None) -> Batch:
    row_counts = np.diff(common.query_start_loc_cpu.numpy().astype(np.int64))
    starts = common.seq_lens_cpu_upper_bound.numpy()[: len(row_counts)] - row_counts
    return Batch(row_counts, starts, visible_end)


def _group(builder: AttentionMetadataBuilder) -> int:
    config = builder.vllm_config
    heads = config.model_config.get_num_attention_heads(config.parallel_config)
    return heads // builder.kv_cache_spec.num_kv_heads


class CpuAttentionBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = _group(self)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        visible_end: np.ndarray | None = None,
    ) -> WindowAttentionMetadata:
        common, spec = common_attn_metadata, self.kv_cache_spec
        batch = _batch(common, visible_end)
        pages = common.block_table_tensor, spec.block_size
        buckets = plan_buckets(batch, *pages, spec.dtype, self.group)
        # A dummy run's slots are -1. Page 0 is vLLM's null page, which no request reads.
        slots = common.slot_mapping[: len(batch.request)].clamp(min=0)
        return WindowAttentionMetadata(
            slots, lambda query, cache, scale, output: attend(query, cache, buckets, scale, output)
        )


class GpuAttentionBuilder(AttentionMetadataBuilder):
    """FlashAttention where the pattern allows. Elsewhere, and in a full graph, our kernel."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        from vllm_dllm.kernels.attention_triton import TilePlan

        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        scheduler = vllm_config.scheduler_config
        rows = scheduler.max_num_batched_tokens
        self.plan = TilePlan(rows, scheduler.max_num_seqs, _group(self), device)
        self.slots = torch.zeros(rows, dtype=torch.long, device=device)
        self.flash_version = _flash_version(kv_cache_spec)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
        visible_end: np.ndarray | None = None,
    ) -> WindowAttentionMetadata:
        common, page_size = common_attn_metadata, self.kv_cache_spec.block_size
        batch, page_table = _batch(common, visible_end), common.block_table_tensor
        # A full graph reads these buffers, whatever is returned from here.
        self.plan.update(batch)
        slots = self.slots[: common.num_actual_tokens]
        torch.clamp(common.slot_mapping[: len(slots)], min=0, out=slots)
        from_windows = visible_end is not None  # never so during a capture
        if from_windows and self.flash_version and (first := batch.segments()) is not None:
            return WindowAttentionMetadata(slots, self._flash(batch, first, page_table))

        def tiled(query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
            self.plan.attend(query, cache, page_table, page_size, scale, output)

        return WindowAttentionMetadata(slots, tiled)

    def _flash(self, batch: Batch, first: np.ndarray, page_table: Tensor) -> Attend:
        """Each run of rows is a non-causal sequence of its own, on its request's pages."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        rows = len(batch.request)
        bounds, lengths = np.append(first, rows), batch.visible_end[first]
        layout = {
            "cu_seqlens_q": upload(bounds.astype(np.int32), self.device),
            "seqused_k": upload(lengths.astype(np.int32), self.device),
            "max_seqlen_q": int(np.diff(bounds).max()),
            "max_seqlen_k": int(lengths.max()),
            "block_table": page_table[upload(batch.request[first], self.device)],
            "fa_version": self.flash_version,
        }

        def flash(query: Tensor, cache: Tensor, scale: float, output: Tensor) -> None:
            keys, values = cache.unflatten(0, (-1, self.kv_cache_spec.block_size)).chunk(2, -1)
            flash_attn_varlen_func(
                query[:rows], keys, values, softmax_scale=scale, out=output[:rows], **layout
            )

        return flash


def _flash_version(spec: Any) -> int | None:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    if spec.dtype == torch.float32 or spec.block_size % 16 or spec.head_size % 8:
        return None
    return get_flash_attn_version(head_size=spec.head_size)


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
        attn_metadata.attend(query, cache, self.scale, output)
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
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return CpuAttentionBuilder if current_platform.is_cpu() else GpuAttentionBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # one slot index then addresses a key in every head
